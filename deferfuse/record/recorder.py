"""The Recorder, which alone decides what an op call means, for both doors."""

import contextlib
from collections.abc import Callable, Hashable, Iterator
from functools import reduce
from operator import or_
from typing import Any, ClassVar

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from deferfuse.compat.untraced import untraced
from deferfuse.ops.schemas import Op
from deferfuse.record.operators import Operator, Values, operator_of
from deferfuse.record.planning.planner import CallPlan, ResizeFirst, make_plan
from deferfuse.record.planning.stand_ins import twin_of
from deferfuse.record.planning.steps import Unplannable
from deferfuse.record.signature import Call, Door
from deferfuse.runtime.plans import known_plans

# Several times the longest region, so that a plan outlives the ops that use it.
_MOST_PLANS = 32768


def _keys(*names: str) -> torch._C.DispatchKeySet:
    return reduce(
        or_, (torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, name)) for name in names)
    )


_FAKE = torch._C._TorchDispatchModeKey.FAKE
_INCLUDED = _keys("BackendSelect")
_EXCLUDED = _keys("AutocastCPU", "AutocastPrivateUse1", "AutogradFunctionality", "ADInplaceOrView")


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Run PyTorch ops for deferfuse's own ends, whatever modes and transforms the user is in."""
    with (
        torch._C.DisableTorchFunction(),
        _disable_current_modes()
        if torch._C._len_torch_dispatch_stack()
        else contextlib.nullcontext(),
        torch._C._ForceDispatchKeyGuard(_INCLUDED, _EXCLUDED),
    ):
        yield


class Recorder(TorchDispatchMode):
    """Pushed as a mode, it hands each op to `record`. The device asks it for plans directly."""

    _plans: ClassVar[
        dict[Hashable, CallPlan | str]
    ] = {}  # a string is the reason that there is none
    on_forget: ClassVar[list[Callable[[], None]]] = []

    def __init__(self, record: Callable[[Operator, Values], Any]) -> None:
        super().__init__()
        self._record = record

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # skipping would import Dynamo, which takes a second

    @untraced
    def __torch_dispatch__(self, func: Op, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch._C._get_dispatch_mode(_FAKE) is not None:
            return func(*args, **(kwargs or {}))  # a compiler, such as Helion's, is tracing
        if any(kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ for kind in types):
            return NotImplemented  # the subclass goes first, and its own ops come back here
        operator = operator_of(func)
        if operator.composite:
            # Inference mode skips autograd, which is what usually takes these apart.
            with self:
                key = torch._C.DispatchKey.CompositeImplicitAutograd
                return operator.call_kernel(key, operator.bind(args, kwargs or {}))
        if operator.metadata_only:
            return func(*args, **(kwargs or {}))
        with torch._C.DisableTorchFunction():
            return self._record(operator, operator.bind(args, kwargs or {}))

    @classmethod
    def plan(
        cls, operator: Operator, values: Values, door: Door, resize: Callable[..., None]
    ) -> tuple[Call, CallPlan]:
        """Raises the CPU's error for a bad call, and Unplannable for one that must fall back."""
        call = Call(operator, values, door)
        known = cls._plans.get(call.signature)
        if isinstance(known, str):
            raise Unplannable(known)
        if known is not None:
            return call, known
        if len(cls._plans) >= _MOST_PLANS or len(known_plans) >= _MOST_PLANS:
            cls.forget()
        try:
            with unobserved():
                twin = twin_of(call)
                made = make_plan(twin)
        except ResizeFirst as request:
            originals = dict(zip(map(id, twin.tensors), call.tensors, strict=True))
            for tensor, geometry in request.resizes:
                resize(originals[id(tensor)], geometry.shape, geometry.strides)
            return cls.plan(operator, values, door, resize)
        except Unplannable as refusal:
            cls._plans[call.signature] = str(refusal)
            raise
        known_plans[made.plan.id] = made.plan
        if made.repeatable:
            cls._plans[call.signature] = made
        return call, made

    @classmethod
    def forget_signatures(cls) -> None:
        """Plan each call anew. Pending ops keep their plans."""
        cls._plans.clear()
        for forget in cls.on_forget:
            forget()

    @classmethod
    def forget(cls) -> None:
        cls.forget_signatures()
        known_plans.start_generation()
