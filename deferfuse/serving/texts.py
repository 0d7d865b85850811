"""A request's tokens, how its next ones are chosen, and its part of a step."""

from array import array
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import xxhash

MOST_LOGPROBS = 20
NO_ADAPTER = -1


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0
    top_k: int = 0
    top_p: float = 1
    min_p: float = 0
    seed: int = 0
    repetition: float = 1
    frequency: float = 0
    presence: float = 0
    biases: Mapping[int, float] = field(default_factory=dict)
    allowed: Collection[int] | None = None
    bad_words: Sequence[Sequence[int]] = ()
    stops: Collection[int] = ()
    least: int = 0  # of the tokens to make before one of the `stops`
    wants_logprobs: bool = False

    def uniform_at(self, position: int) -> float:
        """A draw depends on nothing else: not its batch, its drafts, or a preemption."""
        bits = xxhash.xxh3_64_intdigest(position.to_bytes(8), self.seed % 2**64)
        return (bits >> 40) / 2**24


class Text:
    """Steps append what they choose. A token that is still on the device is negative here."""

    def __init__(self, prompt: Sequence[int], sampling: Sampling) -> None:
        self.tokens, self.given, self.sampling = array("i", prompt), len(prompt), sampling
        self.phrases = [array("i", each) for each in sampling.bad_words if len(each) > 1]
        self.is_adjusted = bool(
            (sampling.repetition, sampling.frequency, sampling.presence) != (1, 0, 0)
            or (sampling.biases or sampling.bad_words or sampling.least)
            or sampling.allowed is not None
        )
        self.is_counted = False  # whether the device's tables have all its tokens

    def keep(self, count: int, more: Sequence[int] = ()) -> None:
        """For an engine that has dropped or replaced the tokens after the first `count`."""
        if count < len(self.tokens) or more:
            self.tokens[count:], self.is_counted = array("i", more), False

    def phrase_ends(self, drafts: Sequence[int]) -> list[int]:
        """The tokens that would complete a bad word."""
        made = self.tokens[self.given :] + array("i", drafts)
        return [each[-1] for each in self.phrases if made[1 - len(each) :] == each[:-1]]

    def drafts(self, shortest: int, longest: int, most: int) -> list[int]:
        """What first followed the longest of its endings that has come before."""
        tokens = np.array(self.tokens)
        ends, found = np.arange(len(tokens) - 1), []
        for length in range(1, longest + 1):
            ends = ends[ends >= length - 1]
            if not len(ends) or not len(ends := ends[tokens[ends + 1 - length] == tokens[-length]]):
                break
            if length >= shortest:
                found = tokens[ends[0] + 1 :][: max(most, 0)].tolist()
        return found


class Chunk(NamedTuple):
    """The tokens from `start` to `end`. If those are the text's last, its next is chosen, and
    one more for each of the `drafts` as long as they are right."""

    text: Text
    start: int
    end: int
    pages: Sequence[int] | np.ndarray
    drafts: Sequence[int] = ()
    grammar: np.ndarray | None = None  # a row for each choice, with a bit for each allowed token
    adapter: int = NO_ADAPTER  # its slot
    scored_from: int | None = None  # the first position whose next token's logprob is wanted

    @property
    def choices(self) -> int:
        return 1 + len(self.drafts) if self.end == len(self.text.tokens) else 0

    @property
    def scored(self) -> range:
        if self.scored_from is None:
            return range(0)
        return range(max(self.start, self.scored_from), min(self.end, self.text.given - 1))


class Logprobs(NamedTuple):
    """A row for each token: it comes first, and then the likeliest."""

    tokens: np.ndarray
    values: np.ndarray
    ranks: np.ndarray

    def rows(self, start: int, count: int) -> "Logprobs":
        return Logprobs(*(each[start : start + count] for each in self))

    @staticmethod
    def joined(parts: Sequence["Logprobs"]) -> "Logprobs":
        return Logprobs(*map(np.concatenate, zip(*parts, strict=True)))


class Outcome(NamedTuple):
    """Of a chunk."""

    tokens: list[int]
    logprobs: Logprobs | None  # of those. Every chunk has them if one of its step wants them
    scores: Logprobs | None  # of the tokens that follow its `scored` positions
