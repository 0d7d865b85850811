"""A batch of SGLang's scheduler, as the chunks of a step."""

import random
from typing import Any

import numpy as np

from deferfuse.serving.choices import Choice, changes_for, uniform_for
from deferfuse.serving.steps import Chunk


def _allowed(request: Any, vocabulary: int) -> np.ndarray | None:
    if (grammar := request.grammar) is None or grammar.finished or grammar.is_terminated():
        return None
    mask = grammar.allocate_vocab_mask(vocabulary, 1, "cpu")
    grammar.fill_vocab_mask(mask, 0)
    bits: np.ndarray = mask[0].numpy()
    return np.packbits(~bits, bitorder="little").view(np.int32) if bits.dtype == bool else bits


def _choice(request: Any, vocabulary: int, draws: random.Random) -> Choice:
    params, output = request.sampling_params, list(request.output_ids)
    ends = {*(params.stop_token_ids or ()), *(request.eos_token_ids or ())}
    biases = {int(token): bias for token, bias in (params.logit_bias or {}).items()}
    penalties = params.repetition_penalty, params.frequency_penalty, params.presence_penalty
    seed = params.sampling_seed
    return Choice(
        0 if params.top_k == 1 else params.temperature,
        *(params.top_k, params.top_p, params.min_p),
        uniform_for(draws.getrandbits(64) if seed is None else seed, len(output)),
        request.return_logprob,
        changes_for(
            output, output, penalties, biases, ends if len(output) < params.min_new_tokens else ()
        ),
        _allowed(request, vocabulary),
    )


def chunks_of(batch: Any, page: int, vocabulary: int, draws: random.Random) -> list[Chunk]:
    """Every rank has the same `draws`."""
    counts = [1] * len(batch.reqs) if batch.forward_mode.is_decode() else batch.extend_lens
    tokens, slots = batch.input_ids.tolist(), batch.req_to_token_pool.req_to_token.numpy()
    rows = zip(batch.req_pool_indices.tolist(), batch.seq_lens.tolist(), strict=True)
    chunks, start = [], 0
    for request, count, (row, length) in zip(batch.reqs, counts, rows, strict=True):
        pages, choice = slots[row, :length:page] // page, _choice(request, vocabulary, draws)
        chunks.append(Chunk(tokens[start : start + count], length, pages, choice))
        start += count
    return chunks
