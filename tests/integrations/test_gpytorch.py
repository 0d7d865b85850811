"""KISS-GP, which interpolates its kernel with sparse matrices."""

import pytest
import torch

from tests.support import assert_matches_cpu

gpytorch = pytest.importorskip("gpytorch")


class Process(gpytorch.models.ExactGP):
    def __init__(self, inputs, targets):
        super().__init__(inputs, targets, gpytorch.likelihoods.GaussianLikelihood())
        self.kernel = gpytorch.kernels.GridInterpolationKernel(gpytorch.kernels.RBFKernel(), 16, 1)

    def forward(self, inputs):
        return gpytorch.distributions.MultivariateNormal(inputs[:, 0] * 0, self.kernel(inputs))


@pytest.mark.smoke
def test_a_step_and_a_prediction(fused):
    def program(device):
        inputs = torch.rand(60, 1, dtype=torch.float64).to(device)
        model = Process(inputs, targets := torch.sin(6 * inputs[:, 0])).to(device, torch.float64)
        loss = -gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model)(
            model(inputs), targets
        )
        gradients = torch.autograd.grad(loss, list(model.parameters()))
        with torch.no_grad():
            predicted = model.eval()(inputs[:3] / 2)
            return loss, gradients, predicted.mean, predicted.variance

    assert_matches_cpu(program, strides=False)
