"""Work objects. As on CUDA, `wait()` orders later ops after the collective and does not block."""

from collections.abc import Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import torch
from torch.distributed import DistBackendError, Work

from deferfuse.compat.untraced import untrace_members
from deferfuse.distributed.link import Ranks

if TYPE_CHECKING:
    from deferfuse.distributed.messages import Message
    from deferfuse.distributed.session import Session


class FinishedWork(Work):
    """Work that needs no other rank."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        super().__init__()
        self._tensors = list(tensors)

    def wait(self, timeout: timedelta | None = None) -> bool:
        return True

    def synchronize(self) -> None:
        self.wait()

    def block_current_stream(self) -> None:
        self.wait()

    def is_completed(self) -> bool:
        return True

    def exception(self) -> Any:
        return None

    def is_success(self) -> bool:
        return self.exception() is None

    def result(self) -> list[torch.Tensor]:
        return self._tensors

    def get_future(self) -> Any:
        """It is complete at once, since whatever reads the tensors is ordered after the op."""
        future: Any = torch.futures.Future()
        future.set_result(self._tensors)
        return future


class CollectiveWork(FinishedWork):
    def __init__(self, tensors: Sequence[torch.Tensor], session: "Session", ranks: Ranks) -> None:
        super().__init__(tensors)
        self._session, self._ranks, self._serial = session, ranks, session.agreement.recorded

    def wait(self, timeout: timedelta | None = None) -> bool:
        """With a timeout, it blocks the host until the collective is done."""
        if timeout:
            self._session.wait(self._ranks, self._serial, timeout.total_seconds())
        self._session.watchdog.check(self._ranks)
        return True

    def is_completed(self) -> bool:
        if self._serial > self._session.agreement.launched:
            self._session.flush()
        return self._session.watchdog.has_finished(self._serial) or self.exception() is not None

    def exception(self) -> Any:
        message = self._session.watchdog.broken.get(self._ranks)
        return None if message is None else DistBackendError(message)


class MessageWork(FinishedWork):
    """`wait()` blocks until the peer has posted its side."""

    def __init__(self, message: "Message", session: "Session", ranks: Ranks) -> None:
        super().__init__([message.tensor])
        self._message, self._session, self._ranks = message, session, ranks

    def wait(self, timeout: timedelta | None = None) -> bool:
        self._session.mail.wait(self._message, timeout.total_seconds() if timeout else None)
        return True

    def is_completed(self) -> bool:
        self._session.mail.deliver()
        serial = self._message.serial
        return serial is not None and self._session.watchdog.has_finished(serial)

    def exception(self) -> Any:
        return self._message.error

    def get_future(self) -> Any:
        return self._message.future

    def _source_rank(self) -> int:
        return self._ranks.index(self._message.peers[0])

    source_rank = _source_rank


class CombinedWork(FinishedWork):
    def __init__(self, works: Sequence[Work]) -> None:
        super().__init__([])
        self._works = works

    def wait(self, timeout: timedelta | None = None) -> bool:
        for work in self._works:
            work.wait(timeout or timedelta(0))
        return True

    def is_completed(self) -> bool:
        return all(work.is_completed() for work in self._works)

    def get_future(self) -> Any:
        return torch.futures.collect_all([work.get_future() for work in self._works])


untrace_members(FinishedWork, CollectiveWork, MessageWork, CombinedWork)
