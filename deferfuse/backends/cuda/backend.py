"""NVIDIA GPUs, through PjRt's CUDA plugin."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar

import jax

from deferfuse import config
from deferfuse.backends.base import Backend, Options
from deferfuse.compat.jax_internals import xla_client
from deferfuse.errors import ConfigurationError

DEVICE_FILES = Path("/dev")
# JAX would stop at three quarters. The rest is for the driver, cuBLAS and NCCL.
MEMORY_FRACTION = 0.92
_FRACTIONS = ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION")
_OPTIONS: Options = {
    # XLA would share the tuning among all processes, and wait for those that never compile.
    "xla_gpu_shard_autotuning": False,
    # A launch is then a few CUDA graphs, where it would be a call to the driver for each kernel.
    "xla_gpu_enable_command_buffer": "FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL",
}


def _own_gpu(count: int) -> int:
    """A launcher that shows each process one GPU has chosen already."""
    rank = config.local_rank() or 0
    if 1 < count <= rank:
        raise ConfigurationError(
            f"LOCAL_RANK={rank}, but {count} GPUs are visible, and each process needs its own. "
            f"Start at most {count} processes on this machine."
        )
    return rank if count > 1 else 0


def _taking_memory_as_needed() -> contextlib.AbstractContextManager[None]:
    """A client would take its share at once, and a process group's client needs it too."""
    share = {} if config.is_set(*_FRACTIONS) else {_FRACTIONS[0]: str(MEMORY_FRACTION)}
    return config.defaults({"XLA_PYTHON_CLIENT_PREALLOCATE": "false", **share})


class CudaBackend(Backend):
    name = "cuda"
    cure = "It needs an NVIDIA GPU and the `cuda` extra."
    options = _OPTIONS
    deterministic_options: ClassVar[Options] = {"xla_gpu_deterministic_ops": True}

    @contextlib.contextmanager
    def starting(self) -> Iterator[None]:
        count = len(config.visible_gpus() or list(DEVICE_FILES.glob("nvidia[0-9]*")))
        is_open = jax.config.values["jax_cuda_visible_devices"] == "all"
        if config.local_rank() is not None and count > 1 and is_open:
            # Opening the other ranks' GPUs would take memory on each.
            jax.config.update("jax_cuda_visible_devices", str(_own_gpu(count)))
        with super().starting(), _taking_memory_as_needed():
            yield

    def own_device(self, devices: Sequence[Any]) -> Any:
        return devices[_own_gpu(len(devices))]

    def has_cudnn_attention(self, device: Any) -> bool:
        return int(device.compute_capability.partition(".")[0]) >= 8

    def join(self, own: Any, service: Any, host: str, rank: int, size: int) -> Any:
        with _taking_memory_as_needed():
            usual = xla_client.generate_pjrt_gpu_plugin_options()
        options = {
            **usual,
            "node_id": rank,
            "num_nodes": size,
            "visible_devices": [own.local_hardware_id],
            "preallocate": False,
        }
        return xla_client.make_c_api_client("cuda", options, service).local_devices()[0]
