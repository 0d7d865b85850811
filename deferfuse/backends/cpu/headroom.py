"""Keeps address space free for the compiler, which aborts the process if it runs out.

Tensors share the compiler's memory here, and it is needed just when they have filled that up: to
compile what is left of a region that did not fit.
"""

import contextlib
import mmap
import threading
from collections.abc import Iterator

import torch

# The pages are never touched, so they count only against a limit such as `ulimit -v`.
_BLOCK_BYTES, _BLOCKS, _FEWEST_BLOCKS = 2**24, 16, 2

_lock = threading.Lock()
_blocks: list[mmap.mmap] = []


def reserve() -> None:
    with _lock, contextlib.suppress(OSError, MemoryError):
        while len(_blocks) < _BLOCKS:
            _blocks.append(mmap.mmap(-1, _BLOCK_BYTES, mmap.MAP_PRIVATE))


@contextlib.contextmanager
def lent() -> Iterator[None]:
    reserve()
    with _lock:
        if len(_blocks) < _FEWEST_BLOCKS:
            raise torch.OutOfMemoryError(
                "Too little memory is left to compile. Free some tensors, and try again."
            )
        _blocks.clear()
    try:
        yield
    finally:
        reserve()
