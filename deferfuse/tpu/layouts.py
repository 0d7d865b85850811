"""TorchTPU's names for how a tensor lies in the device's memory. Here XLA always chooses that."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch

from deferfuse.tpu.devices import require_on_device


class TpuLayout(NamedTuple):
    minor_to_major: Sequence[int]
    tiles: Sequence[Sequence[int]] = []
    element_size_in_bits: int = 0  # 0 for the dtype's own


@contextmanager
def LayoutContext(layout: TpuLayout) -> Iterator[None]:
    """A layout changes no value, so the request is only checked."""
    if not isinstance(layout, TpuLayout):
        raise TypeError(f"Expected a TpuLayout, but got {type(layout).__name__}.")
    if sorted(layout.minor_to_major) != list(range(len(layout.minor_to_major))):
        raise ValueError(f"minor_to_major must name each axis once, not {layout.minor_to_major}.")
    yield


def get_device_layout_if_materialized(tensor: torch.Tensor) -> TpuLayout | None:
    """That of the tensor's storage, or None if it has no buffer yet. It launches nothing."""
    require_on_device("get_device_layout_if_materialized", tensor)
    from deferfuse.frontends.device.tape import value_of
    from deferfuse.runtime.runtime import runtime

    value = value_of(tensor)
    found = runtime.layout_of(value) if value else None
    return found and TpuLayout(*found)
