"""Finds the runs of ops that always come together, which are called *chains*."""

from collections import Counter, defaultdict, deque
from collections.abc import Collection, Sequence
from itertools import groupby
from typing import NamedTuple

from deferfuse.liveness.analysis import AnyWired

_SHORTEST = 3
_FEWEST_OCCURRENCES = 3
# This many ops with steady sizes are worth parting from neighbours whose sizes vary.
_STEADY_RUN = 16


class Link(NamedTuple):
    """An op. In a chain, one with no plan may have any sizes."""

    template: int
    plan: int | None


Chain = tuple[Link, ...]
_Row = list[Link | None]  # no chain crosses a None


def _grown(row: _Row, starts: Sequence[int], width: int) -> Chain:
    """Extend the occurrences of one anchor for as long as they agree, and take them out."""
    chain = deque(filter(None, row[starts[0] : starts[0] + width]))
    for start in starts:
        row[start : start + width] = [None] * width
    for distance, step, add in ((width, 1, chain.append), (-1, -1, chain.appendleft)):
        while len(found := {row[start + distance] for start in starts}) == 1:
            if (link := found.pop()) is None:
                break
            add(link)
            for start in starts:
                row[start + distance] = None
            distance += step
    for start in starts if len(chain) < _SHORTEST else ():
        row[start + distance + 1 : start + distance + 1 + len(chain)] = chain
    return tuple(chain)


def _anchors(
    row: _Row, regions: Sequence[int], width: int
) -> list[tuple[tuple[Link | None, ...], list[int]]]:
    """Each run of this width with its places. One that every region has just once comes first."""
    places: dict[tuple[Link | None, ...], list[int]] = defaultdict(list)
    for start in range(len(row) - width):
        run = tuple(row[start : start + width])
        if None not in run and (run not in places or places[run][-1] + width <= start):
            places[run].append(start)
    return sorted(
        places.items(), key=lambda pair: (-len({regions[at] for at in pair[1]}), len(pair[1]))
    )


def _row(region: Sequence[Link], steady: Collection[Link], exact: Collection[int]) -> _Row:
    row: _Row = []
    for is_steady, links in groupby(region, steady.__contains__):
        if is_steady:
            run = list(links)
            row += run if len(run) < _STEADY_RUN else [None, *run, None]
        else:
            row += [None if each.template in exact else Link(each.template, None) for each in links]
    return [None, *row, None]


def learn(regions: Sequence[Sequence[Link]], exact: Collection[int]) -> list[Chain]:
    """The chains of these regions, in the order in which they are to be looked for.

    The templates in `exact` cannot be padded, so a chain has them only at steady sizes.
    """
    presence = Counter(link for region in regions for link in set(region))
    fewest = min(max(_FEWEST_OCCURRENCES, len(regions) // 3), len(regions))
    steady = {link for link, count in presence.items() if count >= fewest}
    rows = [_row(region, steady, exact) for region in regions]
    row = [link for each in rows for link in each]
    numbers = [number for number, each in enumerate(rows) for _ in each]
    chains = []
    # A chain with no op of its own is found by a longer anchor.
    for width in (1, _SHORTEST):
        for run, places in _anchors(row, numbers, width):
            starts = [at for at in places if tuple(row[at : at + width]) == run]
            if len(starts) >= _FEWEST_OCCURRENCES:
                chains.append(_grown(row, starts, width))
    return [chain for chain in chains if len(chain) >= _SHORTEST]


def cover(region: Sequence[Link], chains: Sequence[Chain]) -> list[tuple[range, Chain | None]]:
    """Divide a region into chains and lone ops."""
    places = defaultdict(list)
    for at, link in enumerate(region):
        places[link].append(at)
        places[Link(link.template, None)].append(at)
    free: _Row = [*region, None]
    found: dict[int, Chain] = {}
    for chain in chains:
        for start in places.get(chain[0], ()):
            if all(
                (op := free[at]) is not None and wanted in (op, (op.template, None))
                for at, wanted in enumerate(chain, start)
            ):
                found[start] = chain
                free[start : start + len(chain)] = [None] * len(chain)
    parts: list[tuple[range, Chain | None]] = []
    start = 0
    while start < len(region):
        chosen = found.get(start)
        parts.append((range(start, start + (len(chosen) if chosen else 1)), chosen))
        start = parts[-1][0].stop
    return parts


def layers(ops: Sequence[AnyWired]) -> list[Sequence[AnyWired]]:
    """Divide one region into the chains that it repeats, and what lies between them."""
    links = [Link(op.plan.template, op.plan.id) for op in ops]
    parts = cover(links, learn([links], ()))
    groups = ([*run] for _, run in groupby(parts, lambda part: part[1] and part[0]))
    return [ops[run[0][0].start : run[-1][0].stop] for run in groups]
