"""One group's collectives on `tpu` tensors, in terms of the few that ops/collectives.py has.

A collective's own op sees only whole, plain storages. Any other tensor is copied on the device,
so that how a rank came by its tensors does not show in the module.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed import DistBackendError, ReduceOp, Work

from deferfuse.compat.torch_internals import Op, storage_id, unobserved
from deferfuse.distributed import alone
from deferfuse.distributed.link import Ranks
from deferfuse.distributed.messages import Message
from deferfuse.distributed.session import Session
from deferfuse.distributed.work import CollectiveWork, FinishedWork, MessageWork
from deferfuse.frontends.device import scopes
from deferfuse.frontends.device.tape import DEVICE, tape, value_of
from deferfuse.ops.dtypes import FROM_TORCH
from deferfuse.ops.training import collectives as ops
from deferfuse.runtime.runtime import runtime


def _is_plain(tensor: Tensor) -> bool:
    if type(tensor) not in (Tensor, torch.nn.Parameter) or tensor.is_conj() or tensor.is_neg():
        return False
    return tensor.is_contiguous() and tape.inspect(tensor)[0] == (tensor.shape, tensor.dtype)


def _empty(like: Tensor, *shape: int) -> Tensor:
    return torch.empty(shape or like.shape, dtype=like.dtype, device=DEVICE)


def _staged(tensors: Sequence[Tensor], taken: set[int], is_read: bool) -> list[Tensor]:
    """The tensors, or copies that are plain and share no storage with another of the call's."""
    staged = []
    for tensor in tensors:
        if not _is_plain(tensor) or storage_id(tensor) in taken:
            tensor = _empty(tensor).copy_(tensor) if is_read else _empty(tensor)
        elif is_read and value_of(tensor) == 0:
            # It was never written, and so would not be an input of the module.
            tensor.zero_()
        taken.add(storage_id(tensor))
        staged.append(tensor)
    return staged


def _packed(tensors: Sequence[Tensor], width: int) -> Tensor:
    """A row for each tensor, padded with zeros."""
    rows = _empty(tensors[0], len(tensors), width).zero_()
    for row, tensor in zip(rows, tensors, strict=True):
        row[: tensor.numel()].view(tensor.shape).copy_(tensor)
    return rows


def _unpack(rows: Tensor, tensors: Sequence[Tensor]) -> None:
    for row, tensor in zip(rows, tensors, strict=True):
        tensor.copy_(row[: tensor.numel()].view(tensor.shape))


def _combiner(op: Any, tensors: Sequence[Tensor]) -> tuple[str, Any]:
    """The name of a reduce op, and what each rank first multiplies by."""
    name = getattr(op, "op", op).name.lower()
    for dtype in {tensor.dtype for tensor in tensors}:
        is_bitwise = name in ("band", "bor", "bxor")
        if (
            name == "unused"
            or (is_bitwise and (dtype.is_floating_point or dtype.is_complex))
            or (name in ("min", "max") and dtype.is_complex)
            or (name == "avg" and dtype == torch.bool)
        ):
            raise TypeError(f"tpu_dist cannot use ReduceOp.{name.upper()} with {dtype}.")
    if name != "premul_sum":
        return name, None
    if not isinstance(op, ReduceOp):
        raise TypeError("ReduceOp.PREMUL_SUM needs its factor: ReduceOp.PREMUL_SUM(factor).")
    state: Any = op.__getstate__()
    return "sum", state[1]


