"""Seeded random requests, against the probabilities that each engine's own sampler gives."""

import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from deferfuse.ops.serving.sampling import Rules
from deferfuse.serving.texts import Sampling
from tests.serving.test_sampling import VOCABULARY, bits_of, chunk_of, tokens_for

DRAWS = (np.arange(64) + 0.5) / 64


def random_case(draws):
    def tokens(count):
        return [draws.randrange(12) for _ in range(count)]

    choices = {
        "temperature": [0, 0.5, 1.0, 1.7],
        "top_k": [-1, -1, 2, 5],
        "top_p": [1.0, 0.5, 0.8],
        "min_p": [0.0, 0.0, 0.2],
        "repetition_penalty": [1.0, 0.6, 1.9],
        "frequency_penalty": [0.0, -0.7, 1.1],
        "presence_penalty": [0.0, -1.0, 1.5],
        "logit_bias": [None, {each: draws.uniform(-3, 3) for each in tokens(4)}],
        "stop_token_ids": [tokens(3)],
    }
    settings = {name: draws.choice(each) for name, each in choices.items()}
    grammar = draws.choice([None, None, tokens(9)])
    return settings, draws.choice([0, 9]), tokens(4), tokens(draws.randrange(8)), grammar


def masked(logits, grammar):
    is_allowed = torch.isin(torch.arange(VOCABULARY), torch.tensor(grammar or range(VOCABULARY)))
    return logits.masked_fill(~is_allowed, -torch.inf)


def by_vllm(logits, settings, least, prompt, output, grammar):
    from vllm import SamplingParams
    from vllm.sampling_params import StructuredOutputsParams
    from vllm.v1.sample import logits_processor as processors
    from vllm.v1.sample.metadata import SamplingMetadata
    from vllm.v1.sample.sampler import Sampler

    from deferfuse.serving.vllm.requests import sampling_of

    allowed = [*range(1, 30)] if len(output) % 2 else None
    params = SamplingParams(**settings, min_tokens=least, allowed_token_ids=allowed)
    params.structured_outputs = grammar and StructuredOutputsParams(regex="a")
    params._bad_words_token_ids = (
        [[prompt[0]], [*output[-2:], prompt[1]]] if len(output) > 4 else []
    )
    config = SimpleNamespace(scheduler_config=SimpleNamespace(max_num_seqs=1))
    own = [
        kind(config, torch.device("cpu"), False) for kind in processors.BUILTIN_LOGITS_PROCESSORS
    ]
    for each in own:
        each.update_state(processors.BatchUpdate(1, [], [(0, params, prompt, output)], []))
    names = ["temperature", "top_p", "frequency_penalty", "presence_penalty", "repetition_penalty"]
    temperature, top_p, *penalties = (torch.tensor([float(getattr(params, e))]) for e in names)
    metadata = SamplingMetadata(
        *(temperature, not params.temperature, bool(params.temperature), top_p),
        torch.tensor([params.top_k if params.top_k > 0 else VOCABULARY]),
        *({}, -1, False, torch.tensor([prompt]), *penalties, [output]),
        allowed and masked(logits, allowed).isinf()[None],
        {0: params.bad_words_token_ids},
        processors.LogitsProcessors(own),
    )
    sampled = Sampler("processed_logprobs")(masked(logits, grammar)[None], metadata)
    return sampling_of(params, 0), sampled.logprobs_tensors.logprobs[0].exp()


def by_sglang(logits, settings, least, prompt, output, grammar):
    from sglang.srt.layers.sampler import top_k_top_p_min_p_filter_sorted_probs_torch
    from sglang.srt.sampling import penalties
    from sglang.srt.sampling.logit_bias import LogitBiasRows
    from sglang.srt.sampling.sampling_params import SamplingParams
    from sglang.srt.sampling.sampling_pipeline import _adjust_before_watermark

    from deferfuse.serving.sglang.requests import sampling_of

    params = SamplingParams(**settings, min_new_tokens=least)
    tokenizer = SimpleNamespace(eos_token_id=prompt[0], additional_stop_token_ids={prompt[1]})
    request = SimpleNamespace(sampling_params=params, output_ids=output, tokenizer=tokenizer)
    vars(request).update(penalty_index=None, eos_token_ids={prompt[2]}, return_logprob=False)
    pool = penalties.PenaltyStatePool(VOCABULARY, "cpu")
    pool.alloc([request]), pool.reset_history([request])
    index = np.array([-1 if request.penalty_index is None else request.penalty_index])
    biases = params.logit_bias or {0: 0.0}
    rows = LogitBiasRows(*map(torch.tensor, ([0] * len(biases), [*biases], [*biases.values()])))
    info = SimpleNamespace(
        penalties=penalties.PenaltyRows.build(pool, torch.tensor(index), index),
        logit_bias=rows,
        grammars=None,
        device="cpu",
        vocab_size=VOCABULARY,
        facts=SimpleNamespace(grammar=False, logit_bias=True),
    )
    with torch.compiler.set_stance("force_eager"):
        _adjust_before_watermark(scores := masked(logits, grammar)[None], info)
    weights, order = (scores / params.temperature).softmax(1).sort(descending=True)
    limits = (torch.tensor([each]) for each in (params.top_k, params.top_p, params.min_p))
    top_k_top_p_min_p_filter_sorted_probs_torch(weights, *limits, True)
    return sampling_of(request, 0), weights[0, order[0].argsort()] / weights.sum()


@pytest.mark.smoke
@pytest.mark.parametrize(("engine", "reference"), [("vllm", by_vllm), ("sglang", by_sglang)])
def test_each_draw_lands_where_the_engines_probabilities_put_it(engine, reference, monkeypatch):
    pytest.importorskip(engine)
    draws, chunks, expected = random.Random(0), [], []
    logits = torch.randn(VOCABULARY) + 2 * (torch.arange(VOCABULARY) < 12) - 1.5
    for _ in range(150):
        *_, prompt, output, grammar = case = random_case(draws)
        sampling, shares = reference(logits.clone(), *case)
        if shares.isnan().any():  # nothing is allowed
            continue
        edges = shares.double().cumsum(0)
        for draw in draws.sample(list(DRAWS), 8):
            own = Sampling(**vars(sampling) | {"seed": draw})
            chunks.append(chunk_of(own, prompt, output, grammar and bits_of(*grammar)))
            expected.append(int((edges <= draw).sum() if own.temperature else shares.argmax()))
    monkeypatch.setattr(Sampling, "uniform_at", lambda self, _: self.seed)
    assert len(chunks) > 1000 and tokens_for(chunks, Rules[engine.upper()], logits) == expected
