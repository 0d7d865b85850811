"""LoRA adapters, of which each token of a step may have another.

An engine loads them into stacks with a slot for each, by many small copies. So its stacks stay on
the host, and a slot that has changed is written to their copies on the device in one launch.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from deferfuse.config import DEVICE_NAME
from deferfuse.serving.launches import launch


class Adapters:
    def __init__(self, stacks: Sequence[Tensor]) -> None:
        """The stacks are on the host, and their first axis is the slots."""
        self._stacks = stacks
        self._copies = {id(each): each.to(DEVICE_NAME) for each in stacks}
        self.slots: Tensor  # of the rows that the model is working on
        self.upload(0)  # to compile it

    def on_device(self, stack: Tensor) -> Tensor:
        return self._copies[id(stack)]

    def upload(self, slot: int) -> None:
        parts = [each[slot : slot + 1] for each in self._stacks]
        # Every token is multiplied with every slot, if only by zero, so a NaN would reach them all.
        if not all(each.isfinite().all() for each in parts):
            raise ValueError("The LoRA adapter has weights that are not finite.")
        launch(self._write, np.array([slot]), *parts)

    def _write(self, slot: Tensor, *parts: Tensor) -> list[Tensor]:
        for stack, part in zip(self._stacks, parts, strict=True):
            self.on_device(stack).index_copy_(0, slot, part)
        return []

    def select(self, slots: Tensor) -> None:
        self.slots = slots

    def shrunk(self, rows: Tensor, downs: Tensor) -> Tensor:
        """(token, slot, rank), for `downs` of (slot, rank, in) on the device."""
        low = functional.linear(rows.to(downs.dtype), downs.flatten(0, 1))
        return low.unflatten(1, (len(downs), -1))

    def expanded(self, low: Tensor, ups: Tensor) -> Tensor:
        """Each token's product with its own slot of `ups`, which is (slot, out, rank)."""
        is_own = self.slots[:, None] == torch.arange(len(ups), device=ups.device)
        own = torch.where(is_own[:, :, None], low, 0)
        return functional.linear(own.flatten(1), ups.transpose(0, 1).flatten(1))
