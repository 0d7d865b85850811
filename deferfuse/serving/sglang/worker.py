"""One rank of SGLang. Its scheduler, its radix cache and its models are SGLang's own.

The scheduler keeps its books in tensors whose sizes change at every step. So it is told that its
device is the CPU, and only the weights and the KV cache are on the real one.
"""

import contextlib
import logging
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from sglang.srt.layers.attention.base_attn_backend import AttentionBackend
from sglang.srt.layers.logits_processor import LogitsProcessor
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.managers.tp_worker import TpModelWorker
from sglang.srt.model_executor.forward_batch_info import (
    CaptureHiddenMode,
    ForwardBatch,
    ForwardMode,
)
from sglang.srt.model_executor.forward_context import ForwardContext, forward_context
from sglang.srt.model_executor.model_runner import ModelRunner
from sglang.srt.runtime_context import get_parallel, get_schedule, get_spec
from torch import Tensor

from deferfuse.frontends.device import registration
from deferfuse.ops.serving.sampling import Rules
from deferfuse.serving import sizing
from deferfuse.serving.batches import Batch
from deferfuse.serving.caches import Cache
from deferfuse.serving.refusals import refuse
from deferfuse.serving.sglang import refusals
from deferfuse.serving.sglang.adapters import Loader
from deferfuse.serving.sglang.outputs import Result
from deferfuse.serving.sglang.requests import Requests
from deferfuse.serving.steps import Steps

logger = logging.getLogger("sglang.deferfuse")


def _limits(model: Any, sequences: int) -> sizing.Limits:
    schedule = get_schedule()
    tokens = schedule.chunked_prefill_size
    if not tokens or tokens < 0:
        tokens = max(schedule.max_prefill_tokens, model.context_len)
    sizes, guessing = (model.context_len, schedule.page_size, model.vocab_size), get_spec()
    drafts = guessing.speculative_num_draft_tokens - 1 if guessing.speculative_algorithm else 0
    return sizing.Limits(max(tokens, sequences), sequences, *sizes, drafts)


def cache_bytes(configurator: Any, *_: Any, **__: Any) -> int:
    """The least of every rank's."""
    model, schedule, parallel = configurator.model_config, get_schedule(), get_parallel()
    numbers = (
        2 * model.num_hidden_layers * model.get_num_kv_heads(parallel.tp_size) * model.head_dim
    )
    limits, sizes = (
        _limits(model, schedule.max_running_requests),
        (numbers * configurator.kv_cache_dtype.itemsize, model.hidden_size),
    )
    registration.synchronize()
    size = torch.tensor(sizing.cache_bytes(limits, *sizes, schedule.mem_fraction_static))
    torch.distributed.all_reduce(
        size, torch.distributed.ReduceOp.MIN, parallel.world_group.cpu_group
    )
    return int(size)


class _PagedAttention(AttentionBackend):
    batch: Batch

    def __init__(self, caches: dict[int, Cache], pool: Any) -> None:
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
                "xai_temperature_len": layer.xai_temperature_len > 0,
                f"pos_encoding_mode={layer.pos_encoding_mode}": layer.pos_encoding_mode != "NONE",
                "a window that starts with the text": layer.window_anchor_at_start,
                **{f"attention with {name}": each is not None for name, each in others.items()},
            }
        )
        heads = query.reshape(len(query), -1, layer.qk_head_dim), key, value
        # SGLang's window leaves out the token itself.
        window = layer.sliding_window_size + 1 if (layer.sliding_window_size or 0) > 0 else None
        cache, scale = self._caches[layer.layer_id], float(layer.scaling)
        return cache.attend(self.batch, heads, scale, window, layer.logit_cap).flatten(1)


class _Unfinished(NamedTuple):
    hidden: Tensor

    @property
    def next_token_logits(self) -> None:
        refuse({"models that change their own logits": True})


