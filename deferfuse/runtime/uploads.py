"""Uploads for one tape, which bound the memory that its pending ops keep alive."""

import numpy as np

from deferfuse.runtime.launcher import launcher
from deferfuse.runtime.tape import Tape

# Pending ops keep the batches that they read alive. This many uploaded bytes end a region.
MOST_HELD_BYTES = 2**30


class Uploader:
    def __init__(self, tape: Tape) -> None:
        self._tape = tape
        self._region_start = self._held_bytes = 0

    def upload(self, array: np.ndarray) -> int:
        """Return the id of a new value that holds a copy of `array`."""
        recorded, pending = self._tape.counts()
        if self._region_start != recorded - pending or not pending:
            self._region_start, self._held_bytes = recorded - pending, 0
        self._held_bytes += array.nbytes
        if pending and self._held_bytes > MOST_HELD_BYTES:
            launcher.materialize(self._tape, "memory")
        launcher.collect(self._tape)
        return launcher.upload(array)
