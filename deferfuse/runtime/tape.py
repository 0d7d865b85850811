"""What the runtime asks of whatever records ops."""

from collections.abc import Sequence
from typing import Any, Protocol

from deferfuse.graph.region import Region


class Tape(Protocol):
    """The pending region of one door. The shim is one, and each `defer_and_fuse` block has one."""

    def cut(self, region_type: type[Region], queue: list[Region], first: int, /) -> bool:
        """Append the pending region, if any, to `queue`. Its live values get ids from `first`."""

    def counts(self) -> tuple[int, int]:
        """The ops ever recorded, and those pending."""

    def collect(self) -> Sequence[int]:
        """Hand over the ids that neither a storage nor the pending region needs."""

    def tokens(self) -> bytes:
        """A word for each pending op."""

    def follow(self, tokens: bytes, checkpoint: int, /) -> None:
        """Until the next cut: expect these tokens, or if there are none, cue at this length."""

    def peek(self, tensors: Sequence[Any], /) -> tuple[list[int], int, list[int], list[int]]:
        """The pending program, op count and offsets, and the value of each tensor (-1 if it is not
        pending), or with no tensors every live value."""
