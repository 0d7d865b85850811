"""Cuts loops over compiled graphs.

The tape counts a graph as one op, so repeat detection would first look after a hundred of them.
"""

import enum
from dataclasses import dataclass, field

from deferfuse.frontends.device.transfers import shim
from deferfuse.graph.region import Bundle
from deferfuse.runtime.launcher import launcher
from deferfuse.runtime.repeats import LAUNCH_WORTH, LONGEST_REGION, PATIENT_LENGTH


class Role(enum.Enum):
    INFERENCE = enum.auto()
    FORWARD = enum.auto()
    BACKWARD = enum.auto()


@dataclass
class _Pending:
    """The compiled graphs in the region that began after `start` ops."""

    start: int = -1
    segments: list[int] = field(default_factory=list)
    ops: int = 0
    weight: int = 0


_pending = _Pending()


def _current() -> _Pending:
    global _pending
    recorded, pending = shim.counts()
    if _pending.start != recorded - pending:
        _pending = _Pending(recorded - pending)
    return _pending


def before(segment: int, role: Role) -> None:
    """Cut if the region is long enough and is back at its first graph, so that rounds are alike."""
    region = _current()
    # Under autograd, a graph that comes again is probably a layer of a step that ends by itself.
    fullness = (
        region.weight / LAUNCH_WORTH if role is Role.INFERENCE else region.ops / PATIENT_LENGTH
    )
    if fullness < 1:
        return
    # The first graph may be no part of the loop.
    if segment == region.segments[0] or (fullness >= 2 and segment in region.segments):
        launcher.materialize(shim, "repeat", wait=False)
    elif region.ops >= LONGEST_REGION:
        launcher.materialize(shim, "length", wait=False)


def after(segment: int, bundle: Bundle) -> None:
    region = _current()
    region.segments.append(segment)
    region.ops += len(bundle.nodes)
    region.weight += bundle.weight
