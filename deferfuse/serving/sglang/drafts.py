"""SGLang's speculative decoding by n-grams. A step makes its own drafts, and verifies them."""

from typing import Any

import torch
from sglang.srt.arg_groups.overrides import declare_resolution
from sglang.srt.speculative.base_spec_worker import BaseSpecWorker
from sglang.srt.speculative.ngram_info import NgramVerifyInput
from torch import Tensor

_USUAL_TOKENS = 12


def resolve_options(server_args: Any) -> None:
    """The drafts are one chain."""
    count = server_args.speculative_num_draft_tokens or _USUAL_TOKENS
    sizes = {"speculative_num_draft_tokens": count, "speculative_num_steps": count - 1}
    declare_resolution(
        server_args, __name__, enable_mixed_chunk=False, speculative_eagle_topk=1, **sizes
    )


def assign_places(
    rows: Tensor, table: Tensor, starts: Tensor, ends: Tensor, places: Tensor, _: int
) -> None:
    """In the scheduler's table, which is on the host."""
    for row, start, own in zip(rows, starts, places.split((ends - starts).tolist()), strict=True):
        table[row, start : start + len(own)] = own


class Worker(BaseSpecWorker):
    _draft_worker = None

    def __init__(self, target_worker: Any, **_: Any) -> None:
        super().__init__()
        self._target_worker, self.model_runner = target_worker, target_worker.model_runner

    def forward_batch_generation(self, batch: Any, **_: Any) -> Any:
        result = self.target_worker.forward_batch_generation(batch)
        count, rows = self.model_runner.steps.limits.drafts + 1, len(batch.reqs)
        result.speculative_num_draft_tokens = count
        result.new_seq_lens = batch.seq_lens + (
            0 if result.accept_lens is None else result.accept_lens
        )
        # The scheduler filters and merges this along with its batch.
        result.next_draft_input = NgramVerifyInput(
            draft_token_num=count,
            new_seq_lens=result.new_seq_lens,
            accept_tokens=torch.zeros(rows * count),
            accept_lens=torch.ones(rows),
        )
        return result
