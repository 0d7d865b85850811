"""The `torch.tpu.distributed` module."""

from deferfuse.frontends.device.scopes import spmd_safe
from deferfuse.tpu.distributed.launch import set_tpu_launch_env
from deferfuse.tpu.distributed.meshes import topology_aware_mesh

__all__ = ["set_tpu_launch_env", "spmd_safe", "topology_aware_mesh"]


def __getattr__(name: str) -> int:
    """Setting one of these is harmless, and so allowed."""
    if name not in ("window_num_stripes", "window_stripe_chunk_mb"):
        raise AttributeError(f"module 'torch.tpu.distributed' has no attribute {name!r}")
    raise NotImplementedError(
        f"{name} has no value: it tunes one-sided transfers, which tpu_dist lacks."
    )
