"""Makes XLA's CPU client reuse its large blocks, for which it has no setting.

A launch takes all its temporaries as one block. Malloc maps one of 32 MiB or more afresh each time,
and faulting its pages in again takes a quarter of a training step. So XLA's library has its calls
of `posix_memalign` and `free` redirected to record/csrc/large_blocks.h, which keeps the last four.
"""

from collections.abc import Callable
from typing import Any

_LIBRARY = "/libjax_common.so"

_releases: list[Callable[[], None]] = []


def keep_large_blocks(shim: Any) -> None:
    shim.keep_large_blocks(_LIBRARY)
    _releases[:] = [shim.release_large_blocks]


def release_large_blocks() -> None:
    for release in _releases:
        release()
