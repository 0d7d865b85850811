"""What Python may ask of a tape. csrc/tape.h is the one class, and shim.cpp binds it."""

from collections.abc import Sequence
from typing import Any, Protocol

import torch

from deferfuse.graph.arrays import Sizes
from deferfuse.runtime.runtime import TakeRegion


class Tape(Protocol):
    frontend: Any  # asked for plans and cuts. The tape does not keep it alive
    most_held_bytes: int
    made_bytes: int  # of the tensors that the pending ops make
    input_count: int
    upload_count: int  # while ops were pending, as counted by the policy. A cut clears it
    seconds: float  # that the device is expected to take over them
    cues_next_op: bool
    has_leftovers: bool  # until the next cut: cue when a forward pass begins
    # Whether a check was left to the device. Until that is cleared, the tape calls
    # `CutPolicy.wait_for_checks` before a write in place.
    has_open_checks: bool
    has_pending_checks: bool  # such a check is among the pending ops

    @property
    def cut(self) -> TakeRegion:
        """A device tape's takes one more argument: the count of entries at which to stop."""

    def counts(self) -> tuple[int, int]:
        """The entries ever recorded, and those pending."""

    def keeps_at_most(self, size: int, /) -> bool:
        """Whether the pending values that a storage still points at take no more bytes."""

    def collect(self) -> Sequence[int]:
        """Hand over the ids that neither a storage nor the pending region needs."""

    def hold(self, size: int, /) -> None:
        """Count bytes that the pending ops will keep alive."""

    def attach(self, collective: Any, /) -> None:
        """Have `collective` see to the region that the next collective op is recorded in."""

    def tokens(self) -> bytes:
        """A word for each pending entry."""

    def bundles(self) -> tuple[list[int], int, int]:
        """The compiled graph behind each pending bundle, and their ops and weight in all."""

    def follow(self, tokens: bytes, checkpoint: int, /) -> None:
        """Until the next cut: expect these tokens, or if there are none, cue at this length."""

    def peek(self, tensors: Sequence[Any], /) -> tuple[list[int], int, list[int], list[int]]:
        """The pending program, entry count and offsets, and the value of each tensor (-1 if it is
        not pending), or with no tensors every live value."""

    def inspect(self, tensor: torch.Tensor, /) -> tuple[tuple[Sizes, torch.dtype], int, int]:
        """Of the tensor's storage: its type, its value's id or 0, and its pending value or -1."""
