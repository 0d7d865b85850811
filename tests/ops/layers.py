"""Compares a layer's results and gradients with the CPU's."""

import copy

import torch
from torch.utils._pytree import tree_leaves

import deferfuse
from tests.support import assert_matches_cpu


def whole_numbers(*shape):
    """Sums and products of these are exact in any order, and maxima have ties."""
    return torch.randint(-3, 4, shape).float()


def assert_layer_matches_cpu(layer, *inputs, **options):
    """`layer` is a function or a module. Its float inputs and its parameters get gradients."""

    def program(device):
        is_module = isinstance(layer, torch.nn.Module)
        function = copy.deepcopy(layer).to(device) if is_module else layer
        moved = [each.to(device, copy=True) for each in inputs]
        leaves = [each.requires_grad_() for each in moved if each.is_floating_point()]
        leaves += function.parameters() if is_module else []
        results = tree_leaves(function(*moved))
        outputs = [each for each in results if each.requires_grad]
        weights = [whole_numbers(*each.shape).to(each) for each in outputs]
        gradients = torch.autograd.grad(outputs, leaves, weights)
        return results, gradients, list(function.buffers()) if is_module else None

    assert_matches_cpu(program, **options)


def assert_compiles_once(step, values):
    """Calls `step` with each of `values`, and reads its result."""
    for value in values[:2]:
        step(value).cpu()
    before = deferfuse.stats().compiles
    for value in values[2:]:
        step(value).cpu()
    assert deferfuse.stats().compiles == before
