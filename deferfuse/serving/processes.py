"""What an engine's processes must be told before they open the device."""

from deferfuse import config
from deferfuse.backends.tpu import slices
from deferfuse.tpu.distributed import set_tpu_launch_env


def prepare_for_workers(count: int, hosts: int) -> None:
    """In the process that starts them."""
    # Without a tier to keep them, every start would compile the steps again.
    config.suggest({"TORCH_TPU_TIER2_COMPILATION_CACHE": "serving"})
    if count > 1 and slices.attached_chips()[0]:
        set_tpu_launch_env(nnodes=hosts, nproc_per_node=count // hosts)


def take_chip(local_rank: int) -> None:
    config.export({"LOCAL_RANK": str(local_rank)})
