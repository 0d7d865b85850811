"""What comes next in a sequence, by the simplest rule that explains it so far."""

from collections.abc import Hashable, Sequence

import numpy as np


def period_of(names: Sequence[Hashable]) -> int:
    """The distance at which the longest tail has come before, or 0."""

    def agreeing(distance: int) -> int:
        pairs = zip(reversed(names), reversed(names[:-distance]), strict=False)
        differing = (at for at, (late, early) in enumerate(pairs) if late != early)
        return next(differing, len(names) - distance)

    best = max(range(1, len(names)), key=agreeing, default=0)
    return best if best and agreeing(best) else 0


def _by_length(
    words: list[float], lengths: list[Sequence[int]], new: Sequence[int]
) -> float | None:
    """The next word, if these are a linear function of one of the lengths."""
    for *known, wanted in zip(*lengths, new, strict=True):
        if (
            other := next((at for at, each in enumerate(known) if each != known[-1]), None)
        ) is None:
            continue
        rise, run = words[-1] - words[other], known[-1] - known[other]
        pairs = zip(words, known, strict=True)
        if all((word - words[-1]) * run == (each - known[-1]) * rise for word, each in pairs):
            return words[-1] + (wanted - known[-1]) * rise // run
    return None


def continued(
    rounds: Sequence[bytes], lengths: list[Sequence[int]], new: Sequence[int]
) -> bytes | None:
    """The next round's words. Each stays, grows steadily as a seed does, or follows a length of
    that round's batch, whose lengths are `new`."""
    if len(set(rounds)) == 1:
        return rounds[0]
    if len(set(map(len, rounds))) != 1:
        return None
    words = np.frombuffer(b"".join(rounds), np.int64).reshape(len(rounds), -1)
    steps = np.diff(words, axis=0)
    result = words[-1] + steps[-1]
    if any(each != new for each in lengths):
        for at in np.flatnonzero((steps != steps[-1]).any(axis=0)):
            # A count that divides a mean is a float, whose bits are no small integer.
            kind = np.float64 if words[-1, at] >> 52 > 0 else np.int64
            word = _by_length(words[:, at].view(kind).tolist(), lengths, new)
            if word is None or not abs(word) < 2**62:
                return None
            result.view(kind)[at] = word
    return bytes(result.tobytes())
