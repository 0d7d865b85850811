"""A block's frontend: which calls it defers, and how results reach the CPU's memory.

csrc/block.h brings the ops here, and csrc/host_tape.h guards the memory in the meantime.
"""

import math
import threading
import warnings
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch

from deferfuse import config
from deferfuse.compat.untraced import untrace_members
from deferfuse.frontends.block import hooks
from deferfuse.graph.cuts import Reason
from deferfuse.ops.indexing.joins import joins_another_list
from deferfuse.record import fallbacks, native, startup
from deferfuse.record.call import Call
from deferfuse.record.cuts import CutPolicy
from deferfuse.record.frontend import Answer, Frontend, frontends, own_frontends
from deferfuse.record.knowledge import origins
from deferfuse.record.operators import Operator, Values, tensors_in
from deferfuse.record.planning.planner import CallPlan
from deferfuse.runtime.faults import Fault
from deferfuse.runtime.runtime import runtime

_PLAIN_RESULTS = {"device": torch.device("cpu"), "layout": torch.strided, "pin_memory": False}

_blocks: list["Block"] = []


def _at_once(repeatable: bool = True) -> Answer:
    return native.shim.Plan.at_once(repeatable and config.fast_path())


class Block(Frontend):
    """One thread's block at a time. A cut waits for its launch, which reads the user's memory."""

    device_type = "cpu"
    tape: Any

    def __init__(self) -> None:
        super().__init__(native.shim.HostTape.create())
        self.cuts = CutPolicy(self.tape, self._see_through)
        self._lock = threading.RLock()  # any thread may need the block's results

    def is_on_this_thread(self) -> bool:
        return native.shim.open_tape() is self.tape

    def intercept(self, operator: Operator, values: Values) -> Answer | None:
        named = operator.named(values)
        if any(named.get(name) not in (None, plain) for name, plain in _PLAIN_RESULTS.items()):
            return _at_once()
        if any(True for _ in tensors_in(values)):
            return _at_once() if joins_another_list(operator.op, values) else None
        # A single number is likely to be read again, and `zeros` costs no more than its record.
        is_single = operator.spec.only_copies and math.prod(named.get("size", ())) <= 1
        return _at_once() if is_single or operator.lowering is None else None

    def resize(self, tensor: torch.Tensor, sizes: Sequence[int], strides: Sequence[int]) -> None:
        native.shim.settle_for_writing(tensor)  # the block does not see this op
        tensor.resize_(sizes).as_strided_(sizes, strides)

    def accept(self, call: Call, made: CallPlan) -> Answer:
        return _at_once() if made.plan.random else super().accept(call, made)

    def lacks(self, error: NotImplementedError) -> Answer:
        return _at_once()

    def refuse(self, operator: Operator, values: Values, reason: str) -> Answer:
        if operator.data_dependent or operator.rewrite:
            return _at_once()
        fallbacks.count(operator, reason)
        return _at_once(repeatable=False)

    def _land(self) -> None:
        """Wait for the last region. A storage whose value has failed keeps what it held."""
        if not self.tape.is_launching:
            return
        runtime.synchronize(self.cuts.inbox)
        for key, value in self.tape.stale(None) if runtime.failed_values() else ():
            if value in runtime.failed_values():
                self.tape.give_up(key, value)
        self.tape.landed()
        # No later read will raise, since every CPU tensor has memory again.
        self.cuts.inbox.is_urgent = self.cuts.inbox.fault is not None

    def _see_through(self, submit: Callable[[], object]) -> None:
        with self._lock:
            self._land()
            submit()
            self._land()

    def _write_back(self, key: int | None) -> None:
        for each, value in self.tape.stale(key):
            if isinstance(found := runtime.read(value, self.cuts.inbox), Fault):
                self.cuts.inbox.put(found, is_urgent=True)
                self.tape.give_up(each, value)
            else:
                self.tape.fill(each, value, found)

    def _settle(self, key: int | None, reason: Reason, raises: bool) -> None:
        with self._lock:
            self._land()
            if key is not None and self._fill_from_host(key):
                return
            if key is None or (not self.tape.stale(key) and self.tape.is_in_region(key)):
                self.cuts.submit(reason)
            self._write_back(key)
            if key is None:
                self.tape.forget_settled()
                runtime.release(self.tape.collect)
        if raises and self.cuts.inbox.is_urgent:
            self.cuts.raise_fault()

    def _fill_from_host(self, key: int) -> bool:
        if (known := origins.known_elements(self.tape.source_of(key))) is None:
            return False
        self.tape.fill(key, 0, known.copy())
        return True

    # The shim calls these, on any thread.

    def settle(self, key: int, raises: bool) -> None:
        """Bring a storage's memory up to date, or else launch the pending ops that read it."""
        self._settle(key, Reason.READ, raises and self.is_on_this_thread())

    def settle_all(self, raises: bool) -> None:
        self._settle(None, Reason.READ, raises and self.is_on_this_thread())

    def close(self) -> None:
        self._settle(None, Reason.BLOCK_EXIT, raises=True)
        for frontend in own_frontends():
            frontend.cuts.cut(Reason.BLOCK_EXIT)
        self.cuts.inbox.give_advice()


untrace_members(Block)


def settle_everything() -> None:
    for block in _blocks if startup.is_started() else ():
        block.settle_all(raises=False)


@cache
def _activate() -> bool:
    if not hooks.install(settle_everything):
        warnings.warn(
            "defer_and_fuse() defers no op on CPU tensors in this process, since another "
            "library has taken the dispatch key that it needs.",
            stacklevel=4,
        )
        return False
    return True


def idle_tape() -> Any:
    for block in _blocks:
        if not block.tape.is_open:
            return block.tape
    with startup.undisturbed():
        if not _activate():
            return None
        frontends.append(block := Block())
        _blocks.append(block)
    return block.tape
