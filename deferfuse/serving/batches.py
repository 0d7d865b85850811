"""A step's chunks, padded to a bucket and packed into one upload."""

from collections.abc import Mapping, Sequence
from itertools import accumulate
from math import prod
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from deferfuse.ops.serving.paged_attention import PAGED_ATTENTION
from deferfuse.ops.serving.sampling import Setting
from deferfuse.serving.sizing import Limits
from deferfuse.serving.texts import Chunk, Text


class Batch(NamedTuple):
    """Arrays on the host while it is filled, and tensors on the device for the model."""

    tokens: Any
    positions: Any
    adapters: Any
    # Of each sequence, as numerics/attention/pages.py has them.
    table: Any
    lengths: Any
    starts: Any
    # Of each choice: its token in the step, and what the sampling op takes.
    rows: Any
    settings: Any
    drafts: Any

    def attend(self, heads: Sequence[Tensor], cache: Tensor, *settings: float | None) -> Tensor:
        output: Tensor = PAGED_ATTENTION(
            *heads, cache, self.table, self.lengths, self.starts, *settings
        )
        return output


class Rehearsal(Batch):
    """It writes no cache, so nothing of it need run."""

    def attend(self, heads: Sequence[Tensor], cache: Tensor, *settings: float | None) -> Tensor:
        return heads[0].clone(memory_format=torch.contiguous_format)


class Bucket:
    def __init__(self, size: int, limits: Limits) -> None:
        count, self.rows = min(size, limits.sequences), limits.rows_for(size)
        self.words, self._limits = -(-limits.vocabulary // 32), limits
        self._shapes = Batch(
            *((size,), (size,), (size,)),
            *((count, limits.pages), (count,), (count + 1,)),
            *((self.rows,), (self.rows, len(Setting)), (self.rows, max(limits.drafts, 1))),
        )
        self._ends = [*accumulate(map(prod, self._shapes))]

    def unpacked(self, packed: Any) -> Batch:
        parts = zip([0, *self._ends], self._ends, self._shapes, strict=False)
        batch = Batch(*(packed[start:end].reshape(shape) for start, end, shape in parts))
        floats = torch.float32 if isinstance(packed, Tensor) else np.float32
        return batch._replace(settings=batch.settings.view(floats))

    def packed(self, chunks: Sequence[Chunk], slots: Mapping[Text, int]) -> np.ndarray:
        packed, limits = np.zeros(self._ends[-1], np.int32), self._limits
        batch = self.unpacked(packed)
        batch.drafts.fill(-1)
        columns: dict[str, list[Any]] = {name: [] for name in Batch._fields}
        tokens, rows, settings = columns["tokens"], columns["rows"], columns["settings"]
        for pages, chunk in zip(batch.table, chunks, strict=False):
            text, length = chunk.text, chunk.end + len(chunk.drafts)
            used = -(-length // limits.page)
            pages[:used] = chunk.pages[:used]
            columns["starts"].append(len(tokens))
            columns["lengths"].append(length)
            columns["positions"] += range(chunk.start, length)
            columns["adapters"] += [chunk.adapter] * (length - chunk.start)
            tokens += text.tokens[chunk.start : chunk.end]
            for depth in range(chunk.choices):
                if depth:
                    batch.drafts[len(rows), :depth] = chunk.drafts[:depth]
                rows.append(len(tokens) - 1 + depth)
                settings.append(self._settings(chunk, depth, slots.get(text, -1)))
            tokens += chunk.drafts
        batch.starts.fill(len(tokens))
        # A penalty may be beyond float32.
        with np.errstate(over="ignore"):
            for target, values in zip(batch, columns.values(), strict=True):
                if values:
                    target[: len(values)] = values
        return packed

    def _settings(self, chunk: Chunk, depth: int, slot: int) -> tuple[float, ...]:
        own, made = chunk.text.sampling, chunk.end + depth - chunk.text.given
        top_k = own.top_k if 0 < own.top_k < self._limits.vocabulary else 0
        return (
            *(1, own.temperature, top_k, own.top_p, own.min_p),
            *(own.repetition, own.frequency, own.presence, own.wants_logprobs),
            *(own.temperature and own.uniform_at(made), slot + 1, made < own.least),
            _is_restricted(chunk),
        )

    def allowed(self, chunks: Sequence[Chunk]) -> np.ndarray | None:
        """None if no row would be read."""
        if not any(map(_is_restricted, chunks)):
            return None
        bits = np.full((self.rows, self.words), -1, np.int32)
        choices = ((chunk, depth) for chunk in chunks for depth in range(chunk.choices))
        for row, (chunk, depth) in zip(bits, choices, strict=False):
            if chunk.grammar is not None:
                row[:] = 0
                row[: chunk.grammar.shape[1]] = chunk.grammar[depth, : len(row)]
            for token in chunk.text.phrase_ends(chunk.drafts[:depth]) if chunk.text.phrases else ():
                if token < self._limits.vocabulary:
                    row.view(np.uint8)[token // 8] &= 0xFF ^ (1 << token % 8)
        return bits


def _is_restricted(chunk: Chunk) -> bool:
    return chunk.grammar is not None or bool(chunk.text.phrases)
