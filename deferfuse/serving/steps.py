"""A serving step: some tokens of each of many sequences, and the choice of their next ones.

It is padded to a bucket, and is one launch. Every step of a bucket records the same ops, whatever
its requests ask for, so after `warm_up` nothing compiles.
"""

import bisect
import time
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from deferfuse.config import DEVICE_NAME
from deferfuse.counters import counters
from deferfuse.diagnostics.scopes import exact_shapes
from deferfuse.errors import RecompileWarning
from deferfuse.frontends.device import registration
from deferfuse.frontends.device.scopes import spmd_safe
from deferfuse.frontends.device.threads import own_cuts
from deferfuse.ops.serving.paged_attention import PAGED_ATTENTION
from deferfuse.ops.serving.sampling import SAMPLE, Rules, Setting
from deferfuse.serving.choices import MOST_LOGPROBS, MOST_NAMED_TOKENS, Choice
from deferfuse.serving.sizing import Limits


@dataclass
class Chunk:
    """One sequence's part of a step."""

    tokens: Sequence[int]
    length: int  # of the sequence, with these tokens
    pages: Sequence[int] | np.ndarray
    choice: Choice | None  # None in the middle of a prompt


class Batch(NamedTuple):
    """A padded step, on the device."""

    tokens: Tensor
    positions: Tensor
    last_rows: Tensor  # of each sequence
    table: Tensor
    lengths: Tensor
    starts: Tensor

    def attend(
        self,
        heads: tuple[Tensor, Tensor, Tensor],
        cache: Tensor,
        scale: float,
        window: int | None,
        soft_cap: float | None,
    ) -> Tensor:
        """`heads` are the queries, keys and values: (token, head, feature)."""
        layout = self.table, self.lengths, self.starts
        output: Tensor = PAGED_ATTENTION(*heads, cache, *layout, scale, window, soft_cap or None)
        return output


class Logprobs(NamedTuple):
    """For each sequence: of its chosen token, and then of the likeliest."""

    tokens: np.ndarray
    values: np.ndarray
    ranks: np.ndarray


def new_cache(pages: int, page: int, heads: int, features: int, dtype: torch.dtype) -> Tensor:
    """One layer's keys and values."""
    return torch.zeros(pages, page, 2 * heads, features, dtype=dtype, device=DEVICE_NAME)


def _uploaded(array: np.ndarray) -> Tensor:
    return torch.from_numpy(array).to(DEVICE_NAME)


def _filled(values: Sequence[int] | np.ndarray, size: int, filler: int = 0) -> Tensor:
    array = np.full(size, filler, np.int32)
    array[: len(values)] = values
    return _uploaded(array)


@cache
def _unread(shape: tuple[int, ...], dtype: type) -> Tensor:
    """Stands in for a table that no sequence of the step has, to spare its upload."""
    return _uploaded(np.zeros(shape, dtype))


def _rows(rows: Sequence[np.ndarray | None], shape: tuple[int, ...], dtype: type) -> Tensor:
    """Filled up with -1."""
    if all(each is None for each in rows):
        return _unread(shape, dtype)
    table: np.ndarray = np.full(shape, -1, dtype)
    for target, row in zip(table, rows, strict=False):
        if row is not None:
            target[: len(row)] = row[: len(target)]
    return _uploaded(table)


