"""PyTorch's private names. A device and a recorder need more of the dispatcher than is public."""

import atexit
import contextlib
import ctypes
import logging
import os
import sys
import threading
from collections.abc import Callable, Iterator
from functools import reduce
from operator import or_
from types import ModuleType
from typing import Any, TypeVar

import torch
from torch._ops import OperatorBase
from torch._ops import OpOverload as Op
from torch.optim._muon import muon
from torch.utils import _python_dispatch
from torch.utils._pytree import register_dataclass, tree_leaves, tree_map_only

__all__ = ["Op", "OperatorBase", "muon", "register_dataclass", "tree_leaves", "tree_map_only"]

_C: Any = torch._C
Key = torch._C.DispatchKey
MKLDNN_LAYOUT: torch.layout = torch._mkldnn  # type: ignore[attr-defined]
DEVICE_TYPE_CODE: int = _C._autograd.DeviceType.PrivateUse1.value

# The dispatcher


def schema_of(op: Op) -> Any:
    return op._schema


def profile_only_the_host() -> None:
    """Start Kineto without CUPTI. torch would start it with, whatever a profile's activities."""
    ctypes.CDLL(_C.__file__).libkineto_init(ctypes.c_bool(True), ctypes.c_bool(True))


def aten_ops_with_kernels(key: str) -> set[str]:
    names = _C._dispatch_get_registrations_for_dispatch_key(key)
    return {name for name in names if name.startswith("aten::")}


def call_kernel(op: Op, key: Key, /, *arguments: Any, **keywords: Any) -> Any:
    """Call the kernel for `key`, past all that the dispatcher would run first."""
    return op._op_dk(key, *arguments, **keywords)


parse_schema = _C.parse_schema
is_dispatched: Callable[[str], bool] = _C._dispatch_has_kernel
has_kernel: Callable[[str, str], bool] = _C._dispatch_has_kernel_for_dispatch_key
keys_of = _C._dispatch_keys
below_autograd_views = _C._AutoDispatchBelowADInplaceOrView
outside_backend_name: Callable[[], str] = _C._get_privateuse1_backend_name
register_device_module = torch._register_device_module


def decomposition_of(op: Op) -> Callable[..., Any] | None:
    from torch._decomp import decomposition_table

    return decomposition_table.get(op)


def higher_order_op(name: str) -> Any:
    return torch._ops._higher_order_ops[name]


DEVICE_AUTOCAST = Key.AutocastPrivateUse1  # type: ignore[attr-defined]


def let_autocast_through() -> None:
    """`cond` and its kind dispatch in Python, and know only the autocast of PyTorch's devices."""
    torch._ops._HIGHER_ORDER_OP_DEFAULT_FALLTHROUGH_DISPATCH_KEYS.append(DEVICE_AUTOCAST)
    for op in torch._ops._higher_order_ops.values():
        if DEVICE_AUTOCAST not in op.py_kernels:
            op.fallthrough(DEVICE_AUTOCAST)


def forget_warning(module: ModuleType, name: str) -> None:
    """FlexAttention gives each of its warnings once."""
    module._WARNINGS_SHOWN.add(name)


# Modes and transforms

without_modes = _python_dispatch._disable_current_modes
Result = TypeVar("Result")

# `are_deterministic_algorithms_enabled`, without a call of Python: Strict mode asks for each op.
is_deterministic = _C._get_deterministic_algorithms
without_function_overrides = _C.DisableTorchFunction
without_subclass_overrides = _C.DisableTorchFunctionSubclass
with_function_overrides = _C._EnableTorchFunction
NO_FUNCTION_OVERRIDE = _C._disabled_torch_function_impl
wrapper_subclass = torch.Tensor._make_wrapper_subclass


