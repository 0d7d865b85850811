"""A batch of SGLang's scheduler, as the chunks of a step."""

import random
from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from sglang.srt.runtime_context import get_spec

from deferfuse.serving.sizing import Limits
from deferfuse.serving.texts import NO_ADAPTER, Chunk, Sampling, Text


def _allowed(request: Any, vocabulary: int) -> np.ndarray | None:
    if (grammar := request.grammar) is None or grammar.finished or grammar.is_terminated():
        return None
    mask = grammar.allocate_vocab_mask(vocabulary, 1, "cpu")
    grammar.fill_vocab_mask(mask, 0)
    bits: np.ndarray = mask.numpy()
    if bits.dtype == bool:
        bits = np.packbits(np.pad(~bits, [(0, 0), (0, -vocabulary % 32)]), 1, "little")
    return bits.view(np.int32)


def sampling_of(request: Any, seed: int) -> Sampling:
    params, stops = request.sampling_params, set[Any]()
    if params.min_new_tokens:
        own = params.stop_token_ids, request.eos_token_ids, [request.tokenizer.eos_token_id]
        stops = stops.union(*filter(None, (*own, request.tokenizer.additional_stop_token_ids)))
    return Sampling(
        0 if params.top_k == 1 else params.temperature,
        *(params.top_k, params.top_p, params.min_p),
        seed if params.sampling_seed is None else params.sampling_seed,
        *(params.repetition_penalty, params.frequency_penalty, params.presence_penalty),
        biases={int(token): bias for token, bias in (params.logit_bias or {}).items()},
        stops=stops.difference([None]),
        least=params.min_new_tokens,
        wants_logprobs=request.return_logprob,
    )


class Requests:
    def __init__(self, seed: int) -> None:
        self._seeds = random.Random(seed)  # which every rank has alike
        self._texts: WeakKeyDictionary[Any, Text] = WeakKeyDictionary()

    def _text_anew(self, request: Any) -> Text:
        sampling = sampling_of(request, self._seeds.getrandbits(64))
        text = self._texts[request] = Text(request.origin_input_ids, sampling)
        text.keep(text.given, request.output_ids)
        return text

    def chunks(self, batch: Any, limits: Limits, slots: Sequence[int] | None) -> list[Chunk]:
        places, chunks = batch.req_to_token_pool.req_to_token.numpy(), []
        rows = zip(
            batch.reqs, batch.req_pool_indices.tolist(), batch.seq_lens.tolist(), strict=True
        )
        spare = limits.tokens - len(batch.reqs)
        for at, (request, row, end) in enumerate(rows):
            drafts, scored_from, grammar = [], None, _allowed(request, limits.vocabulary)
            if batch.forward_mode.is_decode() or request in (batch.decoding_reqs or ()):
                text = self._texts[request]
                start, end = len(text.tokens) - 1, len(text.tokens)
                if limits.drafts and grammar is None:
                    most = min(limits.drafts, spare, limits.length - end)
                    drafts = text.drafts(1, get_spec().speculative_ngram_max_trie_depth, most)
                    spare -= len(drafts)
            else:
                text, start = self._text_anew(request), end - batch.extend_lens[at]
                if request.return_logprob:
                    scored_from = start + batch.extend_logprob_start_lens[at]
            pages = places[row, : end + len(drafts) : limits.page] // limits.page
            adapter = slots[at] if slots else NO_ADAPTER
            chunks.append(Chunk(text, start, end, pages, drafts, grammar, adapter, scored_from))
        return chunks
