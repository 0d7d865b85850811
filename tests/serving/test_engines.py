"""The engines' Python interfaces, each in a process of its own. `make smoke` runs vLLM's."""

import importlib.util

import pytest
import torch

import _deferfuse_autoload as entry_points
from bench import servers
from tests.serving import models
from tests.support import run_python


def needs(engine):
    return pytest.mark.skipif(not importlib.util.find_spec(engine), reason=f"run `make {engine}`")


@pytest.mark.smoke
@needs("vllm")
def test_vllm_chunks_preempts_and_shares_prefixes_in_one_launch_a_step(tmp_path):
    code = """
        import sys, deferfuse, pytest, vllm
        from tests.serving import models

        model, requests = sys.argv[1], models.mixed_requests(8)
        sizes = {"max_num_batched_tokens": 8, "max_model_len": 128, "num_gpu_blocks_override": 9}
        engine = vllm.LLM(model, dtype="float32", disable_log_stats=False, **sizes)
        deferfuse.reset_stats()
        settings = vllm.SamplingParams(temperature=0, max_tokens=30, ignore_eos=True)
        outputs = engine.generate([{"prompt_token_ids": each} for each, _ in requests], settings)
        stats, counts = deferfuse.stats(), {each.name: each for each in engine.get_metrics()}
        for output, (prompt, _) in zip(outputs, requests):
            assert output.outputs[0].token_ids == models.greedy(model, prompt, 30)
        assert counts["vllm:num_preemptions"].value and counts["vllm:prefix_cache_hits"].value
        assert stats.launches > 30

        settings = vllm.SamplingParams(max_tokens=30, prompt_logprobs=0, frequency_penalty=1)
        outputs = engine.generate([{"prompt_token_ids": each} for each, _ in requests], settings)
        for output, (prompt, _) in zip(outputs, requests):
            found = [each[at].logprob for each, at in zip(output.prompt_logprobs[1:], prompt[1:])]
            assert found == pytest.approx(models.scores(model, prompt), abs=1e-4)
        assert not deferfuse.stats().compiles and not deferfuse.stats().fallbacks
    """
    model = models.tiny("llama", tmp_path)
    ended = run_python(code, model, VLLM_ENABLE_V1_MULTIPROCESSING=0, **servers.QUIET)
    assert "not one launch" not in ended.errors


@pytest.mark.long
@needs("vllm")
def test_vllm_with_adapters_of_one_name_and_drafts_that_only_fill_a_step(tmp_path):
    code = """
        import sys, vllm
        from vllm.lora.request import LoRARequest
        from tests.serving import checkpoints, models

        model, [(prompt, _)] = sys.argv[1], models.mixed_requests(1)
        drafts = {"method": "ngram", "num_speculative_tokens": 3}
        sizes = {"max_num_batched_tokens": 16, "max_num_seqs": 4, "max_loras": 2}
        options = {"enable_lora": True, "speculative_config": drafts, **sizes}
        engine = vllm.LLM(model, dtype="float32", **options)
        folders = [checkpoints.adapter(model, f"{model}/{at}", at, "all-linear") for at in (1, 2)]
        loras = [LoRARequest("same", at, each) for at, each in enumerate(folders, 1)]
        greedy = {"temperature": 0, "max_tokens": 12, "ignore_eos": True}
        settings = vllm.SamplingParams(**greedy, skip_reading_prefix_cache=True)
        outputs = engine.generate([{"prompt_token_ids": prompt}] * 2, settings, lora_request=loras)
        for output, folder in zip(outputs, folders):
            assert output.outputs[0].token_ids == models.greedy(folder, prompt, 12)

        # A prompt of one token that joins a running request is filled up with drafts of -1.
        steps, found = engine.llm_engine, []
        settings = vllm.SamplingParams(**greedy, frequency_penalty=2, allowed_token_ids=[*range(9)])
        for others in (0, 1):
            if others:
                steps.add_request("-1", {"prompt_token_ids": [7]}, vllm.SamplingParams(**greedy))
                steps.step()
            [*_, output] = engine.generate({"prompt_token_ids": [5]}, settings)
            found.append(output.outputs[0].token_ids)
        assert found[0] == found[1]
    """
    model = models.tiny("llama", tmp_path)
    run_python(code, model, VLLM_ENABLE_V1_MULTIPROCESSING=0, **servers.QUIET)


@pytest.mark.smoke
@needs("vllm")
def test_the_benchmark_runs(tmp_path):
    model = models.tiny("llama", tmp_path)
    options = (
        "--engines vllm --requests 3 --longest 12 --rounds 1 --starts 1 --max-num-batched-tokens=4"
    )
    ended = run_python("from bench.serving import main; main()", "--model", model, *options.split())
    assert "vllm against generate_batch" in ended.output


@pytest.mark.smoke
@needs("vllm")
def test_the_benchmark_of_decoding_runs():
    options = "--platform simulated --layers 1 --sequences 4 --steps 2"
    ended = run_python("from bench.decoding import main; main()", *options.split())
    assert "The device's share of a step, penalties" in ended.output


@pytest.mark.long
@needs("sglang")
def test_sglangs_engine_and_its_radix_cache(tmp_path):
    code = """
        import sys, sglang
        from tests.serving import models

        model, [(prompt, _)] = sys.argv[1], models.mixed_requests(1)
        options = {"dtype": "float32", "chunked_prefill_size": 32}
        engine = sglang.Engine(model_path=model, device="tpu", **options)
        settings = {"temperature": 0, "max_new_tokens": 8, "ignore_eos": True}
        first, again = (engine.generate(input_ids=prompt, sampling_params=settings) for _ in "12")
        assert first["output_ids"] == again["output_ids"] == models.greedy(model, prompt, 8)
        assert again["meta_info"]["cached_tokens"] >= 32 > first["meta_info"]["cached_tokens"]
        engine.shutdown()
    """
    model = models.tiny("llama", tmp_path)
    assert "not one launch" not in run_python(code, model, **servers.QUIET).errors


@pytest.mark.parametrize(
    ("version", "accelerator", "chosen", "serves"),
    [
        ("0.32.0", "tpu", "", True),
        ("0.32.0", "cuda", "", False),
        ("0.32.0+cpu", "tpu", "", False),
        ("0.32.0", "cuda", "cuda", True),
    ],
)
def test_the_plugins_stand_aside_unless_the_device_is_wanted(
    monkeypatch, version, accelerator, chosen, serves
):
    monkeypatch.setenv("DEFERFUSE_PLATFORM", chosen)
    monkeypatch.setattr(importlib.metadata, "version", lambda _: version)
    monkeypatch.setattr(
        torch.accelerator, "current_accelerator", lambda **_: torch.device(accelerator)
    )
    assert bool(entry_points.vllm_platform()) == bool(entry_points.sglang_platform()) == serves
