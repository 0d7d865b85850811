"""vLLM's attention layers, by the paged attention op. Their metadata is the step's `Batch`."""

from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm.v1.attention.backend import AttentionBackend, AttentionImpl

from deferfuse.serving import sizing
from deferfuse.serving.batches import Batch
from deferfuse.serving.caches import Cache
from deferfuse.serving.refusals import refuse


class PagedAttention(AttentionImpl):
    cache: Cache

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: Any,
        sliding_window: int | None,
        kv_cache_dtype: str,
        logits_soft_cap: float | None,
        attn_type: str,
        kv_sharing_target_layer_name: str | None,
        **others: Any,
    ) -> None:
        refuse(
            {
                "ALiBi": alibi_slopes is not None,
                "layers that share a KV cache": kv_sharing_target_layer_name,
                **{f"attention with {name}": each is not None for name, each in others.items()},
            }
        )
        self.num_heads, self.head_size, self.num_kv_heads = num_heads, head_size, num_kv_heads
        self.scale, self.kv_cache_dtype = float(scale), kv_cache_dtype
        self._window, self._soft_cap = sliding_window, logits_soft_cap

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: Batch,
        output: Tensor,
        **_: Any,
    ) -> Tensor:
        settings = self.scale, self._window, self._soft_cap
        return output.copy_(self.cache.attend(attn_metadata, (query, key, value), *settings))


class PagedBackend(AttentionBackend):
    supported_dtypes: ClassVar = [torch.float32, torch.bfloat16, torch.float16]

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_impl_cls() -> type[PagedAttention]:
        return PagedAttention

    @staticmethod
    def get_builder_cls() -> type:
        raise NotImplementedError(
            "Serving on the tpu device does not support chunked local attention."
        )

    @classmethod
    def get_preferred_block_size(cls, default_block_size: int) -> int:
        return sizing.defaults().page
