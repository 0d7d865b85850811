"""What the first block installs, so that code which bypasses the dispatcher finds its values."""

import os
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from deferfuse.compat import optimizers, patches
from deferfuse.compat.imports import when_imported
from deferfuse.compat.torch_internals import BLOCK_KEY, outside_the_block, schema_of
from deferfuse.ops import registry, schemas
from deferfuse.record import native


class _Stepping(threading.local):
    takes_lists = False  # the optimizer that is stepping would do the same with foreach ops


_stepping = _Stepping()


def _is_recording() -> bool:
    return not torch.compiler.is_compiling() and bool(native.shim.is_recording())


def _foreach_devices(original: Callable[[], list[str]]) -> list[str]:
    return [*original(), "cpu"] if _is_recording() and _stepping.takes_lists else original()


def _before_optimizer_step(optimizer: torch.optim.Optimizer, *arguments: Any) -> None:
    """A state that is made at once is an input from the first step on, as it is in later ones."""
    _stepping.takes_lists = _is_recording() and optimizers.takes_lists(optimizer)
    if _is_recording() and optimizers.is_before_first_step(optimizer, "cpu"):
        optimizers.make_state_within(optimizer, lambda group: outside_the_block())


def install(settle_everything: Callable[[], None]) -> bool:
    """Returns False if blocks cannot record in this process."""
    readers = [
        schema_of(op).name
        for op, spec in registry.UNLOWERED.items()
        if spec.memory is registry.Memory.ADDRESSED and schemas.is_composite(op)
    ]
    if not native.shim.activate_blocks(readers, torch.UntypedStorage(2, device="cpu")[1:]):
        return False
    os.register_at_fork(before=settle_everything)
    patches.FOREACH_DEVICES.wrap(_foreach_devices)
    patches.PYTHON_DISPATCH.wrap(lambda original, *arguments: original(*arguments) - BLOCK_KEY)
    register_optimizer_step_pre_hook(_before_optimizer_step)
    register_optimizer_step_post_hook(lambda *_: vars(_stepping).clear())

    def run_outside(original: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        if native.shim.is_holding_memory():
            settle_everything()
        with outside_the_block():
            return original(*arguments, **keywords)

    for serializer in patches.SERIALIZERS:
        serializer.wrap(run_outside)
    kernels = patches.INDUCTOR_KERNELS
    when_imported({kernels.module: lambda module: kernels.wrap(run_outside, module)})
    return True
