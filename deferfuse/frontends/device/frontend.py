"""The device's frontend: transfers, checks of devices, and the fallback."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from deferfuse import spans
from deferfuse.compat.torch_internals import Key, let_autocast_through
from deferfuse.compat.untraced import untrace_members
from deferfuse.config import DEVICE_NAME
from deferfuse.frontends.device import (
    addresses,
    autocast,
    data_parallel,
    fallback,
    operators,
    optimizer_state,
    sparse,
    storages,
    threads,
    transfers,
)
from deferfuse.frontends.device.downloads import downloads
from deferfuse.frontends.device.identity import is_own_index
from deferfuse.frontends.device.tape import DEVICE, check_bounds, collect, tape
from deferfuse.graph.cuts import Reason
from deferfuse.ops import schemas
from deferfuse.ops.registry import aten
from deferfuse.record import native
from deferfuse.record.frontend import Answer, Frontend, frontends
from deferfuse.record.operators import Operator, Values, tensors_in
from deferfuse.runtime.runtime import runtime

_libraries: list[torch.library.Library] = []


def _copy(target: torch.Tensor, source: Any, non_blocking: bool = False) -> Any:
    source = (
        torch.as_tensor(source, dtype=target.dtype, device="cpu")
        if not isinstance(source, torch.Tensor)
        else source
    )
    if target.device == source.device:
        return NotImplemented
    if source.is_meta:
        raise NotImplementedError("Cannot copy out of meta tensor; no data!")
    if target.device == DEVICE:
        transfers.upload(target, source if source.is_cpu else source.cpu(), not non_blocking)
    elif not target.is_meta:
        (transfers.start_download if non_blocking else transfers.download)(target, source)
    return target


def _copy_from(
    source: torch.Tensor, target: torch.Tensor, non_blocking: bool = False
) -> torch.Tensor:
    return target.copy_(source)


# Ops that move data or metadata, and record nothing themselves.
DIRECT: dict[schemas.Op, Callable[..., Any]] = {
    aten.copy_.default: _copy,
    aten._copy_from.default: _copy_from,
    aten._local_scalar_dense.default: transfers.item,
    aten.resize_.default: storages.resize,
    aten.set_.source_Storage_storage_offset: storages.set_storage,
    aten.set_.default: storages.set_empty,
    aten.record_stream.default: lambda tensor, stream: None,
    **sparse.FROM_DENSE,
}
# Ops that are not the Recorder's to plan. Each function returns the shim's plan for a call.
PLANNERS: dict[schemas.Op, Callable[[Values], Any]] = {}


def check_devices(operator: Operator, values: Values) -> None:
    for index, value in enumerate(values):
        if isinstance(value, torch.Generator) and value.device.type != DEVICE.type:
            raise RuntimeError(
                f"Expected a 'tpu' device type for generator but found '{value.device.type}'"
            )
        for tensor in tensors_in(value):
            if tensor.device == DEVICE:
                check_bounds(tensor)
            elif not tensor.is_cpu or tensor.dim() or index in operator.written:
                raise RuntimeError(
                    "Expected all tensors to be on the same device, but found at least two "
                    f"devices, {DEVICE} and {tensor.device}! "
                    f"(when checking argument {operator.names[index]} of {operator.name})"
                )
    requested = operator.named(values).get("device")
    if requested is not None and not is_own_index(requested.index or 0):
        raise RuntimeError(f"{requested} does not exist: a process has one device, {DEVICE}.")


def has_host_elements(operator: Operator, values: Values) -> bool:
    """Whether the call is of a foreach op, and must go element by element."""
    lists = [value for value in values if operator.foreach and isinstance(value, list)]
    return any(each.is_cpu for each in tensors_in(lists))


class DeviceFrontend(Frontend):
    """There is one for each thread's tape."""

    device_type, is_private = DEVICE_NAME, False

    def __init__(self, tape: Any) -> None:
        self.cuts = threads.ThreadCuts(tape)
        super().__init__(tape)
        frontends.append(self)

    def is_on_this_thread(self) -> bool:
        return native.shim.find_own_tape() is self.tape

    def intercept(self, operator: Operator, values: Values) -> Answer | None:
        if operator.op in PLANNERS:
            return PLANNERS[operator.op](values)
        direct = DIRECT.get(operator.op, operator.rewrite)
        if direct is not None:
            positional, keywords = operator.split(values)
            result = direct(*positional, **keywords)
            if result is not NotImplemented:
                return (result,)
        # A custom op may mean to mix devices.
        if operator.op.namespace != "aten" and any(
            each.is_cpu and each.dim() for each in tensors_in(values)
        ):
            return self.refuse(operator, values, "it takes CPU tensors")
        if has_host_elements(operator, values):
            return (operator.call_kernel(Key.CompositeExplicitAutograd, values),)
        check_devices(operator, values)
        return None

    def resize(self, tensor: torch.Tensor, sizes: Sequence[int], strides: Sequence[int]) -> None:
        storages.resize_strided(tensor, sizes, strides)

    def refuse(self, operator: Operator, values: Values, reason: str) -> Answer:
        with spans.span("fallback"):
            return (fallback.run(operator, values, reason),)


def synchronize(raises: bool = True) -> None:
    own = threads.own_cuts()
    threads.cut_every_thread(Reason.SYNCHRONIZE)
    runtime.synchronize(own.inbox)
    downloads.finish()
    collect()
    own.take_orphaned_faults()
    if raises and own.inbox.fault is not None:
        own.raise_fault()


def _run_backward_here() -> None:
    # Handing each backward pass to another thread costs a third of a step's host time.
    torch.autograd.set_multithreading_enabled(False)


def adopt(claimed: Any) -> None:
    """What the shim calls when a thread first uses the device, with the tape that it is to get."""
    if claimed.frontend is None:
        DeviceFrontend(claimed)
    claimed.frontend.cuts.take_over()
    _run_backward_here()


def activate() -> None:
    untrace_members(transfers)
    DeviceFrontend(tape)
    _run_backward_here()
    _libraries.extend([operators.allow_moving_parameters(), sparse.register()])
    addresses.stand_in()
    data_parallel.install()
    operators.chunk_losses_as_on_the_cpu()
    operators.attend_to_jagged_tensors_whole()
    register_optimizer_step_pre_hook(optimizer_state.before_step)
    let_autocast_through()
    native.shim.activate_device(operators.whole_ops(DIRECT), autocast.ops_by_policy())
