"""What SGLang asks of a platform. All its processes load this, and only a rank opens the device."""

from typing import Any

import torch
from sglang.srt.platforms.device_mixin import PlatformEnum
from sglang.srt.platforms.interface import SRTPlatform

from deferfuse import config
from deferfuse.backends.pjrt import client
from deferfuse.frontends.device import registration
from deferfuse.serving import processes, sizing


class DevicePlatform(SRTPlatform):
    _enum = PlatformEnum.OOT
    device_name = device_type = config.DEVICE_NAME

    def apply_server_args_defaults(self, server_args: Any) -> None:
        usual = sizing.defaults()
        for name, value in (
            ("chunked_prefill_size", usual.tokens),
            ("max_running_requests", usual.sequences),
            ("page_size", usual.page),
            ("mem_fraction_static", 0.9),
        ):
            if getattr(server_args, name) is None:
                setattr(server_args, name, value)
        # Drafts are made from the tokens of the step before.
        server_args.disable_overlap_schedule |= server_args.speculative_algorithm is not None
        server_args.disable_hybrid_swa_memory = True
        server_args.sleep_on_idle |= client.expected_backend().is_host  # it would spin on a core
        server_args.sampling_backend, server_args.lora_backend = "pytorch", "torch_native"
        processes.prepare_for_workers(server_args.tp_size, server_args.nnodes)

    def get_default_attention_backend(self) -> str:
        """Only a name that SGLang's checks accept. The worker has its own."""
        return "torch_native"

    def get_kv_pool_cls(self, *, kind: str) -> type | None:
        """It only counts. The worker holds the keys and values, in its own layout."""
        from sglang.srt.mem_cache.memory_pool import NoOpMHATokenToKVPool

        class Counting(NoOpMHATokenToKVPool):
            def __init__(self, *arguments: Any, **keywords: Any) -> None:
                super().__init__(*arguments, **keywords | {"enable_kv_cache_copy": False})

        return Counting if kind == "mha" else None

    def get_compile_backend(self, mode: str | None = None) -> str:
        return "eager"

    def get_device(self, device_id: int = 0) -> torch.device:
        return torch.device(config.DEVICE_NAME)

    get_group_coordinator_device = get_device

    def set_device(self, device: torch.device) -> None:
        """A process has one."""

    def get_device_name(self, device_id: int = 0) -> str:
        return config.DEVICE_NAME

    def get_device_capability(self, device_id: int = 0) -> None:
        return None

    def get_device_total_memory(self, device_id: int = 0) -> int:
        return sizing.expected_memory()

    def get_available_memory(self, device_id: int = 0) -> tuple[int, int]:
        registration.synchronize()
        return client.free_memory(), client.total_memory()

    def get_current_memory_usage(self, device: Any = None) -> float:
        return torch.accelerator.memory_allocated()

    def get_torch_distributed_backend_str(self) -> str:
        return config.BACKEND_NAME
