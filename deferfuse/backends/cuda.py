"""NVIDIA GPUs, through PjRt's CUDA plugin."""

from typing import Any, ClassVar

from deferfuse.backends.base import Backend, Options
from deferfuse.compat.jax_internals import xla_client


class CudaBackend(Backend):
    name = "cuda"
    cure = "It needs an NVIDIA GPU and the `cuda` extra."
    # XLA would share the tuning among all processes, and wait for those that never compile.
    options: ClassVar[Options] = {"xla_gpu_shard_autotuning": False}

    def join(self, own: Any, service: Any, host: str, rank: int, size: int) -> Any:
        options = {
            **xla_client.generate_pjrt_gpu_plugin_options(),
            "node_id": rank,
            "num_nodes": size,
            "visible_devices": [own.local_hardware_id],
            "preallocate": False,
        }
        return xla_client.make_c_api_client("cuda", options, service).local_devices()[0]
