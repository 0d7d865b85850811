"""The choice of tokens. Where an engine is installed, its own sampler is the reference."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import deferfuse
from deferfuse.backends.pjrt import client
from deferfuse.ops.serving.sampling import SAMPLE, Rules, Setting
from deferfuse.serving import sizing
from deferfuse.serving.steps import Steps
from deferfuse.serving.texts import Chunk, Sampling, Text

VOCABULARY = 40
LOGITS = torch.tensor([0.4, 0.3, 0.15, 0.1, 0.05, *[0] * (VOCABULARY - 5)]).log() + 1


def bits_of(*tokens):
    return np.packbits(np.isin(range(64), tokens), bitorder="little").view(np.int32)[None]


def chunk_of(sampling, prompt=(39,), output=(), grammar=None):
    text = Text(prompt, sampling)
    text.keep(len(prompt), output)
    return Chunk(text, len(text.tokens) - 1, len(text.tokens), [0] * 4, grammar=grammar)


def sample(chunks, rules=Rules.VLLM, logits=LOGITS):
    count, on_device = len(chunks), logits.to("tpu")

    class OneBucket(sizing.Limits):
        buckets = (count,)

    limits = OneBucket(count, count, 64, 16, VOCABULARY)
    steps = Steps(lambda _: on_device.expand(count, -1), lambda hidden: hidden, limits, rules)
    steps.warm_up(lambda _: None)
    return steps.start(chunks).outcomes()


def tokens_for(*arguments):
    return [each.tokens[0] for each in sample(*arguments)]


@pytest.mark.parametrize("by_rows", [True, False])
def test_each_row_is_drawn_from_its_own_distribution(by_rows, monkeypatch):
    monkeypatch.setattr(client.backend(), "has_cheap_loops", by_rows)
    monkeypatch.setattr(Sampling, "uniform_at", lambda self, _: self.seed)
    cases = [
        ({"temperature": 1}, [0.4, 0.3, 0.15, 0.1, 0.05]),
        ({"temperature": 0.5}, [0.16, 0.09, 0.0225, 0.01, 0.0025]),
        ({"temperature": 0, "top_k": 3}, [1]),
        ({"temperature": 1, "top_k": 3}, [0.4, 0.3, 0.15]),
        ({"temperature": 1, "top_p": 0.75}, [0.4, 0.3, 0.15]),
        ({"temperature": 1, "top_k": 3, "top_p": 0.75}, [0.4, 0.3]),
        ({"temperature": 1, "min_p": 0.3}, [0.4, 0.3, 0.15]),
        ({"temperature": 1, "allowed": [1, 4, 33]}, [0, 0.3, 0, 0, 0.05]),
    ]
    draws = (np.arange(100 + by_rows) + 0.5) / (100 + by_rows)
    chunks = [chunk_of(Sampling(seed=each, **options)) for options, _ in cases for each in draws]
    for found, (_, weights) in zip(
        np.reshape(tokens_for(chunks), (len(cases), -1)), cases, strict=True
    ):
        shares = np.bincount(found) / len(draws)
        np.testing.assert_allclose(
            shares[: len(weights)], np.divide(weights, sum(weights))[: len(shares)], atol=0.011
        )
        assert len(shares) <= len(weights)


def test_each_engine_has_its_own_rules(monkeypatch):
    monkeypatch.setattr(Sampling, "uniform_at", lambda *_: 0.99)

    def chunks():
        return [
            chunk_of(Sampling(1, 3, 0.75)),
            chunk_of(Sampling(repetition=2, biases={0: -0.2}), prompt=[0]),
            chunk_of(Sampling(repetition=2, biases={0: -0.2}), output=[0]),
            chunk_of(Sampling(repetition=2, frequency=0.22), output=[0]),
        ]

    assert tokens_for(chunks(), Rules.VLLM) == [1, 1, 1, 0]
    assert tokens_for(chunks(), Rules.SGLANG) == [2, 0, 0, 1]


def test_penalties_bans_and_logprobs():
    plain = Sampling(wants_logprobs=True)
    stopping = replace(plain, stops={0, 2, 2**63, -1}, least=2)
    outcomes = sample(
        [
            chunk_of(replace(plain, frequency=9, presence=9), prompt=[0]),
            chunk_of(replace(plain, frequency=0.3), output=[0, 0, 1]),
            chunk_of(replace(plain, presence=1), output=[0, 1]),
            chunk_of(replace(plain, biases={4: 1}, bad_words=[[0], [7, 1]]), output=[7]),
            chunk_of(replace(plain, bad_words=[[7, 0]]), prompt=[7]),
            chunk_of(stopping, output=[5]),
            chunk_of(stopping, output=[5, 5]),
            chunk_of(stopping, grammar=bits_of(2, 3)),
            chunk_of(stopping, grammar=bits_of(2)),
            chunk_of(replace(plain, repetition=1e300, top_k=2**70), prompt=[1]),
        ]
    )
    assert [each.tokens[0] for each in outcomes] == [0, 1, 2, 2, 0, 1, 0, 3, 2, 0]
    tokens, values, ranks = outcomes[2].logprobs
    assert tokens[0, :4].tolist() == [2, 0, 1, 2] and ranks == [3]
    np.testing.assert_allclose(np.exp(values[0, :4]), [0.15, 0.4, 0.3, 0.15], rtol=1e-5)


def test_on_a_gpu_it_is_one_graph_so_the_host_waits_for_no_branch(fused, gpu_compiler, tmp_path):
    floats = [torch.ones(4, each).to("tpu") for each in (4096, len(Setting), 4096)]
    words = [torch.ones(4, each).int().to("tpu") for each in (1, 128, 4096)]
    results = SAMPLE(floats[0] * 2, floats[1], *words, floats[2], 20, 0)
    with torch.tpu.compiler.custom_compiler_options({"xla_dump_to": str(tmp_path)}):
        deferfuse.compile_for("h100", *results)
    [thunks] = tmp_path.glob("*region.thunk_sequence_after_thunk_passes.txt")
    outermost = [each.split()[1] for each in thunks.read_text().splitlines() if each[:1].isdigit()]
    assert outermost == ["kCommandBuffer"]


def test_a_seeds_draws_are_uniform_and_its_own():
    draws = np.array(
        [[Sampling(seed=seed).uniform_at(at) for at in range(500)] for seed in (-1, 0)]
    )
    assert abs(draws.mean() - 0.5) < 0.03 and abs(np.corrcoef(draws)[0, 1]) < 0.15
    assert Sampling().uniform_at(7) == draws[1, 7]
