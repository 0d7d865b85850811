"""Repeats a forward pass's random draws when activation checkpointing recomputes them.

PyTorch's ops for this know only its own devices. Here a saved state is a draw's four seed words.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from deferfuse.compat.dynamo import run_and_save_rng_state, run_with_rng_state
from deferfuse.frontends.device.tape import DEVICE
from deferfuse.frontends.dynamo import nodes
from deferfuse.graph.plan import SEED_WORDS
from deferfuse.record import native

_WORD = 2**32
# A signature holds each number's range. This keeps a word in one range, and a launch drops it.
_BIAS = 2**40


def position() -> tuple[int, int]:
    """The default generator's seed and count of draws."""
    generator = native.shim.default_generator()
    return generator.initial_seed(), generator.get_offset()


def state_at(seed: int, offset: int) -> torch.Tensor:
    words = seed % _WORD, seed // _WORD, offset % _WORD, offset // _WORD
    return torch.tensor([word + _BIAS for word in words], device="cpu")


def _move_to(seed: int, offset: int) -> None:
    generator = native.shim.default_generator()
    generator.manual_seed(seed)
    generator.set_offset(offset)


def save_and_draw(op: Callable[..., Any], *arguments: Any, **keywords: Any) -> tuple[Any, Any]:
    return state_at(*position()), op(*arguments, **keywords)


def draw_again(
    words: Sequence[int], op: Callable[..., Any], *arguments: Any, **keywords: Any
) -> Any:
    first, second, third, fourth = (word - _BIAS for word in words)
    before = position()
    _move_to(first + second * _WORD, third + fourth * _WORD)
    try:
        return op(*arguments, **keywords)
    finally:
        _move_to(*before)


def words_of(state: torch.Tensor) -> list[int]:
    return state.tolist()


def use_device_generator(graph: fx.Graph) -> None:
    for node in graph.nodes:
        if node.target is not run_and_save_rng_state and node.target is not run_with_rng_state:
            continue
        requested = node.kwargs.get("device")
        devices = [requested] if requested else [each.device for each in nodes.operands(node)]
        if all(torch.device(each).type != DEVICE.type for each in devices):
            continue
        if node.target is run_and_save_rng_state:
            node.target = save_and_draw
            continue
        with graph.inserting_before(node):
            words = graph.call_function(words_of, (node.args[0],))
            node.target = draw_again
            node.update_arg(
                0, [graph.call_function(operator.getitem, (words, at)) for at in range(SEED_WORDS)]
            )
