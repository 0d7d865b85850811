"""The part of the model sweep that CI has time for."""

import pytest
import torch

from tests.models.catalog import PRETRAINED, TINY
from tests.models.comparison import compare
from tests.support import assert_matches_cpu

pytestmark = pytest.mark.usefixtures("fused")


@pytest.mark.smoke
@pytest.mark.parametrize("name", ["llama", "t5", "resnet"])
def test_tiny_model_gives_the_cpus_outputs_and_gradients(name):
    result = compare(TINY[name])
    assert result.passes, result


def test_real_weights_give_the_cpus_logits():
    entry = PRETRAINED["distilgpt2"]
    model = entry.build()
    tokens = entry.batch(model.config)["input_ids"]

    @torch.no_grad()
    def program(device):
        return model.to(device)(tokens.to(device)).logits

    assert_matches_cpu(program, rtol=1e-4, atol=1e-3)
