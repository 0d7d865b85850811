"""The ranges of `torch.cuda.nvtx`. They appear in the traces of `torch.profiler`."""

import threading
from contextlib import AbstractContextManager
from typing import Any

import torch

__all__ = ["mark", "range", "range_end", "range_pop", "range_push", "range_start"]


class _Pushed(threading.local):
    def __init__(self) -> None:
        self.ranges: list[Any] = []


_pushed = _Pushed()


def range(msg: str, *args: Any, **kwargs: Any) -> AbstractContextManager[Any]:
    return torch.profiler.record_function(msg.format(*args, **kwargs))


def range_start(msg: str) -> Any:
    return torch.profiler.record_function(msg).__enter__()


def range_end(range_id: Any) -> None:
    range_id.__exit__(None, None, None)


def range_push(msg: str) -> int:
    _pushed.ranges.append(range_start(msg))
    return len(_pushed.ranges) - 1


def range_pop() -> int:
    """The depth of the range that ends, or -1 if none was open."""
    if not _pushed.ranges:
        return -1
    range_end(_pushed.ranges.pop())
    return len(_pushed.ranges)


def mark(msg: str) -> None:
    range_end(range_start(msg))
