"""LoRA, through vLLM's own layers and its own loading of adapters."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from vllm.logger import init_logger
from vllm.lora.layers import BaseLayerWithLoRA
from vllm.lora.worker_manager import LRUCacheWorkerLoRAManager
from vllm.model_executor.models.interfaces import supports_lora

from deferfuse.config import DEVICE_NAME
from deferfuse.serving.adapters import Adapters
from deferfuse.serving.vllm.requests import Request

logger = init_logger("vllm.deferfuse")


class Products:
    """What vLLM's layers call in place of its Punica kernels. Each adds to `output`."""

    adapters: Adapters

    def __init__(self, *sizes: Any, **others: Any) -> None:
        self.vocabulary = 0

    def _of(self, rows: Tensor, downs: Tensor, ups: Tensor) -> Tensor:
        downs, ups = (self.adapters.on_device(each)[:, 0] for each in (downs, ups))
        return self.adapters.expanded(self.adapters.shrunk(rows, downs), ups)

    def add_lora_linear(
        self, output: Tensor, rows: Tensor, downs: Sequence[Tensor], ups: Sequence[Tensor], *_: Any
    ) -> None:
        output += torch.cat([self._of(rows, *each) for each in zip(downs, ups, strict=True)], 1)

    def add_lora_logits(
        self, output: Tensor, rows: Tensor, downs: Tensor, ups: Tensor, _: float
    ) -> None:
        output[:, : ups.shape[2]] += self._of(rows, downs, ups)

    def add_lora_embedding(self, output: Tensor, low: Tensor, ups: Tensor, **_: Any) -> None:
        output += self.adapters.expanded(low[:, None], self.adapters.on_device(ups)[:, 0])

    @property
    def _embeddings_indices(self) -> Tensor:
        return self.adapters.slots.clamp(min=0) * self.vocabulary


class Loader:
    def __init__(self, model: Any, config: Any) -> None:
        if not supports_lora(model):
            raise ValueError(f"{type(model).__name__} does not support LoRA.")
        device = torch.device(DEVICE_NAME)
        self.manager = LRUCacheWorkerLoRAManager(config, device, model.embedding_modules)
        self.manager.create_lora_manager(model, config)
        self._slots = model.lora_manager
        layers = [each for each in model.modules() if isinstance(each, BaseLayerWithLoRA)]
        self.adapters = Adapters([stack for each in layers for stack in _moved_to_host(each)])
        for layer in layers:
            layer.punica_wrapper.adapters = self.adapters
            if hasattr(layer, "lora_a_stacked_2d"):
                layer.lora_a_stacked_2d = self.adapters.on_device(layer.lora_a_stacked).flatten(
                    0, 1
                )
                layer.punica_wrapper.vocabulary = layer.lora_a_stacked.shape[1]
        self._uploaded: dict[int, Any] = {}  # by slot

    def _upload(self, number: int) -> None:
        slot, lora = self._slots.lora_index_to_id.index(number), self._slots.get_adapter(number)
        if self._uploaded.get(slot) is not lora:
            self.adapters.upload(slot)
            self._uploaded[slot] = lora

    def add(self, request: Any) -> bool:
        """It takes a slot, from the adapter that was used least recently."""
        number, earlier = request.lora_int_id, self._slots.get_adapter(request.lora_int_id)
        try:
            is_loaded: bool = self.manager.add_adapter(request)
            self._upload(number)
        except Exception:
            if self._slots.get_adapter(number) is not earlier:
                self.manager.remove_adapter(number)
            raise
        return is_loaded

    def pin(self, number: int) -> bool:
        is_pinned: bool = self.manager.pin_adapter(number)
        self._upload(number)
        return is_pinned

    def slots_for(self, requests: Mapping[str, Request]) -> tuple[dict[str, int], set[str]]:
        """Also the requests whose adapters cannot be loaded."""
        loras = {name: each.lora for name, each in requests.items() if each.lora}
        # An adapter that has been loaded again has its old name, and a new number.
        wanted, active = (
            {each.lora_int_id: each for each in loras.values()},
            self._slots.lora_index_to_id,
        )
        # Those that have a slot go first, so that none of them loses it.
        for number in sorted(wanted, key=lambda each: each not in active):
            try:
                self.add(wanted[number])
            except Exception:
                logger.exception(
                    "The adapter %s could not be loaded.", wanted.pop(number).lora_name
                )
        for lora in loras.values():
            lora.load_inplace = False  # or every step of its request would read it again
        numbers = {name: each.lora_int_id for name, each in loras.items()}
        slots = {name: active.index(each) for name, each in numbers.items() if each in wanted}
        return slots, loras.keys() - slots.keys()


def _moved_to_host(layer: Any) -> list[Tensor]:
    stacks: list[Tensor] = []
    for name in ("lora_a_stacked", "lora_b_stacked"):
        stacked = getattr(layer, name)
        parts = stacked if isinstance(stacked, tuple) else (stacked,)
        stacks += (moved := tuple(torch.zeros_like(each, device="cpu") for each in parts))
        setattr(layer, name, moved if isinstance(stacked, tuple) else moved[0])
    return stacks
