"""Both engines' servers, through the `openai` client: `make vllm` and `make sglang`.

Their ranks listen on every interface, so these run in a network that has only loopback.
"""

import contextlib
import importlib.util
import json
import os
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import pytest
import torch

from bench import servers

ENGINE = next(filter(importlib.util.find_spec, ("vllm", "sglang")), None)
IS_ALONE = [name for _, name in socket.if_nameindex()] == ["lo"]
if ENGINE is None or not IS_ALONE:
    pytest.skip("run `make vllm` or `make sglang`", allow_module_level=True)

import openai  # noqa: E402
import psutil  # noqa: E402

from tests.serving import models  # noqa: E402

pytestmark = pytest.mark.long
only_vllm = pytest.mark.skipif(ENGINE != "vllm", reason="it is vLLM's")
SMALL_STEPS = {
    "vllm": ["--max-num-batched-tokens=32"],
    "sglang": ["--chunked-prefill-size=32", "--max-running-requests=16"],
}[ENGINE]
TWO_RANKS = "--tensor-parallel-size=2"
STORY = {"prompt": "Once upon a time, in a small village,", "max_tokens": 16}


@cache
def client_of(url):
    return openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0)


def complete(server, extra=None, **options):
    create = client_of(server.url).completions.create
    return create(model=server.model, extra_body=extra, **{"temperature": 0} | options)


def tokens_for(server, prompt, count, **extra):
    extra = {"ignore_eos": True, "return_token_ids": True, **extra}
    return complete(server, extra, prompt=prompt, max_tokens=count).choices[0].token_ids


def assert_matches_the_cpu(server, requests=None):
    requests = requests or models.mixed_requests()
    with ThreadPoolExecutor(len(requests)) as pool:
        found = list(pool.map(lambda each: tokens_for(server, *each), requests))
    assert found == [models.greedy(server.model, *each) for each in requests]
    assert "Compiling step 1 of" in server.log and "not one launch" not in server.log


def serving(model, *options, **variables):
    return servers.serving(ENGINE, model, "--dtype=float32", *options, **variables)


@pytest.fixture(scope="class")
def smol():
    with serving(servers.MODELS["smol"]) as server:
        yield server
        assert "not one launch" not in server.log


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return models.tiny("llama", tmp_path_factory.mktemp("llama"))


class TestSmolLM2:
    def test_greedy_tokens_are_the_cpus(self, smol):
        assert_matches_the_cpu(smol)

    def test_streaming_chat_and_stop_strings(self, smol):
        whole = complete(smol, **STORY).choices[0].text
        assert (
            "".join(each.choices[0].text for each in complete(smol, **STORY, stream=True)) == whole
        )
        word = whole.split()[5]
        assert complete(smol, **STORY, stop=word).choices[0].text == whole.split(word)[0]
        question = [{"role": "user", "content": "What is the capital of France?"}]
        chat = client_of(smol.url).chat.completions
        answer = chat.create(model=smol.model, messages=question, temperature=0, max_tokens=12)
        assert "Paris" in answer.choices[0].message.content

    def test_seeds_and_limits(self, smol):
        def drawn(seed, extra=None, **options):
            options = {"temperature": 1, "seed": seed, **STORY, **options}
            return [each.text for each in complete(smol, extra, **options).choices]

        with ThreadPoolExecutor(3) as pool:
            first, again, other = pool.map(drawn, [1, 1, 2])
        assert first == again != other and len(set(drawn(None, n=3))) == 3
        likeliest = [complete(smol, **STORY).choices[0].text]
        assert drawn(3, top_p=1e-6) == drawn(3, {"top_k": 1}) == drawn(3, {"min_p": 1}) == likeliest

    def test_penalties_and_biases(self, smol):
        prompt = [504, 2644] * 6
        plain = tokens_for(smol, prompt, 10)
        assert len(set(plain)) < 10 and tokens_for(smol, prompt, 2, logit_bias={"77": 100}) == [
            77,
            77,
        ]
        assert len(
            set(tokens_for(smol, prompt, 10, frequency_penalty=2, presence_penalty=2))
        ) > len(set(plain))
        if ENGINE == "vllm":  # SGLang's leaves the prompt out
            expected = models.greedy(smol.model, prompt, 10, repetition_penalty=1.9)
            assert tokens_for(smol, prompt, 10, repetition_penalty=1.9) == expected != plain

    def test_logprobs(self, smol):
        prompt = [504, 3575, 282, 4649, 314]
        found = complete(smol, prompt=prompt, max_tokens=2, logprobs=3).choices[0].logprobs
        logits = models.reference(smol.model)(torch.tensor([prompt])).logits
        expected = logits[0, -1].log_softmax(0).topk(3).values.tolist()
        assert sorted(found.top_logprobs[0].values())[::-1] == pytest.approx(expected, abs=1e-3)
        assert found.token_logprobs[0] == pytest.approx(expected[0], abs=1e-3)

    def test_structured_output(self, smol):
        fields = {"city": {"enum": ["Paris", "Rome"]}, "is_large": {"type": "boolean"}}
        schema = {
            "type": "object",
            "properties": fields,
            "required": [*fields],
            "additionalProperties": False,
        }
        answer = client_of(smol.url).chat.completions.create(
            model=smol.model,
            messages=[{"role": "user", "content": "Describe France's capital in JSON."}],
            response_format={
                "type": "json_schema",
                "json_schema": {"name": "city", "schema": schema},
            },
            temperature=0,
            max_tokens=60,
        )
        assert json.loads(answer.choices[0].message.content).keys() == fields.keys()

    def test_bad_requests_and_a_client_that_hangs_up(self, smol):
        with pytest.raises(openai.BadRequestError, match="length"):
            complete(smol, prompt=[5] * 9000, max_tokens=1)
        with pytest.raises(openai.BadRequestError, match=r"does not support .*prompt"):
            complete(smol, **STORY, echo=True, logprobs=1)
        with complete(
            smol, {"ignore_eos": True}, prompt="Hi", max_tokens=8000, stream=True
        ) as stream:
            next(iter(stream))
        assert_matches_the_cpu(smol, models.mixed_requests(2))


