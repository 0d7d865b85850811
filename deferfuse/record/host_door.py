"""The door for ordinary CPU tensors: one `defer_and_fuse` block.

A recorded op returns plain CPU tensors whose memory is filled when something reads it.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch

from deferfuse.frontends.device import fallback
from deferfuse.graph.arrays import ArrayType
from deferfuse.ops.dtypes import TO_TORCH, is_inexact
from deferfuse.record import host_memory
from deferfuse.record.host_tape import Cell, HostTape
from deferfuse.record.operators import Operator, Values, tensors_in
from deferfuse.record.planning.planner import CallPlan
from deferfuse.record.planning.steps import Unplannable
from deferfuse.record.recorder import Recorder, unobserved
from deferfuse.record.signature import Call
from deferfuse.runtime.launcher import launcher
from deferfuse.runtime.repeats import Pacer
from deferfuse.runtime.uploads import Uploader

_CPU = torch.device("cpu")


def is_plain(tensor: torch.Tensor) -> bool:
    dense = tensor.layout == torch.strided and not tensor.is_quantized and not tensor.is_nested
    return tensor.is_cpu and dense and torch._C._has_storage(tensor) and not tensor._is_zerotensor()


class HostDoor:
    def __init__(self) -> None:
        self.tape = HostTape()
        self._pacer = Pacer(
            self.tape, lambda reason: launcher.materialize(self.tape, reason, wait=False)
        )
        self._written: set[int] = set()  # ids of the tensors that the current call writes
        self._uploader = Uploader(self.tape)

    def _is_stale(self, tensor: torch.Tensor) -> bool:
        cell = self.tape.find(tensor)
        return cell is not None and cell.stale

    def holds(self, tensor: torch.Tensor) -> bool:
        return tensor.dim() > 0 or id(tensor) in self._written or self._is_stale(tensor)

    def base_of(self, tensor: torch.Tensor) -> ArrayType:
        return self._cell(tensor).type

    def _cell(self, tensor: torch.Tensor) -> Cell:
        cell, size = self.tape.find(tensor), tensor.untyped_storage().nbytes()
        if cell is not None and cell.type.nbytes != size:
            # The storage was resized by something that is no op of this tensor's.
            self.synchronize([tensor], "read")
            self.tape.release(cell)
            cell.type = host_memory.type_for(tensor, size)
        return cell or self.tape.watch(tensor, host_memory.type_for(tensor, size))

    def _is_deferred(self, operator: Operator, values: Values) -> bool:
        # Draws come from the CPU's own generator, so a block changes no random number.
        if operator.random or operator.resizes or operator.op.namespace == "profiler":
            return False
        named, tensors = operator.named(values), list(tensors_in(values))
        if named.get("device") not in (None, _CPU) or not all(map(is_plain, tensors)):
            return False
        # Bookkeeping on known numbers, like an optimizer's step counter, is not worth a cut later.
        if isinstance(named.get("size"), list) and math.prod(named["size"]) > 1:
            return bool(tensors) or operator.lowering is not None
        if not tensors:
            return operator.lowering is not None and operator.name not in ("scalar_tensor", "full")
        return any(each.numel() > 1 or self._is_stale(each) for each in tensors)

    def record(self, operator: Operator, values: Values) -> Any:
        if not self._is_deferred(operator, values):
            return self._run_now(operator, values, "read")
        self._written = {
            id(each) for index in operator.mutated(values) for each in tensors_in(values[index])
        }
        try:
            call, made = Recorder.plan(operator, values, self, self._resize)
        except Unplannable as refusal:
            reason = str(refusal)
        else:
            if not made.plan.random:
                return self._append(call, made)
            return self._run_now(operator, values, "read")
        is_read = operator.data_dependent or operator.rewrite or operator.is_addressing
        result = self._run_now(operator, values, "read" if is_read else "fallback")
        if not is_read:
            fallback.count(operator, reason)
        return result

    def _run_now(self, operator: Operator, values: Values, reason: str) -> Any:
        is_factory = operator.name.endswith("_like") or operator.name.startswith("new_")
        shape_only = operator.name == "set_" or (is_factory and not operator.written)
        tensors = [] if shape_only else [*filter(is_plain, tensors_in(values))]
        self.synchronize(tensors, reason)
        result = operator.call(values)
        written = [each for index in operator.mutated(values) for each in tensors_in(values[index])]
        if not shape_only:
            self.invalidate(filter(is_plain, written))
        return result

    def _resize(self, tensor: torch.Tensor, sizes: Sequence[int], strides: Sequence[int]) -> None:
        self.synchronize([tensor], "read")
        tensor.resize_(sizes).as_strided_(sizes, strides)
        self.invalidate([tensor])

    def _append(self, call: Call, made: CallPlan) -> Any:
        tape, plan = self.tape, made.plan
        operands = [self._cell(tensor) for tensor in call.operands]
        backward = torch._C._current_graph_task_id() != -1
        forward = (
            not backward
            and torch.is_grad_enabled()
            and any(each.requires_grad for each in call.tensors)
        )
        token = tape.token(made, operands, forward or backward)
        if (cue := tape.cue(token, forward)) is not None:
            with launcher.lock:
                self._pacer.answer(cue)
        for index in plan.reads:
            if not operands[index].stale and not operands[index].value:
                operands[index].value = self._uploader.upload(self._memory(operands[index]))
        results = [
            torch.empty_strided(view.shape, view.strides, dtype=TO_TORCH[view.dtype], device="cpu")
            for view in made.fresh
        ]
        fresh = [
            tape.watch(result, plan.storages[view.storage])
            for result, view in zip(results, made.fresh, strict=True)
        ]
        for cell in fresh:
            cell.fresh = True
        tape.append(call, made, operands, fresh, token, backward)
        for cell, tensor in zip(operands, call.operands, strict=True):
            if cell.exposed:
                self.expose(tensor)
        return made.results(call, results)

    def _memory(self, cell: Cell) -> np.ndarray:
        storage = cell.storage()
        if storage is None:
            return np.empty(cell.type.shape, cell.type.dtype)
        if storage.nbytes() < cell.type.nbytes:
            raise RuntimeError(
                "A storage was shrunk inside defer_and_fuse while its value was in use."
            )
        return host_memory.array_at(storage, storage.data_ptr(), cell.type)

    def _write_back(self, cell: Cell) -> None:
        with launcher.lock:
            array = launcher.read(cell.value)
        memory = self._memory(cell)
        if memory.nbytes < 2**20:
            np.copyto(memory, array)
        else:
            # New pages are the cost of a large copy, and PyTorch spreads them over its threads.
            target = torch.from_numpy(memory.reshape(-1).view(np.uint8))
            target.copy_(host_memory.borrow(array, target))
        cell.stale = cell.fresh = False

    def synchronize(self, tensors: Iterable[torch.Tensor], reason: str) -> None:
        """Bring the memory of these tensors up to date."""
        for cell in filter(None, map(self.tape.find, tensors)):
            if cell.pending >= 0:
                launcher.materialize(self.tape, reason)
            if cell.stale:
                with unobserved():
                    self._write_back(cell)

    def invalidate(self, tensors: Iterable[torch.Tensor]) -> None:
        """Drop the copies of tensors whose memory may be changed from outside."""
        for cell in filter(None, map(self.tape.find, tensors)):
            if cell.exposed:
                self.tape.release(cell)
            elif not cell.stale:
                self.tape.forget(cell)

    def expose(self, tensor: torch.Tensor) -> None:
        """Keep a tensor's memory in step from now on, since code outside PyTorch can reach it."""
        self.synchronize([tensor], "read")
        self._cell(tensor).exposed = True
        self.invalidate([tensor])

    def close(self) -> None:
        """Fill every tensor that is still alive. No error may leave one unfilled."""
        errors: list[BaseException] = []
        # The first attempt reports a failure or takes a Ctrl-C, and the second gets past it.
        for _ in range(2):
            try:
                launcher.materialize(self.tape, "block exit")
                break
            except BaseException as error:
                errors.append(error)
        with unobserved():
            for cell in list(self.tape.cells.values()):
                try:
                    if cell.stale and cell.storage() is not None:
                        self._write_back(cell)
                except BaseException as error:
                    errors.append(error)
                    # A plain tensor cannot raise when it is read later, but it can look wrong.
                    if cell.fresh:
                        self._memory(cell)[...] = np.nan if is_inexact(cell.type.dtype) else 0
                self.tape.forget(cell)
        launcher.collect(self.tape)
        if errors:
            raise errors[0]
