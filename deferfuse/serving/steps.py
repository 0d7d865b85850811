"""A serving step: some tokens of each of many texts, and the choice of their next ones.

It is padded to a bucket, and is one launch. Every step of a bucket has the same ops, whatever its
requests ask for, so after `warm_up` nothing compiles. A step takes the tokens that the one before
chose from the device, so it can start while that one runs.
"""

import threading
import time
import warnings
from array import array
from collections.abc import Callable, Sequence
from functools import partial
from itertools import takewhile

import numpy as np
import torch
from torch import Tensor

from deferfuse.config import DEVICE_NAME
from deferfuse.counters import counters
from deferfuse.errors import RecompileWarning
from deferfuse.frontends.device import registration
from deferfuse.ops.serving.sampling import SAMPLE, SCORE, Rules
from deferfuse.serving.adapters import Adapters
from deferfuse.serving.batches import Batch, Bucket, Rehearsal
from deferfuse.serving.launches import Repeated, launch, warn_of_stalls
from deferfuse.serving.sizing import Limits
from deferfuse.serving.tables import Tables
from deferfuse.serving.texts import MOST_LOGPROBS, Chunk, Logprobs, Outcome, Sampling, Text


def _read(tensors: Sequence[Tensor]) -> Logprobs:
    return Logprobs(*(each.cpu().numpy() for each in tensors))


class Step:
    """One that has been started. Any thread may ask for its outcomes."""

    def __init__(
        self, chunks: Sequence[Chunk], results: Sequence[Tensor], scores: list[Sequence[Tensor]]
    ) -> None:
        self._chunks, self._results, self._scores = chunks, results, scores
        self._lock, self._choices = threading.Lock(), [each.choices for each in chunks]
        self._outcomes: list[Outcome] | None = None
        self._rows = np.cumsum([0, *self._choices]).tolist()
        for chunk, count, row in zip(chunks, self._choices, self._rows, strict=False):
            if count:
                chunk.text.tokens.append(~row)

    def outcomes(self) -> list[Outcome]:
        """It waits for the device, and puts the tokens in their texts."""
        with self._lock:
            if self._outcomes is None:
                self._outcomes, self._results, self._scores = self._collected(), [], []
            return self._outcomes

    def _collected(self) -> list[Outcome]:
        chosen, outcomes, scored = self._results[0].tolist(), [], 0
        wants_logprobs = any(each.text.sampling.wants_logprobs for each in self._chunks)
        logprobs = _read(self._results[1:]) if wants_logprobs else None
        scores = Logprobs.joined([*map(_read, self._scores)]) if self._scores else None
        for chunk, count, row in zip(self._chunks, self._choices, self._rows, strict=False):
            tokens, text, size = chosen[row : row + count], chunk.text.tokens, len(chunk.scored)
            if chunk.drafts:
                right = takewhile(bool, map(int.__eq__, tokens, chunk.drafts))
                del tokens[1 + sum(right) :]
            # The engine may have dropped it meanwhile.
            if count and len(text) > chunk.end and text[chunk.end] == ~row:
                text[chunk.end : chunk.end + 1] = array("i", tokens)
            own = logprobs and logprobs.rows(row, len(tokens))
            outcomes.append(Outcome(tokens, own, scores and scores.rows(scored, size)))
            scored += size
        return outcomes


