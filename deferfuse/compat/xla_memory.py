"""Makes XLA's CPU client reuse its large blocks, for which it has no setting.

A launch takes all its temporaries as one block. Malloc maps one of 32 MiB or more afresh each time,
and faulting its pages in again takes a quarter of a training step. So XLA's library has its calls
of `posix_memalign` and `free` redirected to record/csrc/cpu/large_blocks.h, which keeps the last
four, and 64 MiB of smaller ones. Malloc's own settings would hold for every thread of the program.

The client also allocates only once a launch runs, when the next may have been given the weights.
And its compiler aborts the process if it runs out. So spare address space is set aside for both,
which matters under a limit such as `ulimit -v`.
"""

import contextlib
import mmap
from collections.abc import Iterator, Sequence
from typing import Any

import torch

LIBRARY = "/libjax_common.so"
# The spares suffice for as many launches of this size as the client lets be under way.
SURE_BYTES = 2**23
_SPARES_TO_COMPILE, _FEWEST_SPARES_TO_COMPILE = 16, 2
# If even this much were refused, Python itself could not go on.
_TINY_BYTES = 2**12

_shim: Any = None
_compiles: list[None] = []  # one for each that is under way


def keep_large_blocks(shim: Any) -> Sequence[int]:
    """The result's one item is true whenever a launch of `SURE_BYTES` may fail after all."""
    global _shim
    _shim = shim
    is_served = shim.keep_large_blocks(LIBRARY)
    shim.reserve_spares()
    return shim.is_short_of_memory if is_served else [True]


def release_large_blocks() -> None:
    if _shim is not None:
        _shim.release_large_blocks()
        _shim.reserve_spares()


def make_sure_of(size: int) -> None:
    """Raise MemoryError unless the client could have this many bytes now.

    Malloc cannot be asked, since what it keeps for this thread is of no use to the client's.
    """
    spares = 0 if _shim is None or _compiles else _shim.reserve_spares()
    if size > (SURE_BYTES if spares > _SPARES_TO_COMPILE else _TINY_BYTES):
        try:
            mmap.mmap(-1, size + SURE_BYTES, mmap.MAP_PRIVATE).close()
        except OSError:
            raise MemoryError(f"A launch needs {size / 2**20:.0f} MiB more than is left.") from None


@contextlib.contextmanager
def room_to_compile() -> Iterator[None]:
    """The compiler is needed just when memory is full: for the rest of a region that failed."""
    if _shim is None:
        yield
        return
    _compiles.append(None)
    try:
        if len(_compiles) == 1 and _shim.reserve_spares() < _FEWEST_SPARES_TO_COMPILE:
            raise torch.OutOfMemoryError("Too little memory is left to compile. Free some tensors.")
        _shim.spend_spares()
        yield
    finally:
        _compiles.pop()
        if not _compiles:
            _shim.reserve_spares()
