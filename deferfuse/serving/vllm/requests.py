"""The worker's copy of each request, which it keeps up from what the scheduler sends."""

import random
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from deferfuse.serving.texts import NO_ADAPTER, Chunk, Logprobs, Sampling, Text


def sampling_of(params: Any, seed: int) -> Sampling:
    return Sampling(
        *(params.temperature, params.top_k, params.top_p, params.min_p),
        seed if params.seed is None else params.seed,
        *(params.repetition_penalty, params.frequency_penalty, params.presence_penalty),
        biases=params.logit_bias or {},
        allowed=params.allowed_token_ids,
        bad_words=params.bad_words_token_ids or (),
        stops=params.all_stop_token_ids,
        least=params.min_tokens,
        wants_logprobs=params.logprobs is not None,
    )


@dataclass
class Request:
    text: Text
    pages: list[int]
    computed: int  # the tokens that are in the cache
    lora: Any
    prompt_logprobs: int | None  # None once the step that ends its prompt has started
    scores: list[Logprobs] = field(default_factory=list)
    scored: int = 0  # the positions whose scores have been asked for


class Requests(dict[str, Request]):
    def __init__(self, seed: int) -> None:
        # Every rank sees the requests in one order, and so gives them the same seeds.
        self._seeds = random.Random(seed)

    def follow(self, scheduled: Any) -> None:
        for name in scheduled.finished_req_ids:
            self.pop(name, None)
        for new in scheduled.scheduled_new_reqs:
            params = new.sampling_params
            text = Text(new.prompt_token_ids, sampling_of(params, self._seeds.getrandbits(64)))
            place = list(new.block_ids[0]), new.num_computed_tokens
            self[new.req_id] = Request(text, *place, new.lora_request, params.prompt_logprobs)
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
            request.text.keep(request.text.given + made)

    def chunks(self, scheduled: Any, grammars: Any, slots: Mapping[str, int]) -> list[Chunk]:
        guessed, masks, row = scheduled.scheduled_spec_decode_tokens, {}, 0
        for name in grammars.structured_output_request_ids if grammars else ():
            count = 1 + len(guessed.get(name, ()))
            masks[name], row = grammars.grammar_bitmask[row : row + count], row + count
        chunks = []
        for name, count in scheduled.num_scheduled_tokens.items():
            request, drafts = self[name], guessed.get(name, ())
            start, end = request.computed, request.computed + count - len(drafts)
            drafts = [each for each in drafts if each >= 0]  # the others only fill the step
            scored_from = None if request.prompt_logprobs is None else request.scored
            request.scored = max(request.scored, end)
            others = masks.get(name), slots.get(name, NO_ADAPTER), scored_from
            chunks.append(Chunk(request.text, start, end, request.pages, drafts, *others))
        return chunks
