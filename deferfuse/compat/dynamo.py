"""The private names of Dynamo and AOTAutograd. Importing this imports both."""

from collections.abc import Callable
from typing import Any

import torch
from torch import _inductor
from torch._dynamo import symbolic_convert
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._prims.rng_prims import run_and_save_rng_state, run_with_rng_state

__all__ = [
    "aot_autograd",
    "min_cut_rematerialization_partition",
    "run_and_save_rng_state",
    "run_with_rng_state",
]

inductor_modes = _inductor.list_mode_options
inductor_options = _inductor.list_options


def boxed(function: Callable[[list[Any]], Any]) -> Callable[[list[Any]], Any]:
    """Tell AOTAutograd that `function` takes its arguments as one list."""
    function._boxed_call = True  # type: ignore[attr-defined]
    return function


def current_frame() -> Any:
    return getattr(symbolic_convert.tls, "current_tx", None)


def source_of(node: torch.fx.Node) -> Any:
    """Where in the user's frame a graph's input comes from."""
    return getattr(node, "_dynamo_source", None)


def marked_ranges(tensor: torch.Tensor) -> Any:
    """What `mark_dynamic` has noted on the tensor."""
    return getattr(tensor, "_dynamo_dynamic_range", ())
