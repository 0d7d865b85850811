"""Runs a model's forward and backward on both devices, and measures how far apart they are."""

import copy
import math
from dataclasses import dataclass, replace

import torch
from torch.utils._pytree import tree_map_only

import deferfuse
from deferfuse.counters import Stats

TOLERANCE = 1e-3
# Some gradients are zero but for rounding, such as that of a bias on attention's keys. So each is
# measured against its own norm, or against this share of the largest if that is more.
_NOISE_FLOOR = 1e-4


@dataclass(frozen=True)
class Comparison:
    """Each error is the worst of any tensor: the norm of the difference over that of the CPU's."""

    output_error: float
    gradient_error: float
    worst_tensor: str
    stats: Stats
    # Of 19 million ReLU inputs, a few round to the other side of 0, which moves the CPU's own
    # gradients by more than the tolerance. So gradients that miss get a run in float64 as judge.
    float64_gradient_error: float = math.inf

    @property
    def passes(self):
        gradient_error = min(self.gradient_error, self.float64_gradient_error)
        is_close = max(self.output_error, gradient_error) <= TOLERANCE
        return is_close and self.stats.recorded_ops > 0 and not self.stats.fallbacks


def _prepare(entry):
    torch.manual_seed(0)
    model = entry.build()
    return model, entry.batch(model.config)


def _run(model, batch, device):
    model = model.to(device)
    result = model(**tree_map_only(torch.Tensor, lambda each: each.to(device), batch))
    result.loss.backward()
    outputs = {name: each for name, each in result.items() if torch.is_tensor(each)}
    outputs.update(model.named_buffers())
    gradients = {
        name: each.grad for name, each in model.named_parameters() if each.grad is not None
    }
    return tree_map_only(torch.Tensor, lambda each: each.detach().cpu(), (outputs, gradients))


def _float64_gradients(entry):
    model, batch = _prepare(entry)
    batch = tree_map_only(
        torch.Tensor, lambda each: each.double() if each.is_floating_point() else each, batch
    )
    _, gradients = _run(model.double(), batch, "cpu")
    return {name: each.float() for name, each in gradients.items()}


def _norm(tensor):
    return torch.linalg.vector_norm(tensor.double()).item()


def _worst(actual, expected, floor):
    def error(name):
        got, wanted = actual.get(name), expected.get(name)
        if got is None or wanted is None or (got.shape, got.dtype) != (wanted.shape, wanted.dtype):
            return math.inf
        if torch.equal(got, wanted):
            return 0.0
        ratio = _norm(got.double() - wanted.double()) / max(_norm(wanted), floor, math.ulp(0))
        return math.inf if math.isnan(ratio) else ratio

    return max((error(name), name) for name in actual.keys() | expected.keys())


def compare(entry):
    """Runs on "tpu" in the mode that is current."""
    model, batch = _prepare(entry)
    expected_outputs, expected_gradients = _run(copy.deepcopy(model), batch, "cpu")
    deferfuse.reset_stats()
    outputs, gradients = _run(model, batch, "tpu")
    floor = _NOISE_FLOOR * max(map(_norm, expected_gradients.values()))
    forward = _worst(outputs, expected_outputs, 0)
    backward = _worst(gradients, expected_gradients, floor)
    result = Comparison(forward[0], backward[0], max(forward, backward)[1], deferfuse.stats())
    if result.gradient_error <= TOLERANCE:
        return result
    error, _ = _worst(gradients, _float64_gradients(entry), floor)
    return replace(result, float64_gradient_error=error)
