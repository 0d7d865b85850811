"""A PjRt client whose devices belong to several processes, one to each."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from deferfuse import config
from deferfuse.backends.pjrt import client
from deferfuse.compat.jax_internals import pjrt

_PROXIES = ("grpc_proxy", "https_proxy", "http_proxy")
_devices: list[Any] = []


@dataclass
class Connection:
    device: Any
    service: Any  # the client of PjRt's coordination service

    def close(self) -> None:
        """Without this the process aborts when the service stops. The device keeps working."""
        self.service.shutdown()


def connect(address: str, host: str, rank: int, size: int, heartbeat: int) -> Connection:
    """Every process calls this at about the same time. The one in use is not yet replaced."""
    # gRPC would ask a web proxy for the coordinator, even on loopback.
    direct = {"no_grpc_proxy": address.rpartition(":")[0].strip("[]")}
    with config.defaults(direct if config.is_set(*_PROXIES) else {}):
        service = pjrt.get_distributed_runtime_client(
            address, rank, heartbeat_timeout=heartbeat, shutdown_on_destruction=False
        )
        service.connect()
    return Connection(client.backend().join(client.device(), service, host, rank, size), service)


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