class Calls:
    """`session` is None in a group of one."""

    def __init__(self, session: Session | None, ranks: Ranks, position: int, seconds: float):
        self.session, self.ranks, self.position, self.seconds = session, ranks, position, seconds
        self.size = len(ranks)

    @contextlib.contextmanager
    def _call(self, name: str, tensors: Sequence[Tensor], fuses: bool = True) -> Iterator[None]:
        """Without `fuses`, each rank records other ops, which must stay out of fused modules."""
        for tensor in tensors:
            if tensor.dtype not in FROM_TORCH:
                raise TypeError(f"tpu_dist: {name} cannot take {tensor.dtype}. View it as uint8.")
        if self.session is None:
            with unobserved():
                yield
            return
        self.session.mail.drain()
        self._policy, may_fuse = self.session.policy(self.ranks, self.seconds)
        self._fuses = fuses and may_fuse
        with self.session.recording(self.ranks, name):
            if not fuses:
                self.session.flush()
            yield
            if may_fuse and not fuses:
                self.session.cut()

    def _run(
        self, op: Op, outputs: Sequence[Tensor], inputs: Sequence[Tensor] | None, *options: Any
    ) -> None:
        """With no `inputs`, the op works on `outputs` in place."""
        if self.session is None:
            for output, source in zip(outputs, inputs or (), strict=False):
                output.copy_(source.reshape(output.shape))
            return
        if inputs is not None:
            inputs = [tensor for tensor in inputs if tensor.numel()]
        outputs, taken = [tensor for tensor in outputs if tensor.numel()], set[int]()
        if not outputs:
            return
        lists = [_staged(outputs, taken, is_read=inputs is None)]
        lists += [] if inputs is None else [_staged(inputs, taken, is_read=True)]
        self.session.record(self._policy, self._fuses, op, *lists, *options)
        for output, staged in zip(outputs, lists[0], strict=True):
            if staged is not output:
                output.copy_(staged)

    def _work(self, tensors: Sequence[Tensor]) -> Work:
        if self.session is None:
            return FinishedWork(tensors)
        return CollectiveWork(tensors, self.session, self.ranks)

    def together(
        self, name: str, op: Op, outputs: Sequence[Tensor], inputs: Sequence[Tensor], *options: Any
    ) -> None:
        """Record an op of another package's that holds collectives."""
        with self._call(name, inputs):
            self._run(op, outputs, inputs, *options)

    def _check_rank(self, name: str, rank: int) -> None:
        if not 0 <= rank < self.size:
            raise ValueError(f"tpu_dist: {name} names rank {rank} of a group of {self.size}.")

    def _check_whole(self, name: str, whole: Tensor, part: Tensor, count: int) -> None:
        if whole.dtype != part.dtype or whole.numel() != part.numel() * count:
            raise ValueError(
                f"tpu_dist: {name} needs a tensor of {count} times {part.numel()} elements of "
                f"{part.dtype}, but got {list(whole.shape)} of {whole.dtype}."
            )

    def _check_list(self, name: str, tensors: Sequence[Tensor], own: Tensor) -> None:
        if len(tensors) != self.size:
            raise ValueError(f"tpu_dist: {name} needs {self.size} tensors, but got {len(tensors)}.")
        if any(tensor.dtype != own.dtype for tensor in tensors):
            raise ValueError(f"tpu_dist: all tensors of {name} must be of {own.dtype}.")
        self._check_whole(name, tensors[self.position], own, 1)

    def all_reduce(self, tensors: Sequence[Tensor], op: Any, root: int | None = None) -> Work:
        combiner, factor = _combiner(op, tensors)
        if root is not None:
            self._check_rank("reduce", root)
        with self._call("all_reduce", tensors):
            for tensor in tensors if factor is not None else ():
                tensor.mul_(factor)
            root = ops.EVERYONE if root is None else root
            self._run(ops.ALL_REDUCE, tensors, None, combiner, root)
        return self._work(tensors)

    def broadcast(self, tensors: Sequence[Tensor], root: int) -> Work:
        self._check_rank("broadcast", root)
        with self._call("broadcast", tensors):
            # What a receiver held is read too, so a failed value would stay failed.
            for tensor in tensors if runtime.failed_values() and root != self.position else ():
                tensor.zero_()
            self._run(ops.BROADCAST, tensors, None, root)
        return self._work(tensors)

    def all_gather(self, outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> Work:
        for output, source in zip(outputs, inputs, strict=True):
            self._check_whole("all_gather", output, source, self.size)
        with self._call("all_gather", inputs):
            self._run(ops.ALL_GATHER, outputs, inputs)
        return self._work(outputs)

    def reduce_scatter(self, outputs: Sequence[Tensor], inputs: Sequence[Tensor], op: Any) -> Work:
        combiner, factor = _combiner(op, inputs)
        for output, source in zip(outputs, inputs, strict=True):
            self._check_whole("reduce_scatter", source, output, self.size)
        with self._call("reduce_scatter", inputs):
            scaled = inputs if factor is None else [source * factor for source in inputs]
            self._run(ops.REDUCE_SCATTER, outputs, scaled, combiner)
        return self._work(outputs)

    def _gathered(self, source: Tensor, width: int) -> Tensor:
        rows = _empty(source, self.size, width)
        self._run(ops.ALL_GATHER, [rows], [_packed([source], width)])
        return rows

    def all_gather_lists(self, lists: Sequence[Sequence[Tensor]], inputs: Sequence[Tensor]) -> Work:
        for outputs, source in zip(lists, inputs, strict=True):
            self._check_list("all_gather", outputs, source)
        for outputs, source in zip(lists, inputs, strict=True):
            sizes = {output.numel() for output in outputs}
            with self._call("all_gather", [source], fuses=len(sizes) == 1):
                _unpack(self._gathered(source, max(sizes)), outputs)
        return self._work([output for outputs in lists for output in outputs])

    def reduce_scatter_list(self, output: Tensor, inputs: Sequence[Tensor], op: Any) -> Work:
        combiner, factor = _combiner(op, inputs)
        self._check_list("reduce_scatter", inputs, output)
        sizes = {source.numel() for source in inputs}
        with self._call("reduce_scatter", inputs, fuses=len(sizes) == 1):
            rows, row = _packed(inputs, max(sizes)), _empty(output, 1, max(sizes))
            rows = rows if factor is None else rows * factor
            self._run(ops.REDUCE_SCATTER, [row], [rows], combiner)
            _unpack(row, [output])
        return self._work([output])

    def _check_root(self, name: str, tensors: Sequence[Tensor], own: Tensor, root: int) -> None:
        self._check_rank(name, root)
        if root == self.position:
            self._check_list(name, tensors, own)
            for tensor in tensors:
                self._check_whole(name, tensor, own, 1)

    def gather(self, outputs: Sequence[Tensor], source: Tensor, root: int) -> Work:
        self._check_root("gather", outputs, source, root)
        with self._call("gather", [source], fuses=False):
            rows = self._gathered(source, source.numel())
            if root == self.position:
                _unpack(rows, outputs)
        return self._work(outputs)

    def scatter(self, output: Tensor, inputs: Sequence[Tensor], root: int) -> Work:
        self._check_root("scatter", inputs, output, root)
        with self._call("scatter", [output], fuses=False):
            width = output.numel()
            received = _empty(output, self.size, width)
            sent = _packed(inputs, width) if root == self.position else _empty(received)
            self._run(ops.ALL_TO_ALL, [received], [sent])
            output.copy_(received[root].view(output.shape))
        return self._work([output])

    def all_to_all(self, output: Tensor, source: Tensor, *splits: Sequence[int]) -> Work:
        """`splits` are the rows for each rank, of `output` and of `source`. Empty means even."""
        if output.dtype != source.dtype:
            raise ValueError(f"tpu_dist: all tensors of all_to_all must be of {source.dtype}.")
        sizes = [self._rows(*each) for each in zip((output, source), splits, strict=True)]
        # Only the other ranks can tell whether splits that are even here are even everywhere.
        is_promised = scopes.this_thread.scope.is_spmd_safe and len({*sizes[0], *sizes[1]}) == 1
        if any(splits) and not is_promised:
            with unobserved():
                outputs, inputs = output.split(sizes[0]), source.split(sizes[1])
            self.all_to_all_lists(outputs, inputs)
        else:
            self._check_whole("all_to_all", output, source, 1)
            with self._call("all_to_all", [source]):
                self._run(ops.ALL_TO_ALL, [output], [source])
        return self._work([output])

    def _rows(self, tensor: Tensor, splits: Sequence[int]) -> list[int]:
        length = len(tensor) if tensor.dim() else -1
        rows = list(splits) or [length // self.size] * self.size
        if len(rows) != self.size or sum(rows) != length or min(rows) < 0:
            raise ValueError(
                f"tpu_dist: all_to_all cannot split {list(tensor.shape)} into "
                f"{list(splits) or 'equal parts'} for {self.size} ranks."
            )
        return rows

    def all_to_all_lists(self, outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> Work:
        if len(inputs) != self.size:
            raise ValueError(f"tpu_dist: all_to_all needs {self.size} tensors, got {len(inputs)}.")
        self._check_list("all_to_all", outputs, inputs[self.position])
        self._check_list("all_to_all", inputs, outputs[self.position])
        counts = [[tensor.numel() for tensor in tensors] for tensors in (inputs, outputs)]
        is_promised = scopes.this_thread.scope.is_spmd_safe and len({*counts[0], *counts[1]}) == 1
        with self._call("all_to_all", inputs, fuses=is_promised):
            width = counts[0][0] if is_promised else self._widest(counts)
            received = _empty(inputs[0], self.size, width)
            self._run(ops.ALL_TO_ALL, [received], [_packed(inputs, width)])
            _unpack(received, outputs)
        return self._work(outputs)

    def _widest(self, counts: list[list[int]]) -> int:
        """The largest part that any rank sends. Only sizes pass through the host."""
        if self.session is None or alone.job_size:
            return max(*counts[0], *counts[1])
        table = self.session.agreement.exchange(self._policy, "sizes", counts, "all_to_all")
        for sender, (sent, _) in enumerate(table):
            for receiver, (_, expected) in enumerate(table):
                if sent[receiver] != expected[sender]:
                    raise DistBackendError(
                        f"tpu_dist: in all_to_all, rank {sender} of the group sends "
                        f"{sent[receiver]} elements to rank {receiver}, "
                        f"which expects {expected[sender]}."
                    )
        return int(max(max(sent) for sent, _ in table))

    def message(self, kind: str, tensor: Tensor, peer: int | None, channel: str) -> Work:
        if peer is not None:
            self._check_rank(kind, peer)
        if self.session is None or peer == self.position:
            raise ValueError(f"tpu_dist: a {kind} needs another rank than its own.")
        if tensor.dtype not in FROM_TORCH:
            raise TypeError(f"tpu_dist: a {kind} cannot take {tensor.dtype}. View it as uint8.")
        others = self.ranks[: self.position] + self.ranks[self.position + 1 :]
        message = Message(
            kind, tensor, others if peer is None else (self.ranks[peer],), self.seconds
        )
        self.session.mail.post(message, channel)
        return MessageWork(message, self.session, self.ranks)
