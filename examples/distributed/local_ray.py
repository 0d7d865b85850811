"""A Ray cluster of this machine that talks to nobody else. Import this before Ray."""

import os
from unittest import mock

# Ray reads these as it is imported: send no usage reports, and listen on loopback alone.
os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")
# deferfuse gives each rank its chip.
os.environ["RAY_EXPERIMENTAL_NOSET_TPU_VISIBLE_CHIPS"] = "1"
# Unless all four are set, a node with TPUs asks a cloud metadata server for them.
SLICE = {
    "TPU_ACCELERATOR_TYPE": "v6e-4",
    "TPU_TOPOLOGY": "2x2",
    "TPU_NAME": "local",
    "TPU_WORKER_ID": "0",
}


def start(cores: int, chips: int = 0) -> None:
    """The chips are only Ray's labels. Without real ones, the CPU runs the device."""
    import ray

    for name, value in SLICE.items() if chips else ():
        os.environ[name] = os.environ.get(name) or value
    # Even with the dashboard and usage reports off, Ray's API server asks three clouds' metadata
    # servers where it is.
    with mock.patch("ray._private.node.Node.start_api_server"):
        ray.init(
            address="local",
            num_cpus=cores,
            resources={"TPU": chips},
            include_dashboard=False,
            object_store_memory=2**27,
        )
