"""Both engines' servers, through the `openai` client: `make vllm` and `make sglang`."""

import contextlib
import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from bench import servers
from tests.serving.clients import (
    ENGINE,
    SMALL_STEPS,
    TWO_RANKS,
    assert_matches_the_cpu,
    assert_steady,
    client_of,
    complete,
    models,
    openai,
    scores_for,
    serving,
    tokens_for,
)

psutil = pytest.importorskip("psutil")
pytestmark = pytest.mark.long
only_vllm = pytest.mark.skipif(ENGINE != "vllm", reason="it is vLLM's")
STORY = {"prompt": "Once upon a time, in a small village,", "max_tokens": 16}


@pytest.fixture(scope="class")
def smol():
    with serving(servers.MODELS["smol"]) as server:
        yield server
        assert_steady(server)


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

    def test_logprobs_of_prompts_that_take_several_steps(self, smol):
        prompts = [[504] * 2, list(range(900, 1300)), list(range(900, 1000)), [77]]
        with ThreadPoolExecutor(len(prompts)) as pool:
            for prompt, found in zip(
                prompts, pool.map(lambda it: scores_for(smol, it), prompts), strict=True
            ):
                assert found == pytest.approx(models.scores(smol.model, prompt), abs=1e-3)

    def test_a_multiple_choice_task_of_lm_evaluation_harness(self, smol, tmp_path):
        import lm_eval

        questions = [
            ("The capital of France is", ["Paris", "a kind of cheese", "Berlin"], 0),
            ("Two plus two equals", ["five", "four", "a triangle"], 1),
            ("A spider has this many legs:", ["eight", "two", "forty"], 0),
            ("When water freezes it turns into", ["steam", "sand", "ice"], 2),
        ]
        rows = [
            dict(zip(("question", "choices", "answer"), each, strict=True)) for each in questions
        ]
        (tmp_path / "questions.json").write_text(json.dumps(rows))
        files = {
            "data_files": {"test": str(tmp_path / "questions.json")},
            "cache_dir": str(tmp_path),
        }
        task = {
            "task": "few",
            "dataset_path": "json",
            "dataset_kwargs": files,
            "test_split": "test",
            "output_type": "multiple_choice",
            "metric_list": [{"metric": "acc"}],
            "doc_to_text": "question",
            "doc_to_choice": "choices",
            "doc_to_target": "answer",
        }

        def evaluated(kind, **arguments):
            found = lm_eval.simple_evaluate(
                kind, arguments, tasks=[task], device="cpu", bootstrap_iters=0
            )
            answers = [
                each for sample in found["samples"]["few"] for each in sample["filtered_resps"]
            ]
            return found["results"]["few"]["acc,none"], *zip(*answers, strict=True)

        ours = evaluated(
            "local-completions", model=smol.model, base_url=f"{smol.url}/v1/completions"
        )
        theirs = evaluated("hf", pretrained=smol.model, dtype="float32")
        assert ours[0] == theirs[0] >= 0.5 and len(ours[1]) == 12
        assert ours[1] == pytest.approx(theirs[1], abs=1e-3) and ours[2] == theirs[2]

    def test_a_grammar_that_ends_before_min_tokens(self, smol):
        if ENGINE == "vllm":
            extra = {"min_tokens": 8, "structured_outputs": {"regex": "yes"}}
            assert complete(smol, extra, **STORY).choices[0].text == "yes"
        else:  # whose own sampler leaves no token either
            with pytest.raises(openai.APIError, match="Grammar"):
                complete(smol, {"min_tokens": 8, "regex": "yes"}, **STORY)
            assert complete(smol, {"regex": "yes"}, **STORY).choices[0].text == "yes"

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
        with pytest.raises(openai.BadRequestError, match="logprobs"):
            complete(smol, **STORY, logprobs=21)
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
    with pytest.raises(RuntimeError, match=r"does not support .*cpu_offload_gb"):
        serving(llama, "--cpu-offload-gb=1").__enter__()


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
