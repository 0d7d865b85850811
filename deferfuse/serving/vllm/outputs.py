"""A step's outcomes, as vLLM's scheduler takes them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate

import torch
from vllm.v1.outputs import (
    AsyncModelRunnerOutput,
    LogprobsLists,
    LogprobsTensors,
    ModelRunnerOutput,
)

from deferfuse.serving.steps import Step
from deferfuse.serving.texts import Chunk, Logprobs
from deferfuse.serving.vllm.requests import Request


@dataclass
class _WithFailures(ModelRunnerOutput):
    failed: set[str] = field(default_factory=set)  # for failures.py


def _of_prompt(scores: Sequence[Logprobs], count: int) -> LogprobsTensors:
    if not scores:
        return LogprobsTensors.empty_cpu(0, count + 1)
    tokens, values, ranks = map(torch.from_numpy, Logprobs.joined(scores))
    return LogprobsTensors(*(each[:, : count + 1].contiguous() for each in (tokens, values)), ranks)


class Output(AsyncModelRunnerOutput):
    def __init__(
        self, step: Step, requests: Mapping[str, Request], chunks: Sequence[Chunk], failed: set[str]
    ) -> None:
        self._step, self._requests, self._failed = step, requests, failed
        self._ended: dict[str, int] = {}  # the scored prompts, and how many logprobs each wants
        for (name, request), chunk in zip(requests.items(), chunks, strict=True):
            if request.prompt_logprobs is not None and chunk.end >= chunk.text.given:
                self._ended[name], request.prompt_logprobs = request.prompt_logprobs, None

    def get_output(self) -> ModelRunnerOutput:
        names, outcomes = list(self._requests), self._step.outcomes()
        tokens = [
            [] if name in self._failed else each.tokens
            for name, each in zip(names, outcomes, strict=True)
        ]
        places = {name: at for at, name in enumerate(names)}
        output = _WithFailures(names, places, tokens, failed=self._failed)
        if parts := [each.logprobs for each in outcomes if each.logprobs]:
            starts = [*accumulate((len(each.ranks) for each in parts), initial=0)]
            output.logprobs = LogprobsLists(*Logprobs.joined(parts), starts)
        for request, outcome in zip(self._requests.values(), outcomes, strict=True):
            if outcome.scores and len(outcome.scores.ranks):
                request.scores.append(outcome.scores)
        for name in self._ended.keys() - self._failed:
            scores, self._requests[name].scores = self._requests[name].scores, []
            output.prompt_logprobs_dict[name] = _of_prompt(scores, self._ended[name])
        return output