class Steps:
    def __init__(
        self, model: Callable[[Batch], Tensor], limits: Limits, rules: Rules = Rules.USUAL
    ) -> None:
        """`model` gives the logits of a batch's `last_rows`."""
        self._model, self.limits, self._rules = model, limits, rules
        self._buckets = limits.buckets
        self._counted: tuple[int, int] | None = None  # after the last step

    def _check_counts(self) -> None:
        """A model whose code reads a value, or branches on one, still works, but slowly."""
        before, self._counted = self._counted, (counters.launches, counters.compiles)
        if before is not None and (
            counters.launches > before[0] + 1 or counters.compiles > before[1]
        ):
            message = (
                "A serving step compiled, or was not one launch. deferfuse.explain() says why."
            )
            warnings.warn(message, RecompileWarning, stacklevel=1)

    def _batch(self, chunks: Sequence[Chunk], size: int, count: int) -> Batch:
        starts = np.cumsum([0, *(len(each.tokens) for each in chunks)])
        positions = [
            at for each in chunks for at in range(each.length - len(each.tokens), each.length)
        ]
        table = np.zeros((count, self.limits.pages), np.int32)
        for row, chunk in zip(table, chunks, strict=False):
            used = -(-chunk.length // self.limits.page)
            row[:used] = chunk.pages[:used]
        return Batch(
            _filled([token for each in chunks for token in each.tokens], size),
            _filled(positions, size),
            _filled(starts[1:] - 1, count),
            _uploaded(table),
            _filled([each.length for each in chunks], count),
            _filled(starts, count + 1, starts[-1]),
        )

    def _sampling(self, choices: Sequence[Choice | None], count: int) -> list[Tensor]:
        settings, vocabulary = np.zeros((count, len(Setting)), np.float32), self.limits.vocabulary
        for row, each in zip(settings, choices, strict=False):
            if each is not None:
                top_k = each.top_k if 0 < each.top_k < vocabulary else 0
                flags = each.changes is not None, each.allowed is not None, each.wants_logprobs
                row[:] = 1, each.temperature, top_k, each.top_p, each.min_p, each.uniform, *flags
        most_changes = min(self.limits.length + MOST_NAMED_TOKENS, vocabulary)
        changes = [each.changes if each else None for each in choices]
        allowed = [each.allowed if each else None for each in choices]
        return [
            _uploaded(settings),
            _rows(changes, (count, most_changes, 4), np.float32),
            _rows(allowed, (count, -(-vocabulary // 32)), np.int32),
        ]

    @spmd_safe
    def _record(self, batch: Batch, sampling: Sequence[Tensor]) -> Sequence[Tensor]:
        own_cuts().keep_whole()
        logits = self._model(batch)[:, : self.limits.vocabulary]
        top = min(MOST_LOGPROBS, self.limits.vocabulary)
        results: Sequence[Tensor] = SAMPLE(logits, *sampling, top, int(self._rules))
        return results

    def _launch(self, chunks: Sequence[Chunk], size: int) -> Sequence[Tensor]:
        count = min(size, self.limits.sequences)
        batch = self._batch(chunks, size, count)
        return self._record(batch, self._sampling([each.choice for each in chunks], count))

    @torch.no_grad()
    def run(self, chunks: Sequence[Chunk]) -> tuple[list[int], Logprobs | None]:
        """Each sequence's next token, which means nothing for one that has no `choice`."""
        total = sum(len(each.tokens) for each in chunks)
        if total > self.limits.tokens or len(chunks) > self.limits.sequences:
            raise ValueError(f"{total} tokens of {len(chunks)} sequences exceed {self.limits}.")
        with exact_shapes():
            size = self._buckets[bisect.bisect_left(self._buckets, total)]
            tokens, listed, ranks, values = self._launch(chunks, size)
            chosen = tokens.tolist()[: len(chunks)]
            self._check_counts()
            if not any(each.choice and each.choice.wants_logprobs for each in chunks):
                return chosen, None
            return chosen, Logprobs(
                *(e.cpu().numpy()[: len(chunks)] for e in (listed, values, ranks))
            )

    @torch.no_grad()
    def warm_up(self, report: Callable[[str], None]) -> float:
        """Compile every bucket, and return the seconds. It writes to the cache's first page."""
        start, chunks = time.monotonic(), [Chunk([0], 1, [0], Choice())]
        registration.synchronize()
        with exact_shapes():
            for number, size in enumerate(self._buckets, 1):
                report(f"Compiling step {number} of {len(self._buckets)}, for {size} tokens")
                results = self._launch(chunks, size)
                registration.synchronize()
                del results
        self._check_counts()
        return time.monotonic() - start
