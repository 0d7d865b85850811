"""Says what the device's memory is held for, by asking the program's modules and optimizers."""

import contextlib
import gc
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import torch
from torch.nn.modules import module as hooks
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from deferfuse.compat.torch_internals import (
    own_tensors,
    storage_id,
    without_function_overrides,
    wrapped_tensors,
)
from deferfuse.config import DEVICE_NAME
from deferfuse.graph.program import Program


class Holdings(NamedTuple):
    """In bytes."""

    weights: int = 0
    optimizer_state: int = 0
    gradients: int = 0


def _plain(values: Iterable[Any]) -> Iterator[torch.Tensor]:
    """Of a DTensor, this rank's shard."""
    for each in values:
        if isinstance(each, torch.Tensor):
            yield from _plain(inner) if (inner := wrapped_tensors(each)) else [each]


def _sizes(tensors: Iterable[torch.Tensor], device: str) -> dict[int, int]:
    chosen = {storage_id(each): each for each in tensors if each.device.type == device}
    if device != DEVICE_NAME:
        return {storage: each.nbytes for storage, each in chosen.items()}
    from deferfuse.frontends.device.tape import base_of

    # FSDP frees a weight by shrinking its storage.
    return {storage: base_of(each).nbytes for storage, each in chosen.items()}


class Owners:
    """It refers to no tensor, not even weakly, since PyTorch could then not swap that one."""

    def __init__(self) -> None:
        self._modules: WeakValueDictionary[int, torch.nn.Module] = WeakValueDictionary()
        self._optimizers: WeakValueDictionary[int, Optimizer] = WeakValueDictionary()

    def _see_module(self, module: torch.nn.Module, *_: Any) -> None:
        self._modules[id(module)] = module

    def _see_optimizer(self, optimizer: Optimizer, *_: Any) -> None:
        if not self._optimizers:
            # A module that was copied or unpickled has registered nothing.
            for each in gc.get_objects():
                if issubclass(type(each), torch.nn.Module):
                    self._see_module(each)
        self._optimizers[id(optimizer)] = optimizer

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with (
            hooks.register_module_parameter_registration_hook(self._see_module),
            hooks.register_module_buffer_registration_hook(self._see_module),
            register_optimizer_step_pre_hook(self._see_optimizer),
        ):
            yield

    def measure(self) -> Holdings:
        optimizers = list(self._optimizers.values())
        groups = (group for each in optimizers for group in each.param_groups)
        owned = [tensor for each in list(self._modules.values()) for tensor in own_tensors(each)]
        owned += [tensor for group in groups for tensor in group["params"]]
        states = [state for each in optimizers for state in list(each.state.values())]
        with without_function_overrides():
            weights = list(_plain(owned))
            kinds = (
                weights,
                _plain(
                    each for state in states if isinstance(state, dict) for each in state.values()
                ),
                _plain(each.grad for each in owned if each.is_leaf),
            )
            # In a block they are CPU tensors.
            device = (
                DEVICE_NAME if any(each.device.type == DEVICE_NAME for each in weights) else "cpu"
            )
            return Holdings(*(sum(_sizes(each, device).values()) for each in kinds))


def share_saved_for_backward(program: Program) -> float:
    """Of the most that its own values hold at once in their recorded order, what the first backward
    op finds there. The compiler holds less, and does not say of which."""
    last_reads = {operand: at for at, node in enumerate(program.nodes) for operand in node.operands}
    freed: Counter[int] = Counter()
    held, peak, saved = 0, 1, None
    for at, node in enumerate(program.nodes):
        if saved is None and "_backward" in node.plan.name:
            saved = held
        for value, kind in zip(node.values, node.plan.result_types, strict=True):
            if value not in program.outputs:
                held += kind.nbytes
                freed[last_reads.get(value, at)] += kind.nbytes
        peak, held = max(peak, held), held - freed[at]
    return (saved or 0) / peak
