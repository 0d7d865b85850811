"""Catches the reads of CPU memory that never reach a dispatch mode."""

from collections.abc import Callable
from contextlib import nullcontext
from contextvars import ContextVar
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from deferfuse.compat.untraced import untraced
from deferfuse.record.host_door import HostDoor, is_plain
from deferfuse.record.operators import tensors_in

# The memory stays reachable from outside PyTorch.
_EXPOSING = frozenset({"numpy", "__array__", "__dlpack__", "share_memory_"})
# The memory is used by its address, and may be written.
_ADDRESSING = frozenset(
    {
        *(
            "data_ptr",
            "untyped_storage",
            "storage",
            "_typed_storage",
            "__reduce_ex__",
            "__deepcopy__",
        ),
        *("apply_", "map_", "map2_"),
    }
)
_READING = frozenset(
    {
        "tolist",
        "__repr__",
        "__format__",
        "const_data_ptr",
        "tensor",
        "as_tensor",
        "asarray",
        "new_tensor",
    }
)
# Composite kernels that read integer tensors of lengths or indices by their address.
_READING_INTEGERS = frozenset(
    {
        *("tensor_split", "_pack_padded_sequence", "_pad_packed_sequence", "ctc_loss"),
        *("lstm", "gru", "rnn_tanh", "rnn_relu"),
    }
)
_BACKWARD = (torch.Tensor.backward, torch.autograd.backward, torch.autograd.grad)

_backward_of: ContextVar["HostReads | None"] = ContextVar("backward_of", default=None)
_run_backward = torch.autograd._engine_run_backward


def _run_backward_watched(*arguments: Any, **keywords: Any) -> Any:
    """A mode is off while it handles a call, but a backward pass runs the user's hooks."""
    mode = _backward_of.get()
    with nullcontext() if mode is None else mode:
        return _run_backward(*arguments, **keywords)


torch.autograd._engine_run_backward = _run_backward_watched


class HostReads(TorchFunctionMode):
    def __init__(self, door: HostDoor) -> None:
        self._door = door

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        if (
            name in _READING
            or name in _ADDRESSING
            or name in _EXPOSING
            or name in _READING_INTEGERS
        ):
            self._prepare(name, [*args, *kwargs.values()])
            if name == "__repr__":
                with torch._C._DisableTorchDispatch():
                    return func(*args, **kwargs)
        elif func in _BACKWARD:
            token = _backward_of.set(self)
            try:
                return func(*args, **kwargs)
            finally:
                _backward_of.reset(token)
        return func(*args, **kwargs)

    @untraced
    def _prepare(self, name: str, arguments: list[Any]) -> None:
        with torch._C.DisableTorchFunction():
            tensors = [each for each in tensors_in(arguments) if is_plain(each)]
            if name in _READING_INTEGERS:
                tensors = [each for each in tensors if not each.is_floating_point()]
            elif name in ("tensor", "as_tensor", "asarray", "new_tensor"):
                tensors = [
                    each for each in tensors if not any(each is argument for argument in arguments)
                ]
            self._door.synchronize(tensors, "read")
            if name in _ADDRESSING:
                self._door.invalidate(tensors)
            elif name in _EXPOSING:
                for tensor in tensors:
                    self._door.expose(tensor)
