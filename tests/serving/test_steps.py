"""The padded step that both engines share, with no engine."""

from dataclasses import replace

import pytest
import torch

import deferfuse
from deferfuse.backends.pjrt import client
from deferfuse.record.recorder import Recorder
from deferfuse.runtime.runtime import runtime
from deferfuse.serving import experts, sizing
from deferfuse.serving.adapters import Adapters
from deferfuse.serving.caches import Cache
from deferfuse.serving.steps import Steps
from deferfuse.serving.texts import Chunk, Sampling, Text

PAGE, VOCABULARY, WIDTH = 16, 40, 8
LIMITS = sizing.Limits(8, 3, 64, PAGE, VOCABULARY)
pytestmark = pytest.mark.filterwarnings("error::deferfuse.RecompileWarning")


class Model:
    """Layers of attention, and a LoRA on the embeddings. Slot 1 has an adapter."""

    def __init__(self, limits=LIMITS, layers=2, pages=16, stored=torch.float32):
        self.table, self.calls = torch.randn(VOCABULARY, WIDTH), 0
        self.stacks = torch.zeros(2, 3, WIDTH), torch.zeros(2, WIDTH, 3)
        self.adapters, self.on_device = Adapters(self.stacks), self.table.to("tpu")
        self.caches = [Cache((pages, PAGE), (1, WIDTH), stored) for _ in range(layers)]
        self.steps = Steps(self.body, self.head, limits, adapters=self.adapters)
        self.steps.warm_up(lambda _: None)
        deferfuse.reset_stats()
        for each in self.stacks:
            each[1].normal_(std=0.5)
        self.adapters.upload(1)

    def body(self, batch):
        self.calls += 1
        hidden, (downs, ups) = (
            self.on_device[batch.tokens],
            map(self.adapters.on_device, self.stacks),
        )
        hidden = hidden + self.adapters.expanded(self.adapters.shrunk(hidden, downs), ups)
        for cache in self.caches:
            hidden = hidden.roll(1, 1) + cache.attend(batch, [hidden[:, None]] * 3, 0.1)[:, 0]
        return hidden

    def head(self, hidden):
        return hidden @ self.on_device.T

    def logits(self, tokens, adapter=-1):
        hidden = self.table[list(tokens)]
        hidden = hidden + (adapter == 1) * hidden @ (self.stacks[1][1] @ self.stacks[0][1]).T
        for _ in self.caches:
            heads = [hidden[None]] * 3
            seen = torch.nn.functional.scaled_dot_product_attention(
                *heads, is_causal=True, scale=0.1
            )
            hidden = hidden.roll(1, 1) + seen[0]
        return hidden @ self.table.T

    def greedy(self, prompt, count, adapter=-1, frequency=0):
        made = []
        for _ in range(count):
            counts = torch.bincount(torch.tensor(made).long(), minlength=VOCABULARY)
            made.append(
                int((self.logits(prompt + made, adapter)[-1] - frequency * counts).argmax())
            )
        return made


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    return Model(replace(LIMITS, drafts=2))


@pytest.fixture(autouse=True)
def nothing_compiles_or_falls_back(request):
    yield
    assert not deferfuse.stats().fallbacks
    assert not deferfuse.stats().compiles or "model" not in request.fixturenames


def rest_of(text, page, computed=None, **options):
    end = len(text.tokens)
    return Chunk(text, end - 1 if computed is None else computed, end, [page, page + 1], **options)


def test_steps_start_before_the_last_one_is_read_and_run_no_python_of_the_model(model):
    prompts, calls = [[1, 2, 3], [4], [5, 6]], model.calls
    texts = [Text(each, Sampling(frequency=at)) for at, each in enumerate(prompts)]
    for number in range(12):
        # The second text misses some steps, and the first has an adapter.
        chunks = [
            rest_of(text, 1 + 2 * at, None if number else 0, adapter=1 - 2 * (at > 0))
            for at, text in enumerate(texts)
            if at != 1 or number % 3 != 2
        ]
        model.steps.start(chunks[:: (-1) ** number])
        assert texts[0].tokens[-1] < 0
    model.steps.settle()
    for at, (text, prompt, count) in enumerate(zip(texts, prompts, (12, 8, 12), strict=True)):
        assert text.tokens.tolist() == prompt + model.greedy(prompt, count, 1 - 2 * (at > 0), at)
    assert model.greedy(prompts[0], 12, 1) != model.greedy(prompts[0], 12)
    # One launch more for each text with a penalty.
    assert deferfuse.stats().launches == 12 + 2 and model.calls == calls


