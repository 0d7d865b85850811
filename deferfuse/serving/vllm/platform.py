"""What vLLM asks of a platform. All its processes load this, and only a worker opens the device."""

from typing import Any

import torch
from vllm.platforms.interface import Platform, PlatformEnum

from deferfuse import config
from deferfuse.compat import patches
from deferfuse.serving import processes, sizing
from deferfuse.serving.vllm import refusals


class DevicePlatform(Platform):
    _enum = PlatformEnum.OOT
    device_name = device_type = config.DEVICE_NAME
    dispatch_key = "PrivateUse1"
    dist_backend = config.BACKEND_NAME
    simple_compile_backend = "eager"
    ray_device_key = "TPU"
    # deferfuse gives each rank its chip.
    ray_noset_device_env_vars = ["RAY_EXPERIMENTAL_NOSET_TPU_VISIBLE_CHIPS"]  # noqa: RUF012
    additional_env_vars = config.own_variables()

    @classmethod
    def import_kernels(cls) -> None:
        """vLLM's are for CUDA."""

    @classmethod
    def get_attn_backend_cls(
        cls, selected_backend: Any, attn_selector_config: Any, **_: Any
    ) -> str:
        refusals.check_attention(selected_backend, attn_selector_config)
        return f"{__package__}.attention.PagedBackend"

    @classmethod
    def get_device_name(cls, device_id: int = 0) -> str:
        return config.DEVICE_NAME

    @classmethod
    def inference_mode(cls) -> Any:
        return torch.no_grad()

    @classmethod
    def set_device(cls, device: torch.device) -> None:
        """A process has one."""

    @classmethod
    def manual_seed_all(cls, seed: int) -> None:
        torch.tpu.manual_seed_all(seed)  # type: ignore[attr-defined]

    @classmethod
    def is_pin_memory_available(cls) -> bool:
        return False

    @classmethod
    def get_punica_wrapper(cls) -> str:
        return f"{__package__}.adapters.Products"

    @classmethod
    def pre_register_and_update(cls, parser: Any = None) -> None:
        from vllm.usage.usage_lib import UsageContext

        def batch_defaults(*_: Any) -> tuple[dict[Any, int], ...]:
            usual = sizing.defaults()
            return tuple(dict.fromkeys(UsageContext, e) for e in (usual.tokens, usual.sequences))

        patches.VLLM_BATCHES.replace(lambda _: classmethod(batch_defaults))
        patches.VLLM_OPTIONS.wrap(refusals.check_options)

    @classmethod
    def apply_config_platform_defaults(cls, vllm_config: Any) -> None:
        from vllm.config import CompilationMode, CUDAGraphMode

        # A step is recorded and compiled whole, in the worker.
        compilation = vllm_config.compilation_config
        compilation.mode, compilation.cudagraph_mode = CompilationMode.NONE, CUDAGraphMode.NONE

    @classmethod
    def check_and_update_config(cls, vllm_config: Any) -> None:
        if vllm_config.model_config is None:
            return
        refusals.check_configuration(vllm_config)
        parallel = vllm_config.parallel_config
        if parallel.worker_cls == "auto":
            parallel.worker_cls = f"{__package__}.worker.Worker"
        scheduler = vllm_config.scheduler_config
        if vllm_config.lora_config and scheduler.scheduler_cls is None:
            name = "AsyncScheduler" if scheduler.async_scheduling else "Scheduler"
            scheduler.scheduler_cls = f"{__package__}.failures.{name}"
        processes.prepare_for_workers(parallel.world_size, parallel.nnodes)
        config.suggest({"VLLM_USE_V2_MODEL_RUNNER": "0"})  # it changes what the scheduler sends
        if torch.tpu.is_initialized():  # type: ignore[attr-defined]
            config.export({"VLLM_WORKER_MULTIPROC_METHOD": "spawn"})

    @classmethod
    def validate_request(cls, processed_inputs: Any, params: Any) -> None:
        refusals.check_request(processed_inputs, params)
