"""LoRA, through SGLang's own layers and its own pool of adapters."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import torch
from sglang.srt.lora.backend.base_backend import BaseLoRABackend
from sglang.srt.lora.layers import VocabParallelEmbeddingWithLoRA
from torch import Tensor

from deferfuse.serving.adapters import Adapters
from deferfuse.serving.refusals import refuse


class Products(BaseLoRABackend):
    """What SGLang's layers call in place of its kernels."""

    name, uses_max_rank_spaced_lora_layout = "torch_native", True
    adapters: Adapters

    def __init__(self, max_device_loras: int, device: torch.device, **_: Any) -> None:
        super().__init__(max_device_loras, device)
        self.batch_info = True  # so that every step has its adapters' ops
        self.scalings = torch.zeros(max_device_loras, 1)

    def forward_with_base(
        self,
        layer: Any,
        rows: Tensor,
        base: Callable[[], Tensor],
        downs: Tensor,
        ups: Tensor,
        _: Tensor,
        offsets: Sequence[int],
        all_reduce: Callable[[Tensor], Tensor] | None = None,
        **others: Any,
    ) -> Tensor:
        downs, ups, scalings = map(self.adapters.on_device, (downs, ups, self.scalings))
        if isinstance(layer, VocabParallelEmbeddingWithLoRA):
            low = downs.index_select(2, rows).permute(2, 0, 1)
        else:
            low = self.adapters.shrunk(rows, downs)
        lows = (low * scalings).to(ups.dtype).chunk(len(offsets) - 1, 2)
        parts = zip(lows, pairwise(offsets), strict=True)
        output = base()
        added = [self.adapters.expanded(each, ups[:, start:end]) for each, (start, end) in parts]
        output[:, : offsets[-1]] += torch.cat(added, 1)
        return all_reduce(output) if all_reduce else output


class Loader:
    def __init__(self, manager: Any) -> None:
        self._manager, pool, self._products = manager, manager.memory_pool, manager.lora_backend
        refuse({"LoRA in a mixture of experts": self._products.is_moe_lora})
        stacks = [self._products.scalings]

        def on_host(stack: Any) -> Any:
            if isinstance(stack, Tensor):
                stacks.append(torch.zeros_like(stack, device="cpu"))
                return stacks[-1]
            return stack and [*map(on_host, stack)]

        for kind in ("", "embedding_", "lm_head_"):
            for buffers in (getattr(pool, f"{kind}{each}_buffer") for each in "AB"):
                buffers.update({name: on_host(each) for name, each in buffers.items()})
        manager.update_lora_info()
        self.adapters = self._products.adapters = Adapters(stacks)
        self._uploaded: dict[int, str | None] = {}  # by slot
        for name in list(manager.loras):
            self.slots_for([name])

    def slots_for(self, names: Sequence[str | None]) -> list[int]:
        """None is the model without an adapter."""
        self._manager.fetch_new_loras({*names})
        slots = [*map(self._manager.memory_pool.get_buffer_id, names)]
        for slot, name in dict(zip(slots, names, strict=True)).items():
            if self._uploaded.get(slot) != name:
                self._products.scalings[slot] = self._manager.loras[name].scaling if name else 0
                self.adapters.upload(slot)
                self._uploaded[slot] = name
        return slots
