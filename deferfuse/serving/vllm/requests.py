"""The worker's copy of each request, which it keeps up from what the scheduler sends."""

import random
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from deferfuse.serving.choices import Choice, bits_of, changes_for, uniform_for
from deferfuse.serving.steps import Chunk


@dataclass
class Request:
    prompt: list[int]
    output: list[int]
    params: Any
    seed: int
    vocabulary: int
    pages: list[int]
    computed: int  # the tokens that are in the cache

    @cached_property
    def _allowed(self) -> np.ndarray | None:
        tokens = self.params.allowed_token_ids
        return bits_of(tokens, self.vocabulary) if tokens else None

    def _banned(self) -> list[int]:
        output, params = self.output, self.params
        words = params.bad_words_token_ids or ()
        ends = [
            word[-1] for word in words if len(word) == 1 or output[1 - len(word) :] == word[:-1]
        ]
        return ends + list(params.all_stop_token_ids if len(output) < params.min_tokens else ())

    def _choice(self, grammar: np.ndarray | None) -> Choice:
        params, allowed = self.params, self._allowed
        if grammar is not None:
            allowed = grammar if allowed is None else allowed & grammar[: len(allowed)]
        penalties = params.repetition_penalty, params.frequency_penalty, params.presence_penalty
        text = self.prompt + self.output if params.repetition_penalty != 1 else ()
        return Choice(
            *(params.temperature, params.top_k, params.top_p, params.min_p),
            uniform_for(self.seed, len(self.output)) if params.temperature else 0,
            params.logprobs is not None,
            changes_for(text, self.output, penalties, params.logit_bias or {}, self._banned()),
            allowed,
        )

    def chunk(self, count: int, grammar: np.ndarray | None) -> Chunk:
        start, end, given = self.computed, self.computed + count, len(self.prompt)
        tokens = self.prompt[start:end] + self.output[max(start - given, 0) : max(end - given, 0)]
        is_whole = end == given + len(self.output)
        return Chunk(tokens, end, self.pages, self._choice(grammar) if is_whole else None)


class Requests(dict[str, Request]):
    def __init__(self, seed: int, vocabulary: int) -> None:
        # Every rank sees the requests in one order, and so gives them the same seeds.
        self._seeds, self._vocabulary = random.Random(seed), vocabulary

    def follow(self, scheduled: Any) -> None:
        for name in scheduled.finished_req_ids:
            self.pop(name, None)
        for new in scheduled.scheduled_new_reqs:
            params = new.sampling_params
            seed = self._seeds.getrandbits(64) if params.seed is None else params.seed
            place = list(new.block_ids[0]), new.num_computed_tokens
            self[new.req_id] = Request(
                list(new.prompt_token_ids), [], params, seed, self._vocabulary, *place
            )
        known = scheduled.scheduled_cached_reqs
        parts = (
            known.req_ids,
            known.new_block_ids,
            known.num_computed_tokens,
            known.num_output_tokens,
        )
        for name, pages, computed, made in zip(*parts, strict=True):
            request = self[name]
            if name in known.resumed_req_ids:
                request.pages = []
            request.pages += pages[0] if pages else ()
            request.computed = computed
            del request.output[made:]