class Steps:
    def __init__(
        self,
        body: Callable[[Batch], Tensor],
        head: Callable[[Tensor], Tensor],
        limits: Limits,
        rules: Rules = Rules.VLLM,
        adapters: Adapters | None = None,
    ) -> None:
        """`body` gives each token's hidden state, and `head` the logits of some of those."""
        self._body, self._head, self._rules, self._adapters = body, head, rules, adapters
        self.limits, self._top = limits, min(MOST_LOGPROBS, limits.vocabulary)
        self._tables, self._score = Tables(limits), Repeated(self._scored)
        self._buckets = {size: Bucket(size, limits) for size in limits.buckets}
        self._steps = {
            size: Repeated(partial(self._stepped, each)) for size, each in self._buckets.items()
        }
        # Each stands in for the bits of allowed tokens, where no row reads them.
        self._unread = {
            size: torch.zeros(each.rows, each.words, dtype=torch.int32).to(DEVICE_NAME)
            for size, each in self._buckets.items()
        }
        # What the last step chose, and its hidden states.
        self._latest = torch.zeros(limits.rows_for(limits.tokens), dtype=torch.int32).to(
            DEVICE_NAME
        )
        self._hidden: Tensor
        self._started: list[Step] = []
        self._compiles = 0

    def _hidden_states(self, batch: Batch) -> Tensor:
        if self._adapters is not None:
            self._adapters.select(batch.adapters)
        return self._body(batch)

    def _logits(self, hidden: Tensor, adapters: Tensor) -> Tensor:
        if self._adapters is not None:
            self._adapters.select(adapters)
        return self._head(hidden)[:, : self.limits.vocabulary]

    def _stepped(self, bucket: Bucket, packed: Tensor, allowed: Tensor) -> Sequence[Tensor]:
        batch = bucket.unpacked(packed)
        handed = self._latest.index_select(0, (~batch.tokens).clamp(min=0))
        batch = batch._replace(tokens=torch.where(batch.tokens < 0, handed, batch.tokens))
        hidden = self._hidden_states(batch)
        logits = self._logits(*(e.index_select(0, batch.rows) for e in (hidden, batch.adapters)))
        tables = self._tables.marks, self._tables.biases
        results: Sequence[Tensor] = SAMPLE(
            logits, batch.settings, batch.drafts, allowed, *tables, self._top, int(self._rules)
        )
        self._latest[: bucket.rows], self._hidden[: len(hidden)] = results[0], hidden
        return results

    def _scored(self, packed: Tensor) -> Sequence[Tensor]:
        rows, tokens, adapters = packed
        logits = self._logits(self._hidden.index_select(0, rows), adapters)
        results: Sequence[Tensor] = SCORE(logits, tokens, self._top)
        return results

    def _scores(self, chunks: Sequence[Chunk]) -> list[Sequence[Tensor]]:
        """A step has too few logits for the tokens of a prompt, so those get launches apart."""
        wanted, first, count = [], 0, self.limits.scored
        for chunk in chunks:
            tokens, shift = chunk.text.tokens, first - chunk.start
            wanted += [(at + shift, tokens[at + 1], chunk.adapter) for at in chunk.scored]
            first = shift + chunk.end + len(chunk.drafts)
        wanted += [(0, 0, 0)] * (-len(wanted) % count)
        blocks = np.array(wanted, np.int32).reshape(-1, count, 3)
        return [launch(self._score, each.T.copy()) for each in blocks]

    def settle(self, but: int = 0) -> None:
        """Wait until every text has its tokens, `but` for those of so many last steps."""
        while len(self._started) > but:
            self._started.pop(0).outcomes()

    def _started_with(self, chunks: Sequence[Chunk], size: int) -> Step:
        unwritten = self._tables.assign(
            [e.text for e in chunks if e.text.is_adjusted and e.choices]
        )
        needed = [*unwritten, *(each.text for each in chunks if each.text.phrases)]
        self.settle(but=0 if any(each.tokens[-1] < 0 for each in needed) else 1)
        for text in unwritten:
            launch(self._tables.write, *self._tables.rows_of(text))
            text.is_counted = True
        bucket = self._buckets[size]
        packed, allowed = bucket.packed(chunks, self._tables.slots), bucket.allowed(chunks)
        results = launch(
            self._steps[size], packed, self._unread[size] if allowed is None else allowed
        )
        self._started.append(Step(chunks, results, self._scores(chunks)))
        return self._started[-1]

    def start(self, chunks: Sequence[Chunk]) -> Step:
        """It does not wait for the step before, unless a bad word may end with that one's token.

        After a step with drafts, the next chunks can only be made from its outcomes.
        """
        total = sum(each.end - each.start + len(each.drafts) for each in chunks)
        if total > self.limits.tokens or len(chunks) > self.limits.sequences:
            raise ValueError(f"{total} tokens of {len(chunks)} sequences exceed {self.limits}.")
        earlier, self._compiles = self._compiles, counters.compiles
        if self._compiles > earlier:
            warn_of_stalls()
        return self._started_with(chunks, next(each for each in self._buckets if each >= total))

    def _rehearsed(self, bucket: Bucket, packed: Tensor) -> list[Tensor]:
        """A model may make tensors at its first call, and keep them."""
        batch = Rehearsal(*bucket.unpacked(packed))
        self._logits(hidden := self._hidden_states(batch), batch.adapters)
        self._hidden = hidden.new_zeros(self.limits.tokens, hidden.shape[1])
        return []

    def warm_up(self, report: Callable[[str], None]) -> float:
        """Compile every launch, and return the seconds. It writes to the cache's first page."""
        start, smallest = time.monotonic(), next(iter(self._buckets.values()))
        registration.synchronize()
        launch(partial(self._rehearsed, smallest), smallest.packed([], {}))
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".* recompiles", RecompileWarning)  # one a bucket
            for number, size in enumerate(self._buckets, 1):
                report(f"Compiling step {number} of {len(self._buckets)}, for {size} tokens")
                self._started_with([Chunk(Text([0], Sampling(least=1)), 0, 1, [0])], size)
        self._started_with([Chunk(Text([0, 0], Sampling()), 0, 1, [0], scored_from=0)], size)
        registration.synchronize()
        self.settle()
        self._compiles = counters.compiles
        return time.monotonic() - start
