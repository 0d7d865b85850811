"""The `torch.tpu.distributed` module."""

from deferfuse.frontends.device.scopes import spmd_safe
from deferfuse.tpu.distributed.launch import set_tpu_launch_env
from deferfuse.tpu.distributed.meshes import topology_aware_mesh

__all__ = ["set_tpu_launch_env", "spmd_safe", "topology_aware_mesh"]
