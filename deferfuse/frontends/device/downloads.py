"""Copies to pinned memory with `non_blocking=True` whose bytes have not been put in place.

That is done when a program may first rely on them: at a synchronization, at an event, or at a later
blocking read. No thread is needed, since PjRt sends the bytes to the host by itself.
"""

import contextlib
import threading
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import EllipsisType, NoneType
from typing import Any

import torch

from deferfuse.compat.torch_internals import unobserved, viewed_by, without_subclass_overrides
from deferfuse.graph.region import ID_BLOCK
from deferfuse.record import native
from deferfuse.runtime.runtime import runtime

_Tensor: Any = torch.Tensor
_PROPERTIES = ("shape", "dtype", "device", "ndim", "layout", "is_cpu", "requires_grad")
_METADATA = {
    *(getattr(_Tensor, name).__get__ for name in _PROPERTIES),
    *(_Tensor.size, _Tensor.dim, _Tensor.numel, _Tensor.stride, _Tensor.is_pinned, _Tensor.__len__),
}
# Each unfinished copy holds its own value on the device.
_MOST_UNFINISHED = 1024


def _only_views(func: Callable[..., Any], args: Any) -> bool:
    if func is _Tensor.__getitem__:
        index = args[1] if isinstance(args[1], tuple) else (args[1],)
        return all(type(each) in (int, slice, NoneType, EllipsisType) for each in index)
    return func in (_Tensor.narrow, _Tensor.select, _Tensor.view, _Tensor.view_as)


class Downloading(torch.Tensor):
    """The class of a copy's target until its bytes are there, so that using it early waits.

    On CUDA such a program usually wins its race. Here it would lose it every time. An op that
    reaches the memory through another tensor is seen by csrc/downloads.h, which cannot raise.
    """

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        with downloads.undisturbed(), without_subclass_overrides():
            # Filling a buffer piece by piece must not wait for the earlier pieces.
            if func is _Tensor.copy_ and len(args) > 1 and getattr(args[1], "is_tpu", False):
                return func(*args, **(kwargs or {}))
            if func in _METADATA:
                return func(*args, **(kwargs or {}))
            if _only_views(func, args):
                return downloads.guard(func(*args, **(kwargs or {})))
        downloads.finish()
        return func(*args, **(kwargs or {}))


@dataclass
class _Copy:
    target: torch.Tensor
    value: int
    complete: Callable[[], None]
    guarded: list[torch.Tensor]


class PendingDownloads:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.unfinished: deque[_Copy] = deque()
        self._last_copy: dict[int, _Copy] = {}  # that each guarded tensor waits for, by its `id`
        self._finishing = self._is_harmless = False
        self._error: BaseException | None = None  # that `before_op` could not raise

    @contextlib.contextmanager
    def undisturbed(self) -> Iterator[None]:
        """The ops in this scope touch no element of a copy's target."""
        with self.lock:
            earlier, self._is_harmless = self._is_harmless, True
            try:
                yield
            finally:
                self._is_harmless = earlier

    def before_op(self) -> None:
        with self.lock:
            while self.unfinished and not (self._is_harmless or self._finishing):
                earlier, self._error = self._error, None
                try:
                    self.finish()
                except (Exception, KeyboardInterrupt) as error:
                    earlier = earlier or error
                self._error = earlier

    def expect(self, target: torch.Tensor, value: int, complete: Callable[[], None]) -> None:
        """The caller holds the lock."""
        self.unfinished.append(_Copy(target, value, complete, []))
        native.shim.await_download(target)
        self.guard(target)
        if (whole := viewed_by(target)) is not None:
            self.guard(whole)

    def guard(self, tensor: torch.Tensor) -> torch.Tensor:
        if self.unfinished and type(tensor) in (torch.Tensor, Downloading):
            newest = self._last_copy[id(tensor)] = self.unfinished[-1]
            newest.guarded.append(tensor)
            tensor.__class__ = Downloading
        return tensor

    def any_through(self, region: float) -> bool:
        """Whether a copy is unfinished in a region up to the one with this first id."""
        return any(copy.value < region + ID_BLOCK for copy in list(self.unfinished)[:1])

    def finish(self, through: float = float("inf")) -> None:
        if self._error is not None:
            error, self._error = self._error, None
            raise error
        if not self.unfinished:
            return
        with self.lock, unobserved():
            # Each copy ends in a blocking read, which comes back here.
            if self._finishing:
                return
            self._finishing = True
            try:
                while self.unfinished and self.unfinished[0].value < through + ID_BLOCK:
                    self._finish_oldest()
            finally:
                self._finishing = False

    def finish_ready(self) -> None:
        """Free what can be freed without waiting. The caller holds the lock."""
        for copy in list(self.unfinished):
            if not runtime.is_ready(copy.value) and len(self.unfinished) < _MOST_UNFINISHED:
                return
            self.finish(through=copy.value - copy.value % ID_BLOCK)

    def finish_if_writing(self, tensor: torch.Tensor) -> None:
        """An upload follows the earlier copies into its source's memory, as on one stream."""
        if self.unfinished:
            storage = tensor.untyped_storage()
            start, end = storage.data_ptr(), storage.data_ptr() + storage.nbytes()
            if any(start <= each.target.data_ptr() < end for each in list(self.unfinished)):
                self.finish()

    def _finish_oldest(self) -> None:
        copy = self.unfinished[0]
        try:
            copy.complete()
        except Exception:
            # A plain tensor cannot raise when it is read later, but it can look wrong.
            inexact = copy.target.is_floating_point() or copy.target.is_complex()
            copy.target.fill_(torch.nan if inexact else 0)
            self._forget_oldest()
            raise
        self._forget_oldest()

    def _forget_oldest(self) -> None:
        copy = self.unfinished[0]
        for tensor in copy.guarded:
            if self._last_copy.get(id(tensor)) is copy:
                tensor.__class__ = torch.Tensor
                del self._last_copy[id(tensor)]
        self.unfinished.popleft()
        if not self.unfinished:
            native.shim.await_download(None)


downloads = PendingDownloads()


def before_op() -> None:
    """What csrc/downloads.h calls."""
    downloads.before_op()
