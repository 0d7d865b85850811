"""What the tests of the servers share. Importing it skips a module that cannot start one.

The ranks listen on every interface, so these run in a network that has only loopback.
"""

import importlib.util
import socket
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import pytest

from bench import servers

ENGINE = next(filter(importlib.util.find_spec, ("vllm", "sglang")), None)
IS_ALONE = [name for _, name in socket.if_nameindex()] == ["lo"]
if ENGINE is None or not IS_ALONE:
    pytest.skip("run `make vllm` or `make sglang`", allow_module_level=True)

import httpx  # noqa: E402
import openai  # noqa: E402

from tests.serving import models  # noqa: E402

SMALL_STEPS = {
    "vllm": ["--max-num-batched-tokens=32", "--max-num-seqs=16"],
    "sglang": ["--chunked-prefill-size=32", "--max-running-requests=16"],
}[ENGINE]
TWO_RANKS = "--tensor-parallel-size=2"


@cache
def client_of(url):
    return openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0)


def complete(server, extra=None, **options):
    create = client_of(server.url).completions.create
    return create(extra_body=extra, **{"model": server.model, "temperature": 0} | options)


def post(server, route, body=None, **options):
    """Without a body, it gets."""
    method = "GET" if body is None and not options else "POST"
    return httpx.request(method, server.url + route, json=body, timeout=120, **options)


def tokens_for(server, prompt, count, **extra):
    extra = {"ignore_eos": True, "return_token_ids": True, **extra}
    return complete(server, extra, prompt=prompt, max_tokens=count).choices[0].token_ids


def assert_matches_the_cpu(server, requests=None):
    requests = requests or models.mixed_requests()
    with ThreadPoolExecutor(len(requests)) as pool:
        found = list(pool.map(lambda each: tokens_for(server, *each), requests))
    assert found == [models.greedy(server.model, *each) for each in requests]
    assert_steady(server)


def assert_steady(server):
    assert "Compiling step 1 of" in server.log and "not one launch" not in server.log
    assert "Python will run at every step" not in server.log and "FallbackWarning" not in server.log


def scores_for(server, prompt, **options):
    settings = {"prompt": prompt, "max_tokens": 1, "echo": True, "logprobs": 2}
    return complete(server, **settings | options).choices[0].logprobs.token_logprobs[1:-1]


def serving(model, *options, **variables):
    return servers.serving(ENGINE, model, "--dtype=float32", *options, **variables)
