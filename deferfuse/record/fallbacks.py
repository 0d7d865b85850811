"""Counts the ops that ran on the CPU for want of a plan, and warns of each once."""

import warnings

from deferfuse.compat.torch_internals import schema_of
from deferfuse.counters import counters
from deferfuse.errors import FallbackWarning, user_line
from deferfuse.record.operators import Operator
from deferfuse.runtime.journal import journal

_warned: set[str] = set()


def count(operator: Operator, reason: str) -> None:
    name = schema_of(operator.op).name
    counters.fallbacks[name] += 1
    journal.note_fallback(name, reason)
    if name not in _warned:
        _warned.add(name)
        warnings.warn(
            f"{name} at {user_line()} ran on the CPU, "
            f"which ends the region and copies its tensors: {reason}.",
            FallbackWarning,
            stacklevel=2,
        )


def forget_warnings() -> None:
    """Warn again of each op that falls back."""
    _warned.clear()
