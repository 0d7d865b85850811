"""Finds the loops in a stream of ops, and cuts each round at the same place.

The tape does what must be done for every op: it makes a token, compares it with the one that is
expected, and counts. This module runs at checkpoints, which are spaced geometrically, and at cuts.
It looks only at the ops, never at what is live, so it decides alike in every run.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate

from deferfuse.cache.memory import RecentlyUsed
from deferfuse.graph.region import FIRST_INPUT, WORD, Node, decode_entries, unpack
from deferfuse.graph.tokens import FIRST_CHECKPOINT, Cue
from deferfuse.runtime.plans import known_plans
from deferfuse.runtime.tape import Tape

# The plans' weight that pays for a launch: about 128 kernels.
LAUNCH_WORTH = 1024
# A stack of layers, or a loop under autograd, is probably part of a step that will end by itself.
PATIENT_LENGTH = 2048
# No region is longer. Compile time grows faster than length.
LONGEST_REGION = 8192
LONGEST_PERIOD = 65536

# For each token, its op or the ops of its bundle.
Entries = Sequence[Sequence[Node]]


@dataclass(frozen=True)
class _Decision:
    """Either look again at `checkpoint`, or cut after the tokens `lead` and after each `group`."""

    checkpoint: int = 0
    lead: bytes = b""
    group: bytes = b""


def period_of_tail(tokens: Sequence[int]) -> int | None:
    """The period of the longest tail that repeats at least twice and is half the tokens or more."""
    backwards = tokens[::-1]
    borders = [0] * len(backwards)  # the prefix function of Knuth, Morris and Pratt
    found = None
    border = 0
    for index in range(1, len(backwards)):
        while border and backwards[index] != backwards[border]:
            border = borders[border - 1]
        border += backwards[index] == backwards[border]
        borders[index] = border
        length = index + 1
        if 2 * border >= length and 2 * length >= len(backwards):
            found = length - border
    return found


def _nodes(entries: Entries) -> list[Node]:
    return [node for entry in entries for node in entry]


def _crossing_bytes(entries: Entries) -> list[int]:
    """For a cut before each entry: the bytes made earlier and read later."""
    nodes = [(index, node) for index, entry in enumerate(entries) for node in entry]
    last_reader = {operand: index for index, node in nodes for operand in node.operands}
    changes = [0] * (len(entries) + 1)
    for index, node in nodes:
        for value, result in zip(node.values, node.plan.result_types, strict=True):
            if value in last_reader:
                changes[index + 1] += result.nbytes
                changes[last_reader[value] + 1] -= result.nbytes
    return list(accumulate(changes))


def _is_stack(before: Sequence[Node], last: Sequence[Node]) -> bool:
    """A loop comes back to the same tensors, where each layer of a stack brings its own weights."""
    earlier = {operand for node in before for operand in node.operands}
    new = {
        operand for node in last for operand in node.operands if operand <= FIRST_INPUT
    } - earlier
    return len(new) > max(1, len(last) // 16)


def _decide(data: bytes, entries: Entries) -> _Decision:
    tokens, length = unpack(data), len(entries)
    later = _Decision(checkpoint=min(length * 3 // 2, LONGEST_REGION))
    period = period_of_tail(tokens)
    if period is None:
        return later
    last = _nodes(entries[-period:])
    if any(token & 1 for token in tokens[-period:]) or _is_stack(_nodes(entries[:-period]), last):
        if length < PATIENT_LENGTH:
            return later
        rounds = max(1, PATIENT_LENGTH // period)
    else:
        rounds = -(-LAUNCH_WORTH // sum(node.plan.weight for node in last))
        if length < rounds * period:
            return _Decision(checkpoint=rounds * period)
    crossing, start = _crossing_bytes(entries), length - 2 * period
    # Ties go by token, so that the place does not depend on where the loop was noticed.
    phase = min(
        range(period), key=lambda each: (crossing[start + each], tokens[length - period + each])
    )
    lead, rest = (
        data[WORD * (length - period) :][: WORD * phase],
        data[WORD * (length - period + phase) :],
    )
    return _Decision(lead=lead, group=(rest + lead) * rounds)


_decisions: RecentlyUsed[bytes, _Decision] = RecentlyUsed(16 * 2**20)


class Pacer:
    """Answers one tape's cues. The caller holds the runtime's lock."""

    def __init__(self, tape: Tape, cut: Callable[[str], None]) -> None:
        self._tape = tape
        self._cut = cut
        self._group = b""
        # Regions that followed one another and were ended by their length, or to match such a cut.
        self._history: list[bytes] = []
        self._history_end = 0

    def answer(self, cue: Cue) -> None:
        if cue is Cue.CHECKPOINT:
            self._examine()
        elif cue is Cue.ARRIVED and self._group:
            self._cut_and_expect("repeat", self._group)
        elif cue is Cue.ARRIVED:
            self._cut_long("repeat")
        else:
            # Cutting where a loop ends lets an outer loop find it in the same phase each time.
            self._cut_and_expect("loop exit" if cue is Cue.DIVERGED else "training step", b"")

    def _cut_and_expect(self, reason: str, tokens: bytes) -> None:
        self._cut(reason)
        self._tape.follow(tokens, FIRST_CHECKPOINT)

    def _examine(self) -> None:
        tokens = self._tape.tokens()
        # Another thread may have cut the region since the cue.
        if len(tokens) < WORD * FIRST_CHECKPOINT:
            return
        decision = _decisions.get(tokens)
        if decision is None:
            program, _, _, _ = self._tape.peek([])
            decision = _decide(tokens, decode_entries(program, len(tokens) // WORD, known_plans))
            _decisions.put(tokens, decision, len(tokens))
        self._group = decision.group
        if decision.lead:
            self._tape.follow(decision.lead, FIRST_CHECKPOINT)
        elif decision.group:
            self._cut_and_expect("repeat", decision.group)
        elif len(tokens) >= WORD * LONGEST_REGION:
            self._cut_long("length")
        else:
            self._tape.follow(b"", decision.checkpoint)

    def _cut_long(self, reason: str) -> None:
        """Cut, and if the stream has been here before, cut next where it was cut that time."""
        recorded, pending = self._tape.counts()
        if recorded - pending != self._history_end:
            self._history.clear()
        self._history_end = recorded
        self._history.append(self._tape.tokens())
        while sum(map(len, self._history[1:])) > WORD * (LONGEST_PERIOD + LONGEST_REGION):
            del self._history[0]
        stream = b"".join(self._history)
        tail = stream[-WORD * PATIENT_LENGTH :]
        found = stream.rfind(tail, 0, len(stream) - WORD * PATIENT_LENGTH)
        expected = b""
        if found >= 0 and found % WORD == 0:
            start = found + len(tail)
            expected = stream[
                start : next(end for end in accumulate(map(len, self._history)) if end > start)
            ]
        self._cut_and_expect(reason, expected)
