"""A step's outcomes, as SGLang's scheduler takes them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from sglang.srt.layers.logits_processor import LogitsProcessorOutput
from sglang.srt.managers.utils import GenerationBatchResult

from deferfuse.serving.steps import Step
from deferfuse.serving.texts import MOST_LOGPROBS, Logprobs


def _filled(logprobs: Logprobs | None, count: int) -> Logprobs:
    """With rows of zeros after its own, which SGLang drops."""
    blank = np.zeros((count, 1 + MOST_LOGPROBS), np.int32)
    filled = Logprobs(blank, blank.astype(np.float32), blank[:, 0].copy())
    for target, part in zip(filled, logprobs or (), strict=False):
        target[tuple(map(slice, part.shape))] = part
    return filled


class Result(GenerationBatchResult):
    """It is empty until `synchronize`, which the scheduler calls after starting the next step."""

    def __init__(self, step: Step, batch: Any, most: int) -> None:
        """A decoding step may choose so many tokens for a request."""
        super().__init__(LogitsProcessorOutput(next_token_logits=None))
        self._step: Step | None = step
        self._tops = [each.logprob.top_logprobs_num for each in batch.reqs]
        self._is_nested = batch.forward_mode.is_decode() and not batch.spec_algorithm.is_none()
        self._stride = most if self._is_nested else 1
        self._wants_logprobs, self._scored = batch.return_logprob, []
        if batch.return_logprob and batch.forward_mode.is_extend():
            self._scored = np.subtract(batch.extend_lens, batch.extend_logprob_start_lens).tolist()
        # The scheduler hands these on to the next step, which does not read them.
        self.next_token_ids = torch.zeros(len(batch.reqs) * self._stride, dtype=torch.int64)

    def copy_to_cpu(self, *_: Any, **__: Any) -> None:
        self.copy_done: Result | None = self

    def synchronize(self) -> None:
        step, self._step, self.copy_done = self._step, None, None
        if step is None:
            return
        outcomes = step.outcomes()
        padded = [each.tokens + [0] * (self._stride - len(each.tokens)) for each in outcomes]
        self.next_token_ids = torch.tensor(padded).flatten()
        if self._is_nested:
            self.accept_lens = torch.tensor([len(each.tokens) for each in outcomes])
        if self._wants_logprobs:
            self._describe_tokens([_filled(each.logprobs, self._stride) for each in outcomes])
        if self._scored:
            pairs = zip(outcomes, self._scored, strict=True)
            self._describe_prompts([_filled(each.scores, max(count, 0)) for each, count in pairs])

    def _likeliest(self, parts: Sequence[Logprobs]) -> list[list[Any]]:
        """The values and the tokens, each by request and by row."""
        pairs = list(zip(parts, self._tops, strict=True))
        return [[each[at][:, 1 : top + 1].tolist() for each, top in pairs] for at in (1, 0)]

    def _describe_tokens(self, parts: Sequence[Logprobs]) -> None:
        own, output = (
            torch.tensor(np.stack([each.values[:, 0] for each in parts])),
            self.logits_output,
        )
        output.next_token_logprobs = own if self._is_nested else own[:, 0]
        output.next_token_top_logprobs_val, output.next_token_top_logprobs_idx = (
            [row for rows in each for row in rows] for each in self._likeliest(parts)
        )

    def _describe_prompts(self, parts: Sequence[Logprobs]) -> None:
        output = self.logits_output
        output.input_token_logprobs = torch.tensor(Logprobs.joined(parts).values[:, 0])
        output.input_top_logprobs_val, output.input_top_logprobs_idx = self._likeliest(parts)
