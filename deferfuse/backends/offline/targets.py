"""Chips that are not here. Their compilers describe them, and compile for them, without one."""

import importlib.metadata
import importlib.util
import math
from dataclasses import dataclass
from functools import cache
from typing import Any

from deferfuse import config
from deferfuse.backends.base import Options
from deferfuse.backends.cuda.backend import MEMORY_FRACTION
from deferfuse.backends.offline import worker
from deferfuse.backends.tpu import chips
from deferfuse.errors import DeviceUnavailableError


@dataclass(frozen=True)
class Target:
    """The speeds are the makers' figures for one device, with dense bfloat16."""

    platform: str
    axes: int  # of a slice
    flops_per_second: float
    bytes_per_second: float


TARGETS = {
    "v5e": Target("tpu", 2, 197e12, 819e9),
    "v5p": Target("tpu", 3, 459e12, 2765e9),
    "v6e": Target("tpu", 2, 918e12, 1640e9),
    "tpu7x": Target("tpu", 3, 2307e12 / 2, 7380e9 / 2),
    "h100": Target("cuda", 1, 989e12, 3352e9),
}
TPUS = [name for name, each in TARGETS.items() if each.platform == "tpu"]

_H100_BYTES = 81_000 * 2**20
_H100 = f"""
    platform_name: "CUDA"
    device_description_str: "NVIDIA H100 80GB HBM3"
    dnn_version_info {{ major: 9 minor: 12 }}
    runtime_version {{ major: 13 }}
    gpu_device_info {{
        cuda_compute_capability {{ major: 9 minor: 0 }}
        driver_version: "13.0.0" runtime_version: "13.0.0"
        core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
        threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
        block_dim_limit_x: {2**31 - 1} block_dim_limit_y: 65535 block_dim_limit_z: 65535
        registers_per_core_limit: 65536 registers_per_block_limit: 65536
        shared_memory_per_core: {228 * 2**10} shared_memory_per_block: {48 * 2**10}
        shared_memory_per_block_optin: {227 * 2**10} l2_cache_size: {50 * 2**20}
        device_memory_size: {_H100_BYTES} memory_bandwidth: {TARGETS["h100"].bytes_per_second:.0f}
    }}
"""
_GPU_PACKAGES = ("jax-cuda13-pjrt", "jax-cuda13-plugin", "nvidia-cuda-nvcc", "nvidia-nvvm")

# What libtpu must find when it is loaded to drive no chip.
WITHOUT_A_CHIP = {
    # It would ask a cloud metadata server where it is, and warn of these two if it may not.
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_ACCELERATOR_TYPE": "v5e-4",
    # It would write logs, and take a lock that keeps other processes from loading it.
    "TPU_LOG_DIR": "disabled",
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
}


def check_name(target: str) -> str:
    name = target.strip().lower() if isinstance(target, str) else ""
    if name not in TARGETS:
        raise ValueError(f"{target!r} is not a known target. Choose from {', '.join(TARGETS)}.")
    return name


def is_tpu(target: str) -> bool:
    return check_name(target) in TPUS


def has_libtpu() -> bool:
    return importlib.util.find_spec("libtpu") is not None


def has_gpu_compiler() -> bool:
    return all(any(importlib.metadata.distributions(name=each)) for each in _GPU_PACKAGES)


def require_compiler(target: str) -> None:
    if is_tpu(target) and not has_libtpu():
        raise DeviceUnavailableError(
            "Compiling for a TPU needs libtpu, which is built for Linux on x86-64. "
            "Install the `tpu` extra: pip install 'deferfuse[tpu]'"
        )
    if not is_tpu(target) and not has_gpu_compiler():
        raise DeviceUnavailableError(
            "Compiling for a GPU needs XLA's CUDA plugin and NVIDIA's assembler, which are built "
            "for Linux. Install the `cuda-compiler` extra: pip install 'deferfuse[cuda-compiler]'"
        )


def compiler_version(target: str) -> str:
    return importlib.metadata.version("libtpu" if is_tpu(target) else _GPU_PACKAGES[0])


def own_options(target: str) -> Options:
    """What only a compile with no chip needs."""
    if is_tpu(target):
        return {}
    toolkit = importlib.metadata.distribution("nvidia-cuda-nvcc").locate_file("nvidia/cu13")
    return {"xla_gpu_cuda_data_dir": str(toolkit)}


def topology(target: str, shape: tuple[int, ...] | None = None) -> worker.Topology:
    """With no shape, the lone chip that one process sees."""
    name = check_name(target)
    if not is_tpu(name):
        return "cuda", "", (("target_config", _H100), ("topology", f"1x1x{math.prod(shape or ())}"))
    sizes = [*(shape or ()), 1, 1, 1][: max(TARGETS[name].axes, len(shape or ()))]
    options = () if shape else (("chips_per_host_bounds", (1, 1, 1)),)
    return "tpu", f"{name}:{'x'.join(map(str, sizes))}", options


@cache
def devices(target: str, shape: tuple[int, ...] | None = None) -> tuple[Any, ...]:
    """The devices of one chip, or of a slice of this shape, such as (2, 2). They run nothing."""
    described = topology(target, shape)
    require_compiler(target)
    if not is_tpu(target):
        return worker.topology_devices(*described)
    with config.defaults(WITHOUT_A_CHIP), chips.loading_libtpu():
        return worker.topology_devices(*described)


def slice_for(target: str, count: int) -> tuple[int, ...] | None:
    """The shape of the smallest slice with `count` devices, or None where one is enough."""
    shape = [2, 2, 1][: TARGETS[check_name(target)].axes]
    while count > 1 and len(devices(target, tuple(shape))) < count:
        shape[len(shape) - 1 - shape[::-1].index(min(shape))] *= 2
    return tuple(shape) if count > 1 else None


def first_devices(target: str, count: int) -> tuple[Any, ...]:
    return devices(target, slice_for(target, count))[:count]


def is_gpu(device: Any) -> bool:
    return device.platform in ("gpu", "cuda")


def memory_of(device: Any) -> int:
    """The bytes that one process may use of a target's device."""
    return int(
        _H100_BYTES * MEMORY_FRACTION if is_gpu(device) else device.device_memory_bytes_limit
    )
