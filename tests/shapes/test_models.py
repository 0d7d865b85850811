"""Unchanged Hugging Face code whose shapes change at every step."""

import copy
import random

import pytest
import torch
import transformers

import deferfuse
from deferfuse.runtime.recipe_cache import RecipeCache
from deferfuse.runtime.runtime import runtime

pytestmark = pytest.mark.usefixtures("fused")
long = pytest.mark.long


def language_model(name):
    sizes = {"vocab_size": 300, "hidden_size": 24, "num_hidden_layers": 1, "num_attention_heads": 6}
    sizes |= {"initializer_range": 0.5, "bos_token_id": 0, "eos_token_id": 0}
    if name == "gpt2":
        return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes))
    if name == "llama":
        config = transformers.LlamaConfig(**sizes, intermediate_size=48, num_key_value_heads=2)
        return transformers.LlamaForCausalLM(config)
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)


def generate(model, length, **options):
    prompt = torch.arange(200, 200 + length)[None].to(model.device)
    options |= {"max_new_tokens": 100, "min_new_tokens": 100, "pad_token_id": 0}
    return model.generate(prompt, attention_mask=torch.ones_like(prompt), **options).tolist()


@pytest.mark.parametrize(
    "name",
    [
        "llama",
        pytest.param("gpt2", marks=long),
        pytest.param("distilbert/distilgpt2", marks=long),
        pytest.param("HuggingFaceTB/SmolLM2-135M-Instruct", marks=long),
    ],
)
def test_greedy_generation(name):
    # With another model's recipes, the policy would never see the regions that lead to the loop.
    runtime._scheduler.recipes = RecipeCache()
    model = language_model(name).eval()
    # The first prompt has as many tokens as the small models have heads.
    expected = {length: generate(model, length, do_sample=False) for length in (6, 9, 4)}
    model.to("tpu")
    assert generate(model, 6, do_sample=False) == expected[6]
    assert deferfuse.stats().compiles <= 20
    with deferfuse.no_recompile():
        for length in (9, 4):
            assert generate(model, length, do_sample=False) == expected[length]
    assert not deferfuse.stats().fallbacks


@long
def test_sampling_draws_what_exact_executables_draw():
    model = language_model("gpt2").eval().to("tpu")

    def sample(seed, count):
        torch.manual_seed(seed)
        prompt = torch.arange(7)[None].to("tpu")
        options = {"do_sample": True, "top_p": 0.9, "temperature": 2.0, "repetition_penalty": 1.2}
        options |= {"max_new_tokens": count, "min_new_tokens": count, "pad_token_id": 0}
        return model.generate(prompt, **options)[0].tolist()

    first = sample(0, 60)
    assert deferfuse.stats().compiles <= 20
    assert sample(0, 60) == first != sample(1, 60)
    with deferfuse.exact_shapes():
        assert sample(0, 7) == first[:14]


@pytest.mark.parametrize(
    ("count", "shuffled"),
    [
        pytest.param(20, True, marks=pytest.mark.smoke),
        pytest.param(100, True, marks=long),
        pytest.param(100, False, marks=long),
    ],
)
def test_training_on_many_lengths(count, shuffled):
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
    dropouts = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    config = transformers.BertConfig(vocab_size=50, num_hidden_layers=1, **sizes, **dropouts)
    initial, lengths = transformers.BertForSequenceClassification(config), list(range(10, 110))
    if shuffled:
        random.Random(0).shuffle(lengths)

    def train(device):
        model, generator = copy.deepcopy(initial).to(device), torch.Generator().manual_seed(1)
        optimizer, losses = torch.optim.AdamW(model.parameters(), 1e-3), []
        for length in lengths[:count]:
            tokens = torch.randint(50, (4, length), generator=generator)
            mask = torch.arange(length) < torch.tensor([[length], [length // 2], [7], [9]])
            batch = [each.to(device) for each in (tokens, mask.long(), tokens[:, 0] % 2)]
            loss = model(batch[0], attention_mask=batch[1], labels=batch[2]).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
        return torch.tensor(losses)

    torch.testing.assert_close(train("tpu"), train("cpu"), rtol=1e-3, atol=0)
    assert deferfuse.stats().compiles <= 12 and not deferfuse.stats().fallbacks