class Runner(ModelRunner):
    adapter_loader: Loader | None = None

    def load_model(self) -> None:
        refusals.check_model(self.model_config)
        super().load_model()

    def init_lora_manager(self) -> None:
        super().init_lora_manager()
        self.adapter_loader = Loader(self.lora_manager)

    def load_lora_adapter(self, lora_ref: Any) -> Any:
        return self._tried(lora_ref, super().load_lora_adapter(lora_ref))

    def load_lora_adapter_from_tensors(self, lora_ref: Any, *others: Any, **keywords: Any) -> Any:
        result = super().load_lora_adapter_from_tensors(lora_ref, *others, **keywords)
        return self._tried(lora_ref, result)

    def _tried(self, lora_ref: Any, result: Any) -> Any:
        """An adapter that does not fit the model would end the server at its first request."""
        try:
            if result.success and self.adapter_loader:
                self.adapter_loader.slots_for([lora_ref.lora_id])
        except Exception as error:
            self.unload_lora_adapter(lora_ref)
            return self.lora_manager.create_lora_update_result(False, str(error))
        return result

    def alloc_memory_pool(self, *arguments: Any, **keywords: Any) -> None:
        self.device, self.forward_stream = "cpu", torch.cpu.Stream()
        super().alloc_memory_pool(*arguments, **keywords)

    def init_attention_backends(self) -> None:
        refuse({"state-space and hybrid models": self.req_to_token_pool.holds_state_slots})
        # The first page is never given out.
        pages = self.max_total_num_tokens // self.page_size + 1, self.page_size
        caches = {
            each.layer_id: Cache(
                pages,
                (each.tp_k_head_num, each.qk_head_dim),
                self.kv_cache_dtype,
                (each.k_scale_float or 1, each.v_scale_float or 1),
            )
            for each in self.model.modules()
            if isinstance(each, RadixAttention)
        }
        self.attn_backend = _PagedAttention(caches, self.token_to_kv_pool)
        self.prefill_attention_backend_str = self.decode_attention_backend_str = "torch_native"
        for each in self.model.modules():
            if isinstance(each, LogitsProcessor):
                each.forward = partial(self._stop_before_head, each.forward)

    def _stop_before_head(
        self, forward: Any, tokens: Tensor, hidden: Tensor, weights: Any, *_: Any, **__: Any
    ) -> Any:
        """A model's `forward` ends with this call, which only some of its rows are to make."""
        self._last_layer = forward, weights
        return _Unfinished(hidden)

    @contextlib.contextmanager
    def _decoding(self, tokens: Tensor, positions: Tensor) -> Iterator[ForwardBatch]:
        """To the model, every step decodes one token for each of many sequences."""
        described = ForwardBatch(
            forward_mode=ForwardMode.DECODE,
            batch_size=len(tokens),
            input_ids=tokens,
            positions=positions,
            capture_hidden_mode=CaptureHiddenMode.NULL,
            seq_lens_sum=len(tokens),
            **dict.fromkeys(("req_pool_indices", "seq_lens", "out_cache_loc")),
        )
        context = ForwardContext(attn_backend=self.attn_backend)
        with self.model_context(), forward_context(context, forward_batch=described):
            yield described

    def _body(self, batch: Batch) -> Tensor:
        self.attn_backend.batch = batch
        with self._decoding(batch.tokens, batch.positions) as described:
            hidden: Tensor = self.model(batch.tokens, batch.positions, described).hidden
        return hidden

    def _head(self, hidden: Tensor) -> Tensor:
        (forward, weights), unread = self._last_layer, hidden.new_zeros(len(hidden)).int()
        with self._decoding(unread, unread) as described:
            logits: Tensor = forward(unread, hidden, weights, described).next_token_logits
        return logits

    def init_cuda_graphs(self, *_: Any, **__: Any) -> None:
        self.prefill_cuda_graph_runner = self.decode_cuda_graph_runner = None
        limits = _limits(self.model_config, self.max_running_requests)
        adapters = self.adapter_loader.adapters if self.adapter_loader else None
        self.steps = Steps(self._body, self._head, limits, Rules.SGLANG, adapters)
        self.steps.warm_up(logger.info)


class Worker(TpModelWorker):
    def alloc_memory_pool(self, *arguments: Any, **keywords: Any) -> None:
        super().alloc_memory_pool(*arguments, **keywords)
        self.device, self._requests = self.model_runner.device, Requests(self.random_seed)

    def forward_batch_generation(self, batch: Any, *_: Any, **__: Any) -> Result:
        steps, loader = self.model_runner.steps, self.model_runner.adapter_loader
        slots = loader.slots_for([each.lora_id for each in batch.reqs]) if loader else None
        chunks = self._requests.chunks(batch, steps.limits, slots)
        result = Result(steps.start(chunks), batch, steps.limits.drafts + 1)
        if not get_schedule().launches_before_result:
            result.synchronize()
        return result
