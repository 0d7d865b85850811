"""What the shim calls for an op that it cannot repeat, on any tape. csrc/route.h is the rest."""

import sys
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from deferfuse.compat.torch_internals import MKLDNN_LAYOUT, call_unobserved
from deferfuse.compat.untraced import untrace_members
from deferfuse.errors import user_line
from deferfuse.graph.plan import Plan
from deferfuse.ops import schemas
from deferfuse.record import native
from deferfuse.record.call import STRANGER, Call
from deferfuse.record.frontend import Answer, Frontend
from deferfuse.record.knowledge import origins
from deferfuse.record.operators import Operator, Values, operator_of
from deferfuse.record.planning.families import may_have_family
from deferfuse.record.planning.planner import CallPlan, ResizeFirst
from deferfuse.record.planning.steps import Unplannable
from deferfuse.record.recorder import Recorder
from deferfuse.runtime.plans import known_plans, line_number

_LAYOUTS = (
    torch.strided,
    torch.sparse_coo,
    torch.sparse_csr,
    MKLDNN_LAYOUT,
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
    "ScalarType": lambda code: native.shim.dtype(code),
    "Layout": _LAYOUTS.__getitem__,
    "MemoryFormat": _FORMATS.__getitem__,
}


@cache
def _decoders(operator: Operator) -> list[tuple[int, Callable[[int], Any]]]:
    kinds = enumerate(map(schemas.type_name, operator.arguments))
    return [(index, _ENUMERATIONS[kind]) for index, kind in kinds if kind in _ENUMERATIONS]


@cache
def _goes_by_signature(operator: Operator) -> bool:
    """Whether a call's tensors need not be looked at, once its family is known."""
    return may_have_family(operator) and not (operator.rewrite or operator.spec.accepts)


def route(
    frontend: Frontend, operator: Operator, values: Values, signature: bytes | None, layout: bytes
) -> Answer | None:
    """None asks the shim to describe the call again."""
    for index, decode in _decoders(operator):
        if values[index] is not None:
            values[index] = decode(values[index])
    # A lazy module's parameter refuses to tell its shape, even while it is moved.
    values[:] = [each.data if is_lazy(each) else each for each in values]
    call = None
    if _goes_by_signature(operator) and signature is not None:
        # A frontend that let one call of a family be planned lets them all.
        known = Recorder.recall(call := Call(operator, values, signature, layout))
        if isinstance(known, CallPlan):
            return frontend.accept(call, known)
    return call_unobserved(_answer, frontend, operator, values, signature, layout, call)


def _answer(
    frontend: Frontend,
    operator: Operator,
    values: Values,
    signature: bytes | None,
    layout: bytes,
    call: Call | None,
) -> Answer | None:
    if (answer := frontend.intercept(operator, values)) is not None:
        return answer
    call = call or Call(operator, values, signature, layout)
    if STRANGER in call.roles:
        frontend.tape.inspect(call.tensors(of_operands=False)[0])  # it raises, and says why
    try:
        return frontend.accept(call, Recorder.plan(call))
    except NotImplementedError as error:
        return frontend.lacks(error)
    except ResizeFirst as request:
        resizes = request.resizes
    except Unplannable as refusal:
        resizes, reason = [], str(refusal)
    for place, geometry in resizes:
        frontend.resize(call.tensors()[place], geometry.shape, geometry.strides)
    return None if resizes else frontend.refuse(operator, values, reason)


def decide_checks(
    frontend: Frontend, origin: origins.Origin, overwrites: bool
) -> tuple[int, list[int]] | None:
    """None if the host knows that any such call's checks pass. Otherwise the id to record, and the
    user's line for each check that is left to the device."""
    try:
        is_trusted = frontend.cuts.trusts_indices
        still_open, is_general = ([], False) if is_trusted else origins.decide(origin)
    except (IndexError, RuntimeError) as error:
        frontend.cuts.wait_for_checks()  # the CPU would have stopped at an earlier bad op
        raise error.with_traceback(None) from None  # the user's call is the last frame of interest
    if is_general and not still_open:
        return None
    if isinstance(meaning := origin.describe()[0], Plan):
        identity = meaning.id if still_open else meaning.unchecked_id
        lines = [user_line() for _ in still_open]
    else:
        recorded = meaning.bundle.checking(still_open)
        identity, lines = recorded.id, [node.plan.line for node in still_open]
        known_plans[identity] = recorded
    if lines:
        frontend.cuts.expect_check(lines[0], overwrites)
    return identity, [*map(line_number, lines)]


def operator_named(name: str, overload: str) -> Operator:
    return operator_of(schemas.find_op(name, overload))


def locate() -> int:
    return line_number(user_line())


untrace_members(sys.modules[__name__])
