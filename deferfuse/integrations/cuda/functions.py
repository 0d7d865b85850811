"""`.cuda()`, and the functions and classes of `torch.cuda`."""

import inspect
from collections.abc import Callable
from functools import wraps
from types import ModuleType
from typing import Any

import torch

from deferfuse import config, tpu
from deferfuse.compat import patches
from deferfuse.config import DEVICE_NAME
from deferfuse.tpu import absent

# These answer rightly as they are, or are for probes.py to answer.
_LEFT_ALONE = {
    "get_arch_list",
    "get_gencode_flags",
    "is_available",
    "device_count",
    "is_initialized",
}


def _device(device: Any) -> Any:
    if device is None or isinstance(device, int):
        return torch.device(DEVICE_NAME, max(device or 0, 0))
    if torch.device(device).type != DEVICE_NAME:
        raise RuntimeError(f"Invalid device, must be cuda device, but got {device}")
    return device


def _move(self: Any, device: Any = None, non_blocking: bool = False, **options: Any) -> Any:
    return self.to(device=_device(device), non_blocking=non_blocking, **options)


def _set_device(device: Any) -> None:
    """As on CUDA it chooses the process's chip. `torch.multiprocessing.spawn` chooses none."""
    index = device if isinstance(device, int) else torch.device(device).index
    if index and index > 0 and not tpu.is_initialized():
        config.claim_local_rank(index)
    tpu.set_device(device)


class _TensorType(type):
    """Such as `torch.cuda.FloatTensor`. `Tensor.type` goes by the name of the class."""

    on_cpu: Any

    def __call__(cls, *arguments: Any, device: Any = None) -> torch.Tensor:
        if len(arguments) == 1 and isinstance(arguments[0], torch.Tensor):
            return arguments[0].to(_device(device), cls.on_cpu.dtype)
        made: torch.Tensor = cls.on_cpu(*arguments).to(_device(device))
        return made

    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, torch.Tensor) and value.type() == cls.__name__


def _type_named(kind: Any) -> Any:
    is_cudas = isinstance(kind, str) and kind.startswith("torch.cuda.")
    return getattr(torch.cuda, kind.rpartition(".")[2]) if is_cudas else kind


def _set_default_type(original: Callable[[Any], None], kind: Any) -> None:
    is_ours = isinstance(kind := _type_named(kind), _TensorType)
    original(kind.on_cpu if is_ours else kind)
    torch.set_default_device(DEVICE_NAME if is_ours else None)


def _stand_in(name: str, original: Any) -> Any:
    if name.endswith("Tensor"):
        on_cpu = getattr(torch, name)
        members = {"on_cpu": on_cpu, "dtype": on_cpu.dtype}
        return _TensorType(f"torch.{DEVICE_NAME}.{name}", (), members)
    if name in tpu.__all__:
        return _set_device if name == "set_device" else getattr(tpu, name)
    if not callable(original) or name.endswith(("Error", "Storage")):
        return original
    refusal = absent.refusal(f"torch.cuda.{name}")
    # Libraries derive from the classes, and name them in annotations.
    return (
        type(name, (), {"__new__": refusal})
        if inspect.isclass(original)
        else wraps(original)(refusal)
    )


def install() -> None:
    cuda = patches.CUDA_NAMES.owner()
    for name in set(cuda.__all__) - _LEFT_ALONE:
        if not isinstance(original := getattr(cuda, name), ModuleType):
            stand_in = _stand_in(name, original)
            for module in (cuda, cuda.memory, cuda.random, cuda.streams, cuda.graphs):
                if hasattr(module, name):
                    setattr(module, name, stand_in)
    vars(cuda.nvtx).update({name: getattr(tpu.nvtx, name) for name in tpu.nvtx.__all__})
    for patch in patches.MOVES_TO_CUDA:
        patch.replace(lambda _: _move)
    patches.TENSOR_TYPES.wrap(
        lambda original, self, dtype=None, *rest, **more: original(
            self, _type_named(dtype), *rest, **more
        )
    )
    patches.DEFAULT_TENSOR_TYPE.wrap(_set_default_type)