class DispatchMode(_python_dispatch.TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # skipping would import Dynamo, which takes a second


def _key_set(*names: str) -> Any:
    return reduce(or_, (_C.DispatchKeySet(getattr(Key, name)) for name in names))


_INCLUDED = _key_set("BackendSelect")
_EXCLUDED = _key_set(
    "AutocastCPU", "AutocastPrivateUse1", "AutogradFunctionality", "ADInplaceOrView"
)
BLOCK_KEY = _C.DispatchKeySet(_C._dispatch_key_parse("Fake"))  # as in record/csrc/block.h


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Run PyTorch ops for deferfuse's own ends, whatever modes and transforms the user is in."""
    with (
        without_function_overrides(),
        without_modes() if _C._len_torch_dispatch_stack() else contextlib.nullcontext(),
        _C._ForceDispatchKeyGuard(_INCLUDED, _EXCLUDED),
    ):
        yield


def call_unobserved(function: Callable[..., Result], *arguments: Any) -> Result:
    """`unobserved` for what runs in every step. It is quicker, and no Ctrl-C can leave it open."""
    if _C._len_torch_dispatch_stack():
        with unobserved():
            return function(*arguments)
    with without_function_overrides(), _C._ForceDispatchKeyGuard(_INCLUDED, _EXCLUDED):
        return function(*arguments)


def outside_the_block() -> contextlib.AbstractContextManager[None]:
    """A `defer_and_fuse` block records nothing in this scope."""
    return _C._ExcludeDispatchKeyGuard(BLOCK_KEY)


def is_in_backward() -> bool:
    return _C._current_graph_task_id() != -1


def is_faking() -> bool:
    return torch._guards.active_fake_mode() is not None


def is_transformed() -> bool:
    """Whether a `torch.func` transform or a dispatch mode is looking at this thread's ops."""
    return bool(_C._are_functorch_transforms_active() or _C._len_torch_dispatch_stack())


def is_in_forward_mode() -> bool:
    """Whether a tensor may carry a tangent."""
    return bool(torch.autograd.forward_ad._current_level >= 0)


def is_autograd_observed() -> bool:
    """Whether anything would notice that the engine had not run a backward pass node by node."""
    compiled = sys.modules.get("torch._dynamo.compiled_autograd")
    return bool(
        is_in_backward()
        or is_transformed()
        or is_in_forward_mode()
        or is_profiling()
        or torch.is_anomaly_enabled()
        or torch.autograd.graph.log.isEnabledFor(logging.DEBUG)
        or (compiled is not None and compiled.compiled_autograd_enabled)
    )


# Tensors and storages

storage_id: Callable[[torch.Tensor], int] = _C._storage_id
is_functional = torch._is_functional_tensor


def viewed_by(tensor: torch.Tensor) -> torch.Tensor | None:
    return tensor._base


def sparse_parts(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Its indices and values, even if it is not coalesced."""
    return tensor._indices(), tensor._values()


def is_all_zeros(tensor: torch.Tensor) -> bool:
    """Autograd's stand-in for a gradient of zero, which has no memory."""
    return tensor._is_zerotensor()


def has_own_dispatch(tensor: torch.Tensor) -> bool:
    return bool(keys_of(tensor).has(Key.Python))


def with_signs(tensor: torch.Tensor, conjugate: bool, negative: bool) -> torch.Tensor:
    _C._set_conj(tensor, conjugate)
    _C._set_neg(tensor, negative)
    return tensor


def with_signs_of(tensor: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    return with_signs(tensor, like.is_conj(), like.is_neg())


def storage_at(address: int, size: int) -> torch.UntypedStorage:
    return _C._construct_storage_from_data_pointer(address, torch.device("cpu"), size)


# Settings and kernels' choices

float32_precision: Callable[[str, str], str] = _C._get_fp32_precision_getter
set_float32_precision: Callable[[str, str, str], None] = _C._set_fp32_precision_setter
convolution_backend = _C._select_conv_backend
convolution_memory_format = _C._conv_determine_backend_memory_format
ProfilerConfig: Any = _C._profiler._ExperimentalConfig
profiler_span = _C._profiler._RecordFunctionFast


def is_profiling() -> bool:
    return bool(torch.autograd.profiler._is_profiler_enabled)


def forget_autograd_threads() -> None:
    """Autograd starts a thread for any registered device, and at exit waits 10 s for it to end.
    A forked child has no such thread."""
    atexit.register(os.putenv, "TORCH_AUTOGRAD_SHUTDOWN_WAIT_LIMIT", "0")


def before_threads_end(function: Callable[[], None]) -> None:
    """Python's own private hook: executors close before `atexit` handlers run."""
    with contextlib.suppress(RuntimeError):
        threading._register_atexit(function)  # type: ignore[attr-defined]


def onednn_dtypes() -> list[str]:
    """Those that oneDNN multiplies on this processor."""
    if not torch.backends.mkldnn.is_available():
        return []
    has = {
        "float32": True,
        "bfloat16": torch.ops.mkldnn._is_mkldnn_bf16_supported(),
        "float16": torch.ops.mkldnn._is_mkldnn_fp16_supported(),
    }
    return [name for name in has if has[name]]


def own_tensors(module: torch.nn.Module) -> list[torch.Tensor]:
    """Its parameters and buffers, without calling a method that a wrapper may have replaced."""
    tables = (vars(module).get(name, {}) for name in ("_parameters", "_buffers"))
    return [each for table in tables for each in list(table.values()) if each is not None]


def wrapped_tensors(tensor: torch.Tensor) -> list[Any]:
    """What a subclass such as DTensor holds. Nothing, for a tensor with a storage of its own."""
    flatten = getattr(tensor, "__tensor_flatten__", None)
    return [] if flatten is None else [getattr(tensor, name) for name in flatten()[0]]
