"""Gives the memory of a live tensor to the op that has just been recorded."""

import contextlib
from collections.abc import Iterator, Sequence

import torch

from deferfuse.errors import user_line
from deferfuse.frontends.device.tape import assign, base_of
from deferfuse.frontends.device.threads import own_cuts
from deferfuse.graph.arrays import dense_order
from deferfuse.graph.cuts import Reason
from deferfuse.record import modes
from deferfuse.record.modes import EagerMode
from deferfuse.runtime.faults import Fault
from deferfuse.runtime.runtime import runtime


def _give_up(tensor: torch.Tensor, fault: Fault) -> None:
    """Point the storage at a failed value. Liveness then finds the old one out of reach."""
    base = base_of(tensor)
    # The rest of a larger storage belongs to other tensors.
    if tensor.nbytes == base.nbytes > 0 and dense_order(tensor.shape, tensor.stride()) is not None:
        assign(tensor, base, runtime.failed_value(fault))
        # An earlier op may have saved the tensor for its backward pass.
        torch.autograd.graph.increment_version(tensor)


@contextlib.contextmanager
def donating(name: str, tensors: Sequence[torch.Tensor]) -> Iterator[None]:
    """Hold the launch of the op that the block records until `tensors` have let go."""
    mode = modes.current_mode()
    with modes.set_eager_mode(EagerMode.DEFER_AND_FUSE):
        yield
    fault = Fault(RuntimeError, f"A tensor was used after {user_line()} donated it to {name}.")
    for tensor in tensors:
        _give_up(tensor, fault)
    if mode is EagerMode.DEFER_NEVER_AND_LAUNCH_BLOCKING:
        own_cuts().cut_and_check()
    elif mode is not EagerMode.DEFER_AND_FUSE:
        own_cuts().cut(Reason.STRICT)
