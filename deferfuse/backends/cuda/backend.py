"""NVIDIA GPUs, through PjRt's CUDA plugin."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar

import jax
import numpy as np

from deferfuse import config
from deferfuse.backends.base import INEXACT, Backend, Options
from deferfuse.compat.jax_internals import ir, xla_client
from deferfuse.errors import ConfigurationError

DEVICE_FILES = Path("/dev")
# JAX would stop at three quarters. The rest is for the driver, cuBLAS and NCCL.
MEMORY_FRACTION = 0.92
_FRACTIONS = ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION")
_OPTIONS: Options = {
    # XLA would share the tuning among all processes, and wait for those that never compile.
    "xla_gpu_shard_autotuning": False,
    # cuBLAS's products are faster than XLA's own, which also take long to tune.
    "xla_gpu_enable_triton_gemm": False,
    # Joining products that share an operand would copy their weights together at every launch.
    "xla_gpu_dot_merger_threshold_mb": 0,
    # XLA's own Triton code divides approximately, whatever LLVM is told.
    "xla_disable_hlo_passes": "triton-softmax-rewriter,fusion-block-level-rewriter",
    "xla_gpu_experimental_enable_fusion_autotuner": False,
}
_INTEGERS = tuple(map(np.dtype, (bool, np.uint8, np.int8, np.int16, np.int32, np.int64)))
_REFUSALS = {
    **dict.fromkeys(("convolution", "conv_tbc"), _INTEGERS),
    **dict.fromkeys(("linalg_eig", "_linalg_eigvals"), INEXACT),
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
    # Or float32 quotients and square roots would be approximate, and 41 / 41 less than 1.
    llvm_flags = ("-nvptx-prec-divf32=2", "-nvvm-reflect-add=__CUDA_PREC_SQRT=1")
    deterministic_options: ClassVar[Options] = {"xla_gpu_deterministic_ops": True}
    refusals = _REFUSALS
    layer_precision = "high"
    longest_fused_chain = 64  # its compiler's time grows with the square of a kernel's ops

    def options_for(self, module: Any) -> Options:
        """Tuning doubles the time of a compile, and only convolutions gain by it."""
        names = set()

        def note(operation: Any) -> Any:
            names.add(operation.name)
            return ir.WalkResult.ADVANCE

        module.operation.walk(note)
        return {} if "stablehlo.convolution" in names else {"xla_gpu_autotune_level": 0}

    @contextlib.contextmanager
    def starting(self) -> Iterator[None]:
        count = len(config.visible_gpus() or list(DEVICE_FILES.glob("nvidia[0-9]*")))
        is_open = jax.config.values["jax_cuda_visible_devices"] == "all"
        if count > 1 and is_open:
            # Opening the others would take memory on each.
            jax.config.update("jax_cuda_visible_devices", str(_own_gpu(count)))
        # A rank moves to its process group's client. The usual allocator would keep for ever what
        # it took before, where the driver lends its own pool's free memory to any other.
        is_rank = config.local_rank() is not None or config.world_size() > 1
        pooling = {"XLA_PYTHON_CLIENT_ALLOCATOR": "cuda_async"} if is_rank else {}
        with super().starting(), _taking_memory_as_needed(), config.defaults(pooling):
            yield

    def own_device(self, devices: Sequence[Any]) -> Any:
        return devices[_own_gpu(len(devices))]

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
