"""The `torch.tpu.distributed` module."""

from deferfuse.distributed.scopes import spmd_safe

__all__ = ["spmd_safe"]
