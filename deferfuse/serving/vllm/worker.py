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
from vllm.v1.outputs import EMPTY_MODEL_RUNNER_OUTPUT, LogprobsLists, ModelRunnerOutput
from vllm.v1.worker.worker_base import CompilationTimes, WorkerBase

from deferfuse import config
from deferfuse.frontends.device import registration
from deferfuse.serving import processes, sizing
from deferfuse.serving.refusals import refuse
from deferfuse.serving.steps import Batch, Steps, new_cache
from deferfuse.serving.vllm import experts
from deferfuse.serving.vllm.requests import Requests

logger = init_logger("vllm.deferfuse")
experts.register()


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
        self._requests = Requests(self.model_config.seed, self.vocab_size)

    def load_model(self, *, load_dummy_weights: bool = False) -> None:
        with set_current_vllm_config(self.vllm_config):
            self._model = get_model(vllm_config=self.vllm_config)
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
        return sizing.Limits(scheduler.max_num_batched_tokens, scheduler.max_num_seqs, *sizes)

    def determine_available_memory(self) -> int:
        if chosen := self.cache_config.kv_cache_memory_bytes:
            return int(chosen)
        numbers = sum(2 * each.num_kv_heads * each.head_size for each in self._layers.values())
        sizes = numbers * self.model_config.dtype.itemsize, self.model_config.get_hidden_size()
        return sizing.cache_bytes(self._limits(), *sizes, self.cache_config.gpu_memory_utilization)

    def update_max_model_len(self, max_model_len: int) -> None:
        self.model_config.max_model_len = max_model_len

    def initialize_from_config(self, kv_cache_config: Any) -> None:
        refuse({"several groups of KV caches": len(kv_cache_config.kv_cache_groups) != 1})
        page = self.cache_config.block_size = kv_cache_config.kv_cache_groups[
            0
        ].kv_cache_spec.block_size
        for layer in self._layers.values():
            heads = layer.num_kv_heads, layer.head_size, self.model_config.dtype
            layer.kv_cache = new_cache(kv_cache_config.num_blocks, page, *heads)
        self.steps = Steps(self._logits, self._limits())

    def _logits(self, batch: Batch) -> Tensor:
        with set_forward_context(batch, self.vllm_config, num_tokens=len(batch.tokens)):
            hidden = self._model(input_ids=batch.tokens, positions=batch.positions)
        logits: Tensor = self._model.compute_logits(hidden.index_select(0, batch.last_rows))
        return logits

    def compile_or_warm_up_model(self) -> Any:
        with set_current_vllm_config(self.vllm_config):
            return CompilationTimes(self.steps.warm_up(logger.info), 0.0)

    def execute_model(self, scheduler_output: Any) -> Any:
        """The step waits for its grammars, since it samples in the same launch."""
        self._requests.follow(scheduler_output)
        self._counts = scheduler_output.num_scheduled_tokens
        return None if self._counts else EMPTY_MODEL_RUNNER_OUTPUT

    def sample_tokens(self, grammar_output: Any) -> Any:
        names, grammars = list(self._counts), {}
        if grammar_output is not None:
            masks = grammar_output.structured_output_request_ids, grammar_output.grammar_bitmask
            grammars = dict(zip(*masks, strict=False))
        chunks = [
            self._requests[each].chunk(self._counts[each], grammars.get(each)) for each in names
        ]
        tokens, logprobs = self.steps.run(chunks)
        sampled = [
            [token] if each.choice else [] for token, each in zip(tokens, chunks, strict=True)
        ]
        for name, new in zip(names, sampled, strict=True):
            self._requests[name].output += new
        places = {name: at for at, name in enumerate(names)}
        return ModelRunnerOutput(names, places, sampled, logprobs and LogprobsLists(*logprobs))

    def reset_encoder_cache(self) -> None:
        """No model here has an encoder."""
