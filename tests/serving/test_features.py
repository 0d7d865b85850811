"""Quantized checkpoints, LoRA and drafts, in both engines' servers."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.serving.clients import (
    ENGINE,
    SMALL_STEPS,
    TWO_RANKS,
    assert_matches_the_cpu,
    assert_steady,
    complete,
    models,
    openai,
    post,
    scores_for,
    serving,
    tokens_for,
)

checkpoints = pytest.importorskip("tests.serving.checkpoints")
pytestmark = pytest.mark.long
ADMIN = ["--admin-api-key=test"] * (ENGINE == "sglang")
DRAFTS = {
    "vllm": [
        '--speculative-config={"method":"ngram","num_speculative_tokens":1,"prompt_lookup_min":1,"prompt_lookup_max":4}'
    ],
    "sglang": ["--speculative-algorithm=NGRAM", "--speculative-num-draft-tokens=4"],
}[ENGINE]
LORA = {
    "vllm": ["--enable-lora", "--max-loras=2", "--max-cpu-loras=2", "--max-lora-rank=8"],
    "sglang": [
        "--enable-lora",
        "--max-device-loras=3",
        "--max-lora-rank=8",
        "--lora-target-modules=all",
        *ADMIN,
    ],
}[ENGINE]


def errors_of(server):
    """For each token of some prompts, how far its logprob is from the reference's."""
    prompts = [each for each, _ in models.mixed_requests(6)]
    pairs = ((scores_for(server, each), models.scores(server.model, each)) for each in prompts)
    return torch.cat([torch.tensor(ours) - torch.tensor(theirs) for ours, theirs in pairs]).abs()


@pytest.mark.parametrize("options", [[], [TWO_RANKS]])
def test_weights_of_int8_int4_and_float8_give_the_dequantized_models_tokens(tmp_path, options):
    model = checkpoints.compressed(checkpoints.WEIGHTS_ONLY, tmp_path)
    with serving(model, *SMALL_STEPS, *ADMIN, *options) as server:
        assert_matches_the_cpu(server, models.mixed_requests(6))
        if ENGINE == "sglang":
            key = {"Authorization": "Bearer test"}
            answer = post(server, "/update_weights_from_disk", {"model_path": model}, headers=key)
            assert "does not support updating" in answer.text
        assert errors_of(server).max() < 1e-4


def test_activations_of_float8_are_rounded_as_the_checkpoint_says(tmp_path):
    with serving(
        checkpoints.compressed(checkpoints.WITH_ACTIVATIONS, tmp_path), *SMALL_STEPS
    ) as server:
        # A few activations lie so near the middle of two levels that they round the other way.
        errors = errors_of(server)
        assert errors.quantile(0.25) < 1e-4 and errors.max() < 0.2
        assert_steady(server)


def test_the_fp8_format_with_a_cache_of_float8(tmp_path):
    options = "--dtype=bfloat16", "--kv-cache-dtype=fp8_e4m3"
    with serving(checkpoints.float8(tmp_path), *SMALL_STEPS, *options) as server:
        # Another token's logprob would be about 1 away.
        assert errors_of(server).mean() < 0.1
        assert_steady(server)


def test_drafts_change_no_token(tmp_path):
    model, prompt = models.tiny("llama", tmp_path), [5, 6, 7] * 4
    with serving(
        model, *SMALL_STEPS, *DRAFTS, *["--enable-metrics"] * (ENGINE == "sglang")
    ) as server:
        assert_matches_the_cpu(server, [(each * 2, 40) for each, _ in models.mixed_requests()])
        # Of two tokens, every ending has come before.
        biased = (
            {"logit_bias": {"5": 50, "6": 50}}
            if ENGINE == "sglang"
            else {"allowed_token_ids": [5, 6]}
        )
        expected = models.greedy(model, prompt, 60, sequence_bias={(5,): 50.0, (6,): 50.0})
        assert tokens_for(server, prompt, 60, **biased) == expected
        found = complete(
            server, {"ignore_eos": True, **biased}, prompt=prompt, max_tokens=60, logprobs=2
        )
        assert len(found.choices[0].logprobs.token_logprobs) == 60
        if ENGINE == "vllm":
            assert found.choices[0].logprobs.token_logprobs == pytest.approx(
                models.scores(model, prompt + expected)[-60:], abs=1e-3
            )
            lines = post(server, "/metrics").text.splitlines()
            [line] = (
                each
                for each in lines
                if each.startswith("vllm:spec_decode_num_accepted_tokens_total")
            )
            assert float(line.split()[-1]) > 20
        else:
            settings = {"max_new_tokens": 60, "temperature": 0, **biased}
            answer = post(server, "/generate", {"input_ids": prompt, "sampling_params": settings})
            assert answer.json()["meta_info"]["spec_verify_ct"] < 50
        assert_steady(server)


@pytest.mark.parametrize("options", [[], [TWO_RANKS]])
def test_adapters_share_a_batch_and_are_loaded_while_it_runs(tmp_path, options):
    base = models.tiny("llama", tmp_path / "base")
    kinds = {
        "a": (8, "all-linear"),
        "b": (4, ["q_proj", "v_proj"]),
        "c": (2, ["lm_head", "embed_tokens", "down_proj"]),
    }
    folders = {
        name: checkpoints.adapter(base, tmp_path / name, *each) for name, each in kinds.items()
    }
    route = "/v1" * (ENGINE == "vllm") + "/load_lora_adapter"

    def load(name):
        body = {"lora_name": name, "lora_path": str(tmp_path / name)}
        return post(server, route, body, headers={"Authorization": "Bearer test"}).is_success

    def tokens_with(name, prompt, count):
        chosen = {"model": name} if ENGINE == "vllm" else {"lora_path": name}
        return tokens_for(server, prompt, count, **chosen if name else {})

    with serving(
        base, *SMALL_STEPS, *LORA, *options, VLLM_ALLOW_RUNTIME_LORA_UPDATING="1"
    ) as server:
        requests = [
            (["a", None, "b", "c"][at % 4], *each)
            for at, each in enumerate(models.mixed_requests())
        ]
        with ThreadPoolExecutor(len(requests)) as pool:
            plain = pool.submit(tokens_with, None, [5], 200)
            assert all(map(load, folders))
            found = list(pool.map(lambda each: tokens_with(*each), requests))
        assert found == [models.greedy(folders.get(name, base), *rest) for name, *rest in requests]
        assert plain.result()[:40] == models.greedy(base, [5], 40)
        assert all(
            each != models.greedy(base, *rest)
            for each, (name, *rest) in zip(found, requests, strict=True)
            if name and rest[1] > 5
        )

        for name, spoil in (
            ("nan", lambda it: it * torch.nan),
            ("wide", lambda it: it.repeat(3, 3)),
        ):
            weights = Path(
                shutil.copytree(folders["b"], tmp_path / name), "adapter_model.safetensors"
            )
            save_file({key: spoil(each) for key, each in load_file(weights).items()}, weights)
            assert not load(name)
        assert not load("absent")
        if ENGINE == "vllm":  # which reads an adapter again once it has dropped it
            assert tokens_with("b", [5], 1) and tokens_with("c", [5], 1)
            moved = Path(folders["a"]).rename(tmp_path / "moved")
            with pytest.raises(openai.APIError):
                tokens_with("a", [9] * 50, 5)
            moved.rename(folders["a"])
        assert tokens_with("a", [9] * 50, 5) == models.greedy(folders["a"], [9] * 50, 5)
        assert_steady(server)
