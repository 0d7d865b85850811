"""What the ops over one, two or three spatial axes share."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from deferfuse.ops.registry import Function, aten, lowering

Sizes = tuple[int, ...]


def per_axis(values: Sequence[int], rank: int) -> Sizes:
    """One number stands for every spatial axis."""
    return tuple(values) * rank if len(values) == 1 else tuple(values)


def named(name: str, function: Callable[..., Any], first: Any) -> Callable[..., Any]:
    """`function` with its first argument bound, under the name that stands for it in cache keys."""
    bound: Any = partial(function, first)
    bound.__name__ = bound.__qualname__ = name
    bound.__module__ = function.__module__
    return bound


def spatial_lowering(
    *patterns: str, ranks: Sequence[int] = (2, 3), **options: Any
) -> Callable[[Function], Function]:
    """Lower ops named like "avg_pool{}" for each rank, which the function takes first."""

    def register(function: Function) -> Function:
        for rank in ranks:
            bound = named(f"{function.__name__}_{rank}d", function, rank)
            packets = [getattr(aten, pattern.format(f"{rank}d")) for pattern in patterns]
            lowering(*(packet.default for packet in packets), **options)(bound)
        return function

    return register