def test_a_text_that_loses_its_slot_or_its_last_tokens_is_counted_again(model):
    texts = [Text([at], Sampling(frequency=2)) for at in range(5)]
    for number in range(8):
        for at, text in enumerate(texts):
            model.steps.start([rest_of(text, 1 + 2 * at)])
        if number == 4:
            texts[4].keep(3)
            model.steps.start([rest_of(texts[4], 9)])
    model.steps.settle()
    for at, text in enumerate(texts):
        assert text.tokens[1:].tolist() == model.greedy([at], 6 if at == 4 else 8, frequency=2)


def test_a_prompt_is_scored_in_chunks(model):
    prompt = torch.randint(VOCABULARY, (13,)).tolist()
    text, other = Text(prompt, Sampling()), Text([3, 4], Sampling(wants_logprobs=True))
    first = model.steps.start(
        [rest_of(other, 5, 0), Chunk(text, 0, 6, [1], adapter=1, scored_from=2)]
    )
    second = model.steps.start([Chunk(text, 6, 13, [1], adapter=1, scored_from=2)])
    (own, early), (late,) = first.outcomes(), second.outcomes()
    expected = model.logits(prompt, 1).log_softmax(1)[2:-1]
    tokens, values, ranks = early.scores.joined([early.scores, late.scores])
    assert early.tokens == [] and tokens[:, 0].tolist() == prompt[3:]
    torch.testing.assert_close(
        torch.tensor(values), expected.gather(1, torch.tensor(tokens).long())
    )
    assert tokens[:, 1:].tolist() == expected.topk(20).indices.tolist()
    assert ranks.tolist() == (expected >= expected[range(10), prompt[3:], None]).sum(1).tolist()
    assert own.logprobs.values[0, 0] == pytest.approx(
        model.logits([3, 4])[1].log_softmax(0).max().item(), abs=1e-5
    )


@pytest.mark.parametrize("sampling", [Sampling(), Sampling(temperature=2, seed=5, frequency=1.5)])
def test_drafts_change_no_token(model, sampling):
    plain, guessed, counts = Text([7], sampling), Text([7], sampling), []
    for _ in range(24):
        model.steps.start([rest_of(plain, 1)])
    model.steps.settle()
    while (length := len(guessed.tokens)) < 22:
        drafts = plain.tokens[length : length + 2].tolist()
        if (wrong := len(counts) % 3) < 2:
            drafts[wrong] = (drafts[wrong] + 1) % VOCABULARY
        [outcome] = model.steps.start([rest_of(guessed, 3, drafts=drafts)]).outcomes()
        counts.append(len(outcome.tokens))
    assert guessed.tokens == plain.tokens[:length] and counts[:6] == [1, 2, 3] * 2


def test_drafts_follow_the_longest_ending_that_came_before():
    text = Text([9, 2, 3, 7, 1, 2, 3, 8, 6, 5, 1, 2, 3], Sampling())
    assert text.drafts(1, 5, 2) == [8, 6] and text.drafts(1, 2, 3) == [7, 1, 2]
    assert (
        text.drafts(4, 5, 2) == text.drafts(1, 5, -1) == Text([1], Sampling()).drafts(1, 3, 2) == []
    )
    assert Text([4, 4], Sampling()).drafts(1, 9, 3) == [4]


def test_a_step_outlasts_the_plans(model):
    Recorder.forget()
    [outcome] = model.steps.start([rest_of(Text([1, 2], Sampling()), 1, 0)]).outcomes()
    assert outcome.tokens == model.greedy([1, 2], 1)


def test_an_adapter_that_would_spoil_other_requests_is_refused(model):
    model.stacks[1][0, 0, 0] = torch.nan
    with pytest.raises(ValueError, match="not finite"):
        model.adapters.upload(0)
    model.stacks[1][0] = 0


