"""Serving on the device against Hugging Face on the CPU: `make bench-serving`.

All the requests arrive at once. The contenders take turns, and a server is stopped between its
turns. Each round has new prompts, so that no prefix is cached.
"""

import argparse
import contextlib
import random
import signal
import statistics
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import openai
import torch
import transformers

from bench import report, servers
from bench.targets import Verdict


class Request(NamedTuple):
    prompt: list[int]
    count: int  # of the tokens to make


def requests_for(round_number: int, options: argparse.Namespace, vocabulary: int) -> list[Request]:
    lengths, tokens = random.Random(0), random.Random(round_number)
    return [
        Request(
            [tokens.randrange(3, vocabulary) for _ in range(lengths.randint(8, options.longest))],
            lengths.randint(4, options.longest // 2),
        )
        for _ in range(options.requests)
    ]


# Each contender gives the time of each request's first token.


def one_by_one(model: Any, requests: list[Request]) -> list[float]:
    firsts: dict[int, float] = {}
    for number, (prompt, count) in enumerate(requests):

        def note(_: Any, scores: torch.Tensor, number: int = number) -> torch.Tensor:
            firsts.setdefault(number, time.perf_counter())
            return scores

        made = model.generate(torch.tensor([prompt]), max_new_tokens=count, logits_processor=[note])
        assert made.shape[1] == len(prompt) + count
    return list(firsts.values())


def in_a_batch(model: Any, requests: list[Request]) -> list[float]:
    """What `generate_batch` does, but with a count for each request. Its cache is ample."""
    sizes = transformers.ContinuousBatchingConfig(num_blocks=64, max_batch_tokens=256)
    with model.continuous_batching_context_manager(continuous_batching_config=sizes) as manager:
        for prompt, count in requests:
            manager.add_request(prompt, max_new_tokens=count, record_timestamps=True)
        results = [manager.get_result(timeout=600) for _ in requests]
    assert sum(len(each.generated_tokens) for each in results) == sum(e.count for e in requests)
    return [each.timestamps[0] for each in results]


def served(server: servers.Server, requests: list[Request]) -> list[float]:
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none")
    settings: Any = {"temperature": 0, "stream": True, "extra_body": {"ignore_eos": True}}

    def ask(request: Request) -> float:
        stream = client.completions.create(
            model=server.model,
            prompt=request.prompt,
            max_tokens=request.count,
            stream_options={"include_usage": True},
            **settings,
        )
        events = [(time.perf_counter(), each) for each in stream]
        assert events[-1][1].usage.completion_tokens == request.count
        return events[0][0]

    server.signal(signal.SIGCONT)
    with ThreadPoolExecutor(len(requests)) as pool:
        firsts = list(pool.map(ask, requests))
    server.signal(signal.SIGSTOP)
    return firsts


@contextlib.contextmanager
def timed(seconds: list[float]) -> Iterator[None]:
    start = time.perf_counter()
    yield
    seconds.append(time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=servers.MODELS["smol"])
    parser.add_argument("--engines", nargs="+", default=["vllm", "sglang"])
    for name, default in {"requests": 32, "longest": 128, "rounds": 3, "starts": 2}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options, passed_on = parser.parse_known_args()
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    model.generation_config.update(eos_token_id=-1, pad_token_id=0, do_sample=False)
    contenders = {
        "generate": partial(one_by_one, model),
        "generate_batch": partial(in_a_batch, model),
    }
    rounds: dict[str, list[tuple[float, float]]] = {}
    starts: dict[str, list[float]] = {each: [] for each in options.engines}
    with contextlib.ExitStack() as stack:
        for engine in options.engines:
            command = engine, options.model, "--dtype=float32", *passed_on
            for _ in range(options.starts - 1):
                with timed(starts[engine]), servers.serving(*command) as server:
                    server.signal(signal.SIGKILL)
            with timed(starts[engine]):
                server = stack.enter_context(servers.serving(*command))
            server.signal(signal.SIGSTOP)
            contenders[engine] = partial(served, server)
        for run in contenders.values():
            run(requests_for(-1, options, model.config.vocab_size)[:2])
        for number in range(options.rounds):
            requests = requests_for(number + 2, options, model.config.vocab_size)
            for name, run in contenders.items():
                start = time.perf_counter()
                first = statistics.median(run(requests)) - start
                rate = sum(each.count for each in requests) / (time.perf_counter() - start)
                rounds.setdefault(name, []).append((rate, first))
    rates = {name: statistics.median(rate for rate, _ in each) for name, each in rounds.items()}
    print(report.heading(("Contender", "Tokens a second", "Median seconds to the first")))
    for name, each in rounds.items():
        first = statistics.median(first for _, first in each)
        print(report.row([name, f"{rates[name]:.1f}", f"{first:.2f}"]))
    for engine, seconds in starts.items():
        print(f"\n{engine} started in {' and '.join(f'{each:.0f} s' for each in seconds)}.")
    targets = ("vllm", "generate", 3), ("vllm", "generate_batch", 1), ("sglang", "vllm", 0.7)
    verdicts = [
        Verdict(f"{name} against {other}", rates[name] / rates[other], at_least=least)
        for name, other, least in targets
        if {name, other} <= rates.keys()
    ]
    print("\n" + report.verdict_table(verdicts))


if __name__ == "__main__":
    main()
