"""One layer's keys and values."""

from collections.abc import Sequence

import torch
from torch import Tensor

from deferfuse.backends.pjrt import client
from deferfuse.config import DEVICE_NAME
from deferfuse.ops.dtypes import FROM_TORCH
from deferfuse.serving.batches import Batch


class Cache:
    def __init__(
        self,
        pages: tuple[int, int],
        heads: tuple[int, int],
        dtype: torch.dtype,
        scales: tuple[float, float] = (1, 1),
    ) -> None:
        """Each pair is a count and a size. Keys and values are stored divided by `scales`."""
        row = client.backend().cached_token(*heads, FROM_TORCH[dtype])
        self.tensor = torch.zeros(*pages, *row, dtype=dtype, device=DEVICE_NAME)
        self._scales = scales

    def attend(
        self,
        batch: Batch,
        heads: Sequence[Tensor],
        scale: float,
        window: int | None = None,
        soft_cap: float | None = None,
    ) -> Tensor:
        """`heads` are the queries, keys and values: (token, head, feature)."""
        if self.tensor.itemsize > 1:
            return batch.attend(heads, self.tensor, scale, window, soft_cap or None)
        most = torch.finfo(self.tensor.dtype).max  # beyond which a cast gives NaN
        pairs = zip(heads[1:], self._scales, strict=True)
        stored = [(each.float() / by).clamp(-most, most) for each, by in pairs]
        settings = scale * self._scales[0], window, soft_cap or None
        return batch.attend([heads[0], *stored], self.tensor, *settings) * self._scales[1]