@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16, torch.float8_e4m3fn])
def test_no_step_copies_the_cache_or_uploads_its_penalties(monkeypatch, stored):
    model, keys, sizes = Model(replace(LIMITS, length=2**15), 24, 4096, stored), [], []
    text = Text([1, 2], Sampling(1, 3, 0.5, 0.1, 7, 2, 1, 1, {3: 1}, stops=[2], least=9))
    model.steps.start([rest_of(text, 1, 0)]).outcomes()
    monkeypatch.setattr(runtime._launcher, "observer", lambda _, recipe: keys.append(recipe.key))
    upload = torch.as_tensor
    monkeypatch.setattr(torch, "as_tensor", lambda it: sizes.append(it.nbytes) or upload(it))
    model.steps.start([rest_of(text, 1)]).outcomes()
    assert 0 < sum(sizes) < 2**15 and len(keys) == 1
    memory = runtime._pool.tier1.get(keys[0]).executable.loaded.get_compiled_memory_stats()
    assert memory.alias_size_in_bytes >= 24 * model.caches[0].tensor.nbytes
    assert memory.temp_size_in_bytes < model.caches[0].tensor.nbytes / 4


def test_a_narrow_cache_keeps_its_scales_and_saturates():
    cache, kept = Cache((2, PAGE), (1, WIDTH), torch.float8_e4m3fn, (0.5, 4.0)), []
    heads = torch.randn(3, 4, 1, WIDTH)
    heads[2, 0, 0, 0] = 1e4
    on_device = heads.to("tpu")

    def body(batch):
        return cache.attend(batch, on_device.unbind(), 0.3)[:, 0]

    steps = Steps(body, lambda hidden: hidden, sizing.Limits(4, 4, 8, PAGE, WIDTH))
    steps.warm_up(kept.append)
    steps.start([Chunk(Text([0] * 4, Sampling()), 0, 4, [1])])
    query, key, value = heads.transpose(1, 2)
    key, value = (
        (e / by).clamp(-448, 448).to(torch.float8_e4m3fn).float() * by
        for e, by in ((key, 0.5), (value, 4))
    )
    expected = torch.nn.functional.scaled_dot_product_attention(
        query, key, value, is_causal=True, scale=0.3
    )
    torch.testing.assert_close(steps._hidden.cpu(), expected[0], rtol=1e-5, atol=1e-5)


def test_a_mixture_of_experts(fused):
    hidden, logits, ups, downs = (
        torch.randn(each) for each in [(5, 6), (5, 4), (4, 6, 6), (4, 6, 3)]
    )
    weights = logits.softmax(1) * (logits >= logits.topk(2).values[:, 1:])
    gates, rest = torch.einsum("ti,eoi->teo", hidden, ups).chunk(2, 2)
    expected = torch.einsum("te,tei,eoi->to", weights, gates.relu() * rest, downs)
    routing = experts.routed(logits.to("tpu"), 2, False, False)
    found = experts.mixed(hidden.to("tpu"), *routing, (ups.to("tpu"), downs.to("tpu")), torch.relu)
    torch.testing.assert_close(found.cpu(), expected)


def test_the_cache_is_sized_from_free_memory_or_a_modest_default(monkeypatch):
    def size():
        return sizing.cache_bytes(sizing.Limits(64, 4, 100, PAGE, VOCABULARY), 1000, 64, 0.75)

    monkeypatch.setattr(client, "free_memory", lambda: 10 * 2**30)
    monkeypatch.setattr(client, "total_memory", lambda: 16 * 2**30)
    for is_host, expected in ((True, 2**30), (False, 6 * 2**30 - 2**26)):
        monkeypatch.setattr(client.backend(), "is_host", is_host)
        assert size() == expected
    monkeypatch.setenv("DEFERFUSE_KV_CACHE_SIZE", "3 MiB")
    assert size() == 3 * 2**20


def test_a_model_that_reads_a_value_works_and_is_reported():
    def body(batch):
        return (
            torch.nn.functional.one_hot(batch.tokens.long() + 1, 4)
            * (batch.tokens + 1.0).sum().item()
        )

    steps = Steps(body, lambda hidden: hidden, sizing.Limits(4, 4, 8, PAGE, 4))
    with pytest.warns(deferfuse.RecompileWarning, match="not one launch"):
        steps.warm_up(print)
        assert steps.start([Chunk(Text([2], Sampling()), 0, 1, [0])]).outcomes()[0].tokens == [3]
