"""One rank of vLLM. The scheduler, the models and their layers are vLLM's own."""

from datetime import timedelta
from typing import Any

import torch
from torch import Tensor
from vllm.config import get_layers_from_vllm_config, set_current_vllm_config
from vllm.distributed import ensure_model_parallel_initialized, init_distributed_environment
from vllm.forward_context import set_forward_context
from vllm.logger import init_logger
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.model_loader import get_model
from vllm.utils.torch_utils import set_random_seed
from vllm.v1.outputs import EMPTY_MODEL_RUNNER_OUTPUT, DraftTokenIds
from vllm.v1.worker.worker_base import CompilationTimes, WorkerBase

from deferfuse import config
from deferfuse.compat import patches
from deferfuse.compat.engine_layers import cache_scales_of
from deferfuse.frontends.device import registration
from deferfuse.serving import processes, sizing
from deferfuse.serving.batches import Batch
from deferfuse.serving.caches import Cache
from deferfuse.serving.refusals import refuse
from deferfuse.serving.steps import Steps
from deferfuse.serving.vllm import experts, quantized
from deferfuse.serving.vllm.adapters import Loader
from deferfuse.serving.vllm.outputs import Output
from deferfuse.serving.vllm.refusals import FLOAT8_CACHES
from deferfuse.serving.vllm.requests import Requests

_WITHOUT_QUEUE = {"use_message_queue_broadcaster": False}
logger = init_logger("vllm.deferfuse")
experts.register()
quantized.register()
patches.VLLM_GROUPS.wrap(lambda make, *given, **named: make(*given, **named | _WITHOUT_QUEUE))


class Worker(WorkerBase):
    def init_device(self) -> None:
        processes.take_chip(self.local_rank)
        self.device, parallel = torch.device(config.DEVICE_NAME), self.parallel_config
        seconds = parallel.distributed_timeout_seconds
        init_distributed_environment(
            *(parallel.world_size, self.rank, self.distributed_init_method, self.local_rank),
            config.BACKEND_NAME,
            timedelta(seconds=seconds) if seconds else None,
        )
        ensure_model_parallel_initialized(parallel.tensor_parallel_size, 1)
        set_random_seed(self.model_config.seed)
        self._requests = Requests(self.model_config.seed)

    def load_model(self, *, load_dummy_weights: bool = False) -> None:
        with set_current_vllm_config(self.vllm_config):
            self._model = get_model(vllm_config=self.vllm_config)
            self._loader: Any = self.lora_config and Loader(self._model, self.vllm_config)
        self._layers = get_layers_from_vllm_config(self.vllm_config, Attention)
        is_uneven = any(each.head_size != each.head_size_v for each in self._layers.values())
        refuse({"values of another width than the keys": is_uneven})
        registration.synchronize()

    def get_model(self) -> torch.nn.Module:
        model: torch.nn.Module = self._model
        return model

    def get_supported_tasks(self) -> tuple[str, ...]:
        return ("generate",)

    def get_kv_cache_spec(self) -> dict[str, Any]:
        return {
            name: each.get_kv_cache_spec(self.vllm_config) for name, each in self._layers.items()
        }

    def _limits(self) -> sizing.Limits:
        scheduler = self.scheduler_config
        sizes = self.model_config.max_model_len, self.cache_config.block_size, self.vocab_size
        counts = scheduler.max_num_batched_tokens, scheduler.max_num_seqs
        return sizing.Limits(*counts, *sizes, self.vllm_config.num_speculative_tokens)

    def _stored(self, layer: Any) -> torch.dtype:
        dtype: torch.dtype = FLOAT8_CACHES.get(layer.kv_cache_dtype, self.model_config.dtype)
        return dtype

    def determine_available_memory(self) -> int:
        if chosen := self.cache_config.kv_cache_memory_bytes:
            return int(chosen)
        token = sum(
            2 * each.num_kv_heads * each.head_size * self._stored(each).itemsize
            for each in self._layers.values()
        )
        sizes = token, self.model_config.get_hidden_size()
        return sizing.cache_bytes(self._limits(), *sizes, self.cache_config.gpu_memory_utilization)

    def update_max_model_len(self, max_model_len: int) -> None:
        self.model_config.max_model_len = max_model_len

    def initialize_from_config(self, kv_cache_config: Any) -> None:
        refuse({"several groups of KV caches": len(kv_cache_config.kv_cache_groups) != 1})
        [group] = kv_cache_config.kv_cache_groups
        self.cache_config.block_size = group.kv_cache_spec.block_size
        pages = kv_cache_config.num_blocks, self.cache_config.block_size
        for layer in self._layers.values():
            heads, scales = (
                (layer.num_kv_heads, layer.head_size),
                cache_scales_of(layer),
            )
            layer.impl.cache = Cache(pages, heads, self._stored(layer), scales)
        adapters = self._loader and self._loader.adapters
        self.steps = Steps(
            self._body, self._model.compute_logits, self._limits(), adapters=adapters
        )

    def _body(self, batch: Batch) -> Tensor:
        with set_forward_context(batch, self.vllm_config, num_tokens=len(batch.tokens)):
            hidden: Tensor = self._model(input_ids=batch.tokens, positions=batch.positions)
        return hidden

    def compile_or_warm_up_model(self) -> Any:
        with set_current_vllm_config(self.vllm_config):
            return CompilationTimes(self.steps.warm_up(logger.info), 0.0)

    def execute_model(self, scheduler_output: Any) -> Any:
        """The step waits for its grammars, since it samples in the same launch."""
        self._scheduled = scheduler_output
        self._requests.follow(scheduler_output)
        return None if scheduler_output.num_scheduled_tokens else EMPTY_MODEL_RUNNER_OUTPUT

    def sample_tokens(self, grammar_output: Any) -> Any:
        requests = {name: self._requests[name] for name in self._scheduled.num_scheduled_tokens}
        slots, failed = self._loader.slots_for(requests) if self._loader else ({}, set())
        chunks = self._requests.chunks(self._scheduled, grammar_output, slots)
        output = Output(self.steps.start(chunks), requests, chunks, failed)
        return output if self.scheduler_config.async_scheduling else output.get_output()

    def take_draft_token_ids(self) -> DraftTokenIds:
        own, names = self.speculative_config, list(self._scheduled.num_scheduled_tokens)
        lengths, most = (
            (own.prompt_lookup_min, own.prompt_lookup_max),
            self._scheduled.num_spec_tokens_to_schedule,
        )
        texts, longest = (self._requests[each].text for each in names), self.steps.limits.length
        drafts = [each.drafts(*lengths, min(most, longest - len(each.tokens))) for each in texts]
        return DraftTokenIds(names, drafts)

    def add_lora(self, lora_request: Any) -> bool:
        return bool(self._loader.add(lora_request))

    def remove_lora(self, lora_id: int) -> bool:
        return bool(self._loader.manager.remove_adapter(lora_id))

    def pin_lora(self, lora_id: int) -> bool:
        return bool(self._loader.pin(lora_id))

    def list_loras(self) -> set[int]:
        return set(self._loader.manager.list_adapters())

    def reset_encoder_cache(self) -> None:
        """No model here has an encoder."""
