"""The `tpu` device's door: what the shim calls when it cannot repeat a plan."""

import sys
from collections.abc import Callable
from functools import cache
from typing import Any

import torch

from deferfuse import config
from deferfuse.compat.untraced import untrace_members
from deferfuse.errors import user_line
from deferfuse.frontends.device import fallback, operators, storages, transfers
from deferfuse.frontends.device.downloads import arrivals
from deferfuse.frontends.device.transfers import DEVICE, shim
from deferfuse.graph.arrays import ArrayType
from deferfuse.graph.tokens import Cue
from deferfuse.ops import schemas
from deferfuse.ops.dtypes import TO_TORCH
from deferfuse.ops.registry import aten
from deferfuse.record import startup
from deferfuse.record.device import is_own_index
from deferfuse.record.operators import Operator, Values, operator_of, tensors_in
from deferfuse.record.planning.planner import CallPlan
from deferfuse.record.planning.steps import Unplannable
from deferfuse.record.recorder import Recorder, unobserved
from deferfuse.record.signature import LANDMARKS
from deferfuse.runtime.launcher import launcher
from deferfuse.runtime.plans import line_number
from deferfuse.runtime.repeats import Pacer

_LAYOUTS = (
    torch.strided,
    torch.sparse_coo,
    torch.sparse_csr,
    torch._mkldnn,  # type: ignore[attr-defined]
    torch.sparse_csc,
    torch.sparse_bsr,
    torch.sparse_bsc,
    torch.jagged,
)
_FORMATS = (
    torch.contiguous_format,
    torch.preserve_format,
    torch.channels_last,
    torch.channels_last_3d,
)
# The dispatcher passes these enumerations as integers.
_ENUMERATIONS: dict[str, Callable[[int], Any]] = {
    "ScalarType": shim.dtype,
    "Layout": _LAYOUTS.__getitem__,
    "MemoryFormat": _FORMATS.__getitem__,
}

_pacer = Pacer(shim, lambda reason: launcher.materialize(shim, reason, wait=False))
_fast_path = config.fast_path()
_libraries: list[torch.library.Library] = []


class _Device:
    def holds(self, tensor: torch.Tensor) -> bool:
        return not tensor.is_cpu

    def base_of(self, tensor: torch.Tensor) -> ArrayType:
        return transfers.base_of(tensor)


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
        transfers.upload(target, source if source.is_cpu else source.cpu())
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
}
# Ops that are not the Recorder's to plan. Each function returns the shim's plan for a call.
PLANNERS: dict[schemas.Op, Callable[[Values], Any]] = {}


def describe(name: str, overload: str) -> tuple[Operator, int, int]:
    operator = operator_of(schemas.find_op(name, overload))
    varying = sum(flag << index for index, flag in enumerate(operator.varying[:64]))
    return operator, varying, int(bool(operator.written))


@cache
def _decoders(operator: Operator) -> list[tuple[int, Callable[[int], Any]]]:
    kinds = enumerate(map(schemas.type_name, operator.arguments))
    return [(index, _ENUMERATIONS[kind]) for index, kind in kinds if kind in _ENUMERATIONS]


def check_devices(operator: Operator, values: Values) -> None:
    for index, value in enumerate(values):
        if isinstance(value, torch.Generator) and value.device.type != DEVICE.type:
            raise RuntimeError(
                f"Expected a 'tpu' device type for generator but found '{value.device.type}'"
            )
        for tensor in tensors_in(value):
            if tensor.device == DEVICE:
                transfers.check_bounds(tensor)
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


def _native(made: CallPlan) -> Any:
    def described(kind: ArrayType) -> tuple[Any, torch.dtype]:
        return kind.shape, TO_TORCH[kind.dtype]

    plan = made.plan
    written = zip(plan.writes, map(described, plan.result_types), strict=False)
    bases = [plan.storages[view.storage] for view in made.fresh]
    fresh = [
        (described(base), view.shape, view.strides, base.nbytes)
        for base, view in zip(bases, made.fresh, strict=True)
    ]
    slots = [(slot.argument, slot.item, int(slot.kind)) for slot in plan.slots]
    flags = plan.random, plan.checked, made.repeatable and _fast_path
    return shim.Plan(
        plan.id, plan.reads, made.offsets, list(written), fresh, slots, made.returns, *flags
    )


def record(operator: Operator, values: Values) -> tuple[Any, Any]:
    """Return a plan for the shim to append, or None and the call's result."""
    for index, decode in _decoders(operator):
        if values[index] is not None:
            values[index] = decode(values[index])
    with unobserved():
        if operator.op in PLANNERS:
            return PLANNERS[operator.op](values), None
        direct = DIRECT.get(operator.op, operator.rewrite)
        if direct is not None:
            positional, keywords = operator.split(values)
            result = direct(*positional, **keywords)
            if result is not NotImplemented:
                return None, result
        # A custom op may mean to mix devices.
        if operator.op.namespace != "aten" and any(
            each.is_cpu and each.dim() for each in tensors_in(values)
        ):
            return None, fallback.run(operator, values, "it takes CPU tensors")
        if has_host_elements(operator, values):
            return None, operator.call_kernel(
                torch._C.DispatchKey.CompositeExplicitAutograd, values
            )
        check_devices(operator, values)
        try:
            _, made = Recorder.plan(operator, values, _Device(), storages.resize_strided)
        except Unplannable as refusal:
            reason = str(refusal)
        else:
            if made.native is None:
                made.native = _native(made)
            return made.native, None
        return None, fallback.run(operator, values, reason)


def locate() -> int:
    return line_number(user_line())


def pace(cue: int) -> None:
    with launcher.lock:
        _pacer.answer(Cue(cue))


def _after_op(blocking: bool) -> None:
    if not blocking:
        launcher.launch_op(shim)
        return
    with launcher.lock:
        launcher.synchronize()
        launcher.ledger.latest = None
        launcher.materialize(shim, "debug")
        launcher.synchronize()
        if launcher.ledger.latest is not None:
            raise launcher.ledger.latest.at_call()


def synchronize() -> None:
    launcher.materialize(shim, "synchronize")
    launcher.synchronize()
    arrivals.finish()
    collect()


def collect() -> None:
    launcher.collect(shim)


def resize_storage(whole: torch.Tensor, size: int) -> None:
    with unobserved():
        storages.resize_storage(whole, size)


def open_door() -> None:
    untrace_members(sys.modules[__name__], transfers, type(launcher))
    startup.open_tapes.append(shim)
    Recorder.on_forget.append(shim.forget_plans)
    # Handing each backward pass to another thread costs a third of a step's host time.
    torch.autograd.set_multithreading_enabled(False)
    _libraries.append(operators.allow_moving_parameters())
    operators.print_from_the_host()
    shim.activate(operators.whole_ops(DIRECT), operators.autocast_ops(), LANDMARKS, _after_op)
