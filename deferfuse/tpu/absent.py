"""What to use in place of each name of CUDA's or TorchTPU's that the device lacks."""

from collections.abc import Callable
from fnmatch import fnmatchcase
from typing import Any, NoReturn

from deferfuse.errors import KERNEL_ADVICE, user_line

# The first pattern that matches gives the advice.
_ADVICE = {
    "*[gG]raph*": "Call the code directly: in DeferAndFuse a region is already one launch",
    "*Tensor *Storage": 'Use a factory such as torch.empty(size, dtype=dtype, device="tpu")',
    "*Error check_error cudaStatus": "Catch RuntimeError, or torch.OutOfMemoryError",
    "*External* *external Green*": "Use torch.tpu.Stream()",
    "*sync_debug_mode": "Use deferfuse.explain(), which names each line that makes the host wait",
    "*fraction": "Set XLA_CLIENT_MEM_FRACTION before the device's first use",
    "*host_memory*": "Measure the process, as with resource.getrusage()",
    "*[aA]llocator* *[pP]ool memory_snapshot": "XLA has its own allocator. Use memory_stats()",
    "nccl": 'Use torch.distributed, with the backend "tpu_dist"',
    "sparse": "Use torch.sparse",
    "tunable": "Use torch.tpu.compiler.custom_compiler_options()",
    "get_arch_list get_gencode_flags has_magma": "Use torch.tpu.get_device_properties()",
    "jiterator cudart *_handle": KERNEL_ADVICE,
    "verifier": "Use deferfuse.compile_for(), which puts a kernel through the chip's own compiler",
    "*": "Use torch.profiler, or the chip's own tool, such as tpu-info or nvidia-smi",
}


class Absent(NotImplementedError, AttributeError):
    """It is an `AttributeError` too, so that a library's `hasattr` finds nothing."""


def explanation(full_name: str) -> str:
    name = full_name.rpartition(".")[2]
    advice = next(
        text for each, text in _ADVICE.items() if any(fnmatchcase(name, p) for p in each.split())
    )
    return f"{full_name} at {user_line()} is not supported on the tpu device. {advice}."


def refuse(full_name: str) -> NoReturn:
    raise Absent(explanation(full_name))


def refusal(full_name: str) -> Callable[..., NoReturn]:
    def refuse_call(*arguments: Any, **keywords: Any) -> NoReturn:
        refuse(full_name)

    return refuse_call