def test_distilgpt2():
    with serving(servers.MODELS["gpt2"], *SMALL_STEPS) as server:
        assert_matches_the_cpu(server)


@pytest.mark.parametrize("kind", ["qwen3", "gemma2", "gemma3_text", "qwen3_moe"])
def test_a_tiny_random_model(kind, tmp_path):
    with serving(models.tiny(kind, tmp_path), *SMALL_STEPS) as server:
        assert_matches_the_cpu(server)


def test_bfloat16_picks_what_is_likely_in_float32(llama):
    with serving(llama, *SMALL_STEPS, "--dtype=bfloat16") as server:
        for prompt, count in models.mixed_requests(4):
            tokens = tokens_for(server, prompt, count)
            logits = models.reference(llama)(torch.tensor([prompt + tokens])).logits[
                0, -count - 1 : -1
            ]
            assert (logits.amax(1) - logits[range(count), tokens]).max() < 0.3


def resident_bytes(server):
    main = psutil.Process(server.process.pid)
    return sum(each.memory_info().rss for each in (main, *main.children(recursive=True)))


def test_a_full_cache_and_then_a_thousand_requests(llama):
    # It holds 320 tokens, and these requests grow to 1,400.
    with serving(llama, *SMALL_STEPS, DEFERFUSE_KV_CACHE_SIZE="160KiB") as server:
        assert_matches_the_cpu(server, [(each[:20], 70) for each, _ in models.mixed_requests()])
        sizes = []
        for count in (200, 1000):
            with ThreadPoolExecutor(16) as pool:
                list(
                    pool.map(
                        lambda at: tokens_for(server, [at + 9] * (1 + at % 40), 3), range(count)
                    )
                )
            sizes.append(resident_bytes(server))
        assert sizes[1] - sizes[0] < 2**25 and "not one launch" not in server.log


def test_a_feature_that_is_lacking_is_named_at_the_start(llama):
    with pytest.raises(RuntimeError, match=r"does not support .*kv_cache_dtype"):
        serving(llama, "--kv-cache-dtype=fp8_e4m3").__enter__()


def test_two_ranks_and_the_death_of_one(llama):
    with serving(llama, *SMALL_STEPS, TWO_RANKS) as server:
        assert_matches_the_cpu(server)
        family = psutil.Process(server.process.pid).children(recursive=True)
        [second] = (each for each in family if "TP1" in " ".join(each.cmdline()))
        second.send_signal(signal.SIGKILL)
        with contextlib.suppress(openai.APIError):
            tokens_for(server, [5], 5)
        server.process.wait(120)
        assert {"vllm": "died unexpectedly", "sglang": "one child failed"}[ENGINE] in server.log


@only_vllm
def test_two_ranks_under_ray(llama):
    code = "import local_ray, ray; local_ray.start(4, 2)"
    code += "; print(ray.get_runtime_context().gcs_address, flush=True); input()"
    folder, pipes = (
        servers.ROOT / "examples/distributed",
        {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE},
    )
    with subprocess.Popen(
        [sys.executable, "-c", code], cwd=folder, env=os.environ | servers.QUIET, text=True, **pipes
    ) as cluster:
        try:
            options = *SMALL_STEPS, TWO_RANKS, "--distributed-executor-backend=ray"
            address = cluster.stdout.readline().strip()
            with serving(
                llama, *options, RAY_ADDRESS=address, RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0"
            ) as server:
                assert_matches_the_cpu(server)
        finally:
            cluster.communicate("\n", timeout=60)


@only_vllm
def test_two_hosts(llama):
    """This network is the first host's, with a cable to the second's."""
    options = "--dtype=float32", *SMALL_STEPS, TWO_RANKS, "--nnodes=2", "--master-addr=10.77.0.10"
    plug_in = f"""
        nsenter --net=/proc/{os.getpid()}/ns/net sh -ec "
            ip link add cable type veth peer name cable netns $$
            ip address add 10.77.0.10/24 dev cable; ip link set cable up"
        ip address add 10.77.0.11/24 dev cable; ip link set cable up; ip link set lo up
        exec "$@"
    """
    second = *options, "--node-rank=1", "--headless"
    apart, cable = ["unshare", "-n", "sh", "-ec", plug_in, "sh"], {"GLOO_SOCKET_IFNAME": "cable"}
    with (
        servers.started(ENGINE, llama, *second, prefix=apart, VLLM_HOST_IP="10.77.0.11", **cable),
        servers.serving(ENGINE, llama, *options, VLLM_HOST_IP="10.77.0.10", **cable) as server,
    ):
        assert_matches_the_cpu(server)
