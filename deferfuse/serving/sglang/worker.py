"""One rank of SGLang. Its scheduler, its radix cache and its models are SGLang's own.

The scheduler keeps its books in tensors whose sizes change at every step. So it is told that its
device is the CPU, and only the weights and the KV cache are on the real one.
"""

import logging
import random
from typing import Any

import torch
from sglang.srt.layers.attention.base_attn_backend import AttentionBackend
from sglang.srt.layers.logits_processor import LogitsProcessor, LogitsProcessorOutput
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.managers.tp_worker import TpModelWorker
from sglang.srt.managers.utils import GenerationBatchResult
from sglang.srt.model_executor.forward_batch_info import (
    CaptureHiddenMode,
    ForwardBatch,
    ForwardMode,
)
from sglang.srt.model_executor.forward_context import ForwardContext, forward_context
from sglang.srt.model_executor.model_runner import ModelRunner
from sglang.srt.runtime_context import get_parallel, get_schedule
from torch import Tensor

from deferfuse.frontends.device import registration
from deferfuse.ops.serving.sampling import Rules
from deferfuse.serving import sizing
from deferfuse.serving.refusals import refuse
from deferfuse.serving.sglang import refusals
from deferfuse.serving.sglang.requests import chunks_of
from deferfuse.serving.steps import Batch, Logprobs, Steps, new_cache

logger = logging.getLogger("sglang.deferfuse")


def _limits(model: Any, sequences: int) -> sizing.Limits:
    schedule = get_schedule()
    tokens = schedule.chunked_prefill_size
    if not tokens or tokens < 0:
        tokens = max(schedule.max_prefill_tokens, model.context_len)
    sizes = model.context_len, schedule.page_size, model.vocab_size
    return sizing.Limits(max(tokens, sequences), sequences, *sizes)


def cache_bytes(configurator: Any, *_: Any, **__: Any) -> int:
    """The least of every rank's."""
    model, schedule, parallel = configurator.model_config, get_schedule(), get_parallel()
    numbers = (
        2 * model.num_hidden_layers * model.get_num_kv_heads(parallel.tp_size) * model.head_dim
    )
    limits, sizes = (
        _limits(model, schedule.max_running_requests),
        (numbers * model.dtype.itemsize, model.hidden_size),
    )
    registration.synchronize()
    size = torch.tensor(sizing.cache_bytes(limits, *sizes, schedule.mem_fraction_static))
    torch.distributed.all_reduce(
        size, torch.distributed.ReduceOp.MIN, parallel.world_group.cpu_group
    )
    return int(size)


class _PagedAttention(AttentionBackend):
    batch: Batch

    def __init__(self, caches: dict[int, Tensor], pool: Any) -> None:
        super().__init__()
        self._caches, self.token_to_kv_pool = caches, pool

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        layer: Any,
        _: Any,
        save: bool = True,
        **others: Any,
    ) -> Tensor:
        refuse(
            {
                "layers that share a KV cache": key is None or not save,
                "values of another width than the keys": layer.qk_head_dim != layer.v_head_dim,
                "attention that is not causal": layer.attn_type.value != "decoder",
                **{f"attention with {name}": each is not None for name, each in others.items()},
            }
        )
        heads = query.reshape(len(query), -1, layer.qk_head_dim), key, value
        # SGLang's window leaves out the token itself.
        window = layer.sliding_window_size + 1 if (layer.sliding_window_size or 0) > 0 else None
        cache, scale = self._caches[layer.layer_id], float(layer.scaling)
        return self.batch.attend(heads, cache, scale, window, layer.logit_cap).flatten(1)


class Runner(ModelRunner):
    def load_model(self) -> None:
        refusals.check_model(self.model_config)
        super().load_model()

    def alloc_memory_pool(self, *arguments: Any, **keywords: Any) -> None:
        self.device = "cpu"
        super().alloc_memory_pool(*arguments, **keywords)

    def init_attention_backends(self) -> None:
        refuse({"state-space and hybrid models": self.req_to_token_pool.holds_state_slots})
        pages = self.max_total_num_tokens // self.page_size + 1  # the first is never given out
        layers = [each for each in self.model.modules() if isinstance(each, RadixAttention)]
        caches = {
            each.layer_id: new_cache(
                pages, self.page_size, each.tp_k_head_num, each.qk_head_dim, self.dtype
            )
            for each in layers
        }
        self.attn_backend = _PagedAttention(caches, self.token_to_kv_pool)
        self.prefill_attention_backend_str = self.decode_attention_backend_str = "torch_native"
        for each in self.model.modules():
            if isinstance(each, LogitsProcessor):
                each.register_forward_pre_hook(self._keep_last_rows)

    def _keep_last_rows(self, _: Any, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        rows = self.attn_backend.batch.last_rows
        return *(each.index_select(0, rows) for each in arguments[:2]), *arguments[2:]

    def _logits(self, batch: Batch) -> Tensor:
        """To the model, every step decodes one token for each of many sequences."""
        self.attn_backend.batch, count = batch, len(batch.tokens)
        described = ForwardBatch(
            forward_mode=ForwardMode.DECODE,
            batch_size=count,
            input_ids=batch.tokens,
            positions=batch.positions,
            capture_hidden_mode=CaptureHiddenMode.NULL,
            seq_lens_sum=count,
            **dict.fromkeys(("req_pool_indices", "seq_lens", "out_cache_loc")),
        )
        context = ForwardContext(attn_backend=self.attn_backend)
        with self.model_context(), forward_context(context, forward_batch=described):
            logits: Tensor = self.model(batch.tokens, batch.positions, described).next_token_logits
        return logits

    def init_cuda_graphs(self, *_: Any, **__: Any) -> None:
        self.prefill_cuda_graph_runner = self.decode_cuda_graph_runner = None
        limits = _limits(self.model_config, self.max_running_requests)
        self.steps = Steps(self._logits, limits, Rules.JOINT_LIMITS | Rules.PROCESSED_LOGPROBS)
        self.steps.warm_up(logger.info)


def _described(logprobs: Logprobs | None, requests: Any) -> LogitsProcessorOutput:
    output = LogitsProcessorOutput(next_token_logits=None)
    if logprobs is not None:
        values, tokens = torch.from_numpy(logprobs.values), torch.from_numpy(logprobs.tokens)
        counts = [each.logprob.top_logprobs_num for each in requests]
        output.next_token_logprobs = values[:, 0]
        output.next_token_top_logprobs_val, output.next_token_top_logprobs_idx = (
            [row[1 : count + 1] for row, count in zip(table, counts, strict=True)]
            for table in (values, tokens)
        )
    return output


class Worker(TpModelWorker):
    def alloc_memory_pool(self, *arguments: Any, **keywords: Any) -> None:
        super().alloc_memory_pool(*arguments, **keywords)
        self.device, self._draws = self.model_runner.device, random.Random(self.random_seed)

    def forward_batch_generation(self, batch: Any, *_: Any, **__: Any) -> GenerationBatchResult:
        steps = self.model_runner.steps
        chunks = chunks_of(batch, steps.limits.page, steps.limits.vocabulary, self._draws)
        tokens, logprobs = steps.run(chunks)
        return GenerationBatchResult(
            logits_output=_described(logprobs, batch.reqs), next_token_ids=torch.tensor(tokens)
        )
