"""The Recorder, which alone decides what an op call means."""

from collections.abc import Callable
from typing import Any, ClassVar

from deferfuse import spans
from deferfuse.compat.torch_internals import DispatchMode, Op
from deferfuse.record import native
from deferfuse.record.call import Call
from deferfuse.record.operators import Operator, Values, operator_of
from deferfuse.record.planning.planner import CallPlan, make_plan
from deferfuse.record.planning.stand_ins import StandIn
from deferfuse.record.planning.steps import Unplannable
from deferfuse.runtime.plans import known_plans

# Several times the longest region, so that a plan outlives the ops that use it.
_MOST_PLANS = 32768


class Recorder(DispatchMode):
    """Pushed as a mode, it hands each op to `record`, as a compiled graph's capture needs.

    The device and the blocks get their ops from the dispatcher, and come only for plans.
    """

    _plans: ClassVar[dict[bytes, CallPlan | str]] = {}  # a string is the reason that there is none
    on_forget: ClassVar[list[Callable[[], None]]] = []

    def __init__(self, record: Callable[[Operator, Values], Any]) -> None:
        super().__init__()
        self._record = record

    def __torch_dispatch__(self, func: Op, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        operator = operator_of(func)
        return self._record(operator, operator.bind(args, kwargs or {}))

    @classmethod
    def plan(cls, call: Call) -> CallPlan:
        """Raises the CPU's error for a bad call, and Unplannable for one that must fall back."""
        known = None if call.signature is None else cls._plans.get(call.signature)
        if isinstance(known, str):
            raise Unplannable(known)
        if known is not None:
            return known
        if len(cls._plans) >= _MOST_PLANS or len(known_plans) >= _MOST_PLANS:
            cls.forget()
        try:
            with spans.span("plan"):
                made = make_plan(StandIn(call))
        except Unplannable as refusal:
            if call.signature is not None:
                cls._plans[call.signature] = str(refusal)
            raise
        known_plans[made.plan.id] = made.plan
        if made.repeatable and call.signature is not None:
            cls._plans[call.signature] = made
        return made

    @classmethod
    def forget_signatures(cls) -> None:
        """Plan each call anew. Pending ops keep their plans."""
        cls._plans.clear()
        if native.shim is not None:
            native.shim.forget_plans()
        for forget in cls.on_forget:
            forget()

    @classmethod
    def forget(cls) -> None:
        cls.forget_signatures()
        known_plans.start_generation()
