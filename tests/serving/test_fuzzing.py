"""Seeded requests with odd values in every field of the server's API, beside a plain one.

FUZZ_SEED chooses other requests.
"""

import contextlib
import json
import os
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.serving import fields
from tests.serving.clients import (
    ENGINE,
    SMALL_STEPS,
    assert_steady,
    models,
    post,
    serving,
    tokens_for,
)

pytestmark = pytest.mark.long
NUMBERS = [
    -1,
    0,
    1,
    2,
    20,
    255,
    49152,
    2**31,
    2**63,
    2**70,
    -(2**63),
    0.5,
    1e-300,
    1e300,
    float("nan"),
]
WORDS = ["", "a", "1", "\0", "\ud800", "(", "a" * 3000]
VALUES = [
    *(None, True, False, [], {}, [[]], [None], [0] * 3000, *NUMBERS, *WORDS),
    *([each] for each in (*NUMBERS, *WORDS[:3], [1, 2], [2**63], {"a": 1})),
    *({key: each} for key in ("5", "-1", str(2**63), "a") for each in (1e30, -100, None, "a")),
    *({"regex": "a+"}, {"choice": ["a", ""]}, {"type": "json_object"}, {"id": "a"}, "{}"),
]
GREEDY = {"temperature": 0, "max_tokens": 3}
BODIES = {
    "/v1/completions": {"prompt": [5, 6, 7] * 13, **GREEDY},
    "/v1/chat/completions": {"messages": [{"role": "user", "content": "Hi"}], **GREEDY},
    "/generate": {"input_ids": [5, 6, 7] * 13, "sampling_params": {"max_new_tokens": 3}},
}
# Beside these, other fields begin to matter.
COMPANIONS = {
    "/v1/completions": {
        "echo": True,
        "logprobs": 1,
        "min_tokens": 2,
        "temperature": 1,
        "stream": True,
    },
    "/v1/chat/completions": {
        "logprobs": True,
        "top_logprobs": 2,
        "min_tokens": 2,
        "temperature": 1,
    },
    "/generate": {"return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": 2},
    "sampling_params": {"min_new_tokens": 2, "temperature": 0, "frequency_penalty": 1},
}


def values_for(kind, draws):
    """Mostly of the field's own type, since the others seldom get far."""
    import pydantic

    fitting = []
    with contextlib.suppress(pydantic.PydanticUserError, NameError):
        adapter = pydantic.TypeAdapter(kind)
        for value in VALUES:
            with contextlib.suppress(ValueError):
                adapter.validate_python(value, strict=True)
                fitting.append(value)
    return draws.sample(fitting, min(len(fitting), 7)) + draws.sample(VALUES, 3)


def requests_of(model, seed):
    draws, listed = random.Random(seed), fields.of(ENGINE)
    for place in sorted(listed.keys() & COMPANIONS.keys()):
        route = place if place in BODIES else "/generate"
        for name, kind in listed[place].items():
            for value in values_for(kind, draws):
                changes = {
                    key: each for key, each in COMPANIONS[place].items() if draws.random() < 0.6
                }
                changes[name], body = value, BODIES[route]
                if place == "sampling_params":
                    changes = {"sampling_params": body["sampling_params"] | changes}
                yield route, body | {"model": model} | changes


def test_no_request_ends_the_server_or_changes_anothers_tokens(tmp_path):
    model, seed = models.tiny("llama", tmp_path), int(os.environ.get("FUZZ_SEED", 0))
    prompt, is_done = [5, 6, 7] * 13, threading.Event()
    expected = models.greedy(model, prompt, 30)

    def watch():
        answers = []
        while not is_done.is_set():
            answers.append(tokens_for(server, prompt, 30))
        return answers

    def status_of(route, body):
        try:
            content = {"content": json.dumps(body), "headers": {"content-type": "application/json"}}
            status = post(server, route, **content).status_code
        except Exception as error:
            status = repr(error)
        if not isinstance(status, int) or status >= 500:
            assert tokens_for(server, prompt, 2) == expected[:2], f"{route} {body!r:.900}: {status}"
            assert "Timeout" not in str(status), f"{route} {body!r:.900}: {status}"
        return status

    with serving(model, *SMALL_STEPS) as server, ThreadPoolExecutor(5) as pool:
        watcher = pool.submit(watch)
        try:
            statuses = list(pool.map(lambda each: status_of(*each), requests_of(model, seed)))
        finally:
            is_done.set()
        assert len(watcher.result()) > 5 and all(each == expected for each in watcher.result())
        assert min(statuses.count(200), statuses.count(400)) > len(statuses) / 5
        assert_steady(server)
