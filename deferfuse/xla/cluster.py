"""A PjRt client whose devices belong to several processes, one to each."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from jax._src.lib import _jax, xla_client

from deferfuse import config
from deferfuse.xla import client

_PROXIES = ("grpc_proxy", "https_proxy", "http_proxy")
_devices: list[Any] = []


@dataclass
class Connection:
    device: Any
    service: Any  # the client of PjRt's coordination service

    def close(self) -> None:
        """Without this the process aborts when the service stops. The device keeps working."""
        self.service.shutdown()


@contextlib.contextmanager
def polite_threads() -> Iterator[None]:
    """Threads started in here do not preempt whoever wakes them.

    Gloo's poller spins on a lock that its waker holds. Where cores are scarce, it would take the
    waker's core until the next scheduler tick, which adds 4 ms to a collective.
    """
    policy, priority = os.sched_getscheduler(0), os.sched_getparam(0)
    changed = False
    if policy == os.SCHED_OTHER:
        with contextlib.suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, priority)
            changed = True
    try:
        yield
    finally:
        if changed:
            os.sched_setscheduler(0, policy, priority)


def connect(address: str, host: str, rank: int, size: int, heartbeat: int) -> Connection:
    """Every process calls this at about the same time. The one in use is not yet replaced."""
    # gRPC would ask a web proxy for the coordinator, even on loopback.
    direct = {"no_grpc_proxy": address.rpartition(":")[0].strip("[]")}
    with config.defaults(direct if config.is_set(*_PROXIES) else {}):
        service = _jax.get_distributed_runtime_client(
            address, rank, heartbeat_timeout=heartbeat, shutdown_on_destruction=False
        )
        service.connect()
    if client.platform() == "tpu":
        # libtpu has joined the slice already, by its own variables.
        return Connection(client.device(), service)
    if client.platform() == "cuda":
        options = {
            **xla_client.generate_pjrt_gpu_plugin_options(),
            "node_id": rank,
            "num_nodes": size,
            "visible_devices": [client.device().local_hardware_id],
            "preallocate": False,
        }
        shared = xla_client.make_c_api_client("cuda", options, service)
    else:
        with polite_threads():
            gloo = _jax.make_gloo_tcp_collectives(service, hostname=host)
        shared = xla_client.make_cpu_client(
            distributed_client=service,
            node_id=rank,
            num_nodes=size,
            collectives=gloo,
            num_devices=1,
        )
    return Connection(shared.local_devices()[0], service)


def assign(device_ids: Sequence[int]) -> None:
    """Say which device each rank has. A device's id is not its rank."""
    known = {device.id: device for device in client.device().client.devices()}
    if len(set(device_ids)) < len(device_ids) or not known.keys() >= set(device_ids):
        raise RuntimeError(
            f"The ranks have the devices {list(device_ids)}, but each needs its own of "
            f"{sorted(known)}. On a TPU, export what `python -m torch.tpu.distributed` prints."
        )
    _devices[:] = [known[identity] for identity in device_ids]


def devices_of(ranks: Sequence[int]) -> list[Any]:
    """The devices that a module runs on. With no ranks, that is this process's own."""
    return [_devices[rank] for rank in ranks] or [client.device()]
