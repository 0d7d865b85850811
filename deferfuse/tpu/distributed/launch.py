"""Decides, before any worker starts, the variables that all of a job's ranks must agree on."""

import contextlib
import math
import socket
from collections.abc import Mapping

from deferfuse import config
from deferfuse.backends.tpu import slices
from deferfuse.backends.tpu.slices import ADDRESSES, TOPOLOGY, Topology
from deferfuse.distributed.addresses import LOOPBACK
from deferfuse.errors import ConfigurationError

# Where each host or worker works out the list for itself, ports cannot be picked by trying them.
_FIRST_PORT = 8476
_MASTER_PORT = 29500
_HOST_NUMBERS = ("NODE_RANK", "JOB_COMPLETION_INDEX", "TPU_WORKER_ID")
_THREE_AXES = ("v4", "v5p", "tpu7x")
# Beyond these many chips, slices of one size come in several shapes.
_LARGEST_USUAL = {2: 256, 3: 64}


def _number(given: Mapping[str, str], name: str, lowest: int, highest: int = 2**20) -> int | None:
    if name not in given:
        return None
    number = slices.parse_number(given[name])
    if number is None or not lowest <= number <= highest:
        raise ConfigurationError(
            f"{name}={given[name]!r} is not valid. Set it to a number from {lowest} to {highest}."
        )
    return number


def _host(name: str, text: str) -> str:
    host = text.strip()
    host = f"[{host}]" if ":" in host and not host.startswith("[") else host
    if not slices.is_host(host):
        raise ConfigurationError(f"{name} is not valid: {text!r} is no host name or IP address.")
    return host


def _hosts(given: Mapping[str, str], addresses: tuple[str, ...], nnodes: int | None) -> list[str]:
    name = ADDRESSES if addresses else "TPU_WORKER_HOSTNAMES"
    listed = [each.rpartition(":")[0] for each in addresses] or given.get(name, "").split(",")
    hosts = list(dict.fromkeys(_host(name, each) for each in listed if each.strip()))
    if nnodes not in (None, len(hosts) or 1):
        raise ConfigurationError(
            f"There are to be {nnodes} hosts, but {name} names {len(hosts)}. "
            "It must name every host of the job, in the same order on each."
        )
    return hosts if len(hosts) > 1 else ["localhost"]


def _free_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as stack:
        held = [stack.enter_context(socket.socket()) for _ in range(count)]
        for each in held:
            each.bind((LOOPBACK, 0))
        return [each.getsockname()[1] for each in held]


def _usual_shape(chips: int, axes: int) -> Topology:
    """Slices grow by doubling their last shortest axis, and a host is a square."""
    shape = [1, 1, 1]
    while math.prod(shape) < min(chips, _LARGEST_USUAL[axes]):
        growing = range(2 if math.prod(shape) < 4 else axes)
        shape[min(reversed(growing), key=shape.__getitem__)] *= 2
    return tuple(shape)


def _topology(given: Mapping[str, str], size: int, generation: str) -> Topology:
    if not generation:
        return (size, 1, 1)
    on_a_chip = (min(size, 2),) if generation == "tpu7x" else ()
    shapes = [_usual_shape(size // math.prod(on_a_chip), 3 if generation in _THREE_AXES else 2)]
    if "TPU_TOPOLOGY" in given:  # Kubernetes gives the whole slice's, which the job may not fill
        shapes.insert(0, slices.parse_topology(given["TPU_TOPOLOGY"], "TPU_TOPOLOGY")[:3])
    for shape in shapes:
        if math.prod(shape + on_a_chip) == size:
            return shape + on_a_chip
    raise ConfigurationError(
        f"No shape is known for a {generation} slice of {size} devices. Set {TOPOLOGY}."
    )


def _rendezvous(given: Mapping[str, str], hosts: list[str]) -> dict[str, object]:
    """What torchrun must be told when there are several hosts."""
    name = next((each for each in _HOST_NUMBERS if each in given), None)
    if name is None and ADDRESSES in given:
        return {}  # whoever listed the addresses has a launcher of their own
    if name is None:
        raise ConfigurationError(
            f"The job has {len(hosts)} hosts. Set {', '.join(_HOST_NUMBERS[:-1])} or "
            f"{_HOST_NUMBERS[-1]} to this one's position among them, from 0."
        )
    return {
        "NNODES": len(hosts),
        "NODE_RANK": _number(given, name, 0, len(hosts) - 1),
        "MASTER_ADDR": _host("MASTER_ADDR", given.get("MASTER_ADDR", hosts[0])).strip("[]"),
        "MASTER_PORT": _number(given, "MASTER_PORT", 1, 2**16 - 1) or _MASTER_PORT,
    }


def _given(nproc_per_node: int | None) -> tuple[dict[str, str], slices.Slice]:
    given, found = config.launch_variables(), slices.read()
    if not found.is_lone or nproc_per_node in (None, 1) or slices.attached_chips()[0]:
        return given, found
    replaced = (TOPOLOGY, ADDRESSES, "WORLD_SIZE")
    return {name: given[name] for name in given if name not in replaced}, slices.Slice((), ())


def variables(nnodes: int | None, nproc_per_node: int | None) -> dict[str, str]:
    """The job's variables. Each value is written anew from what was checked."""
    for name, count in (("nnodes", nnodes), ("nproc_per_node", nproc_per_node)):
        if count is not None and (type(count) is not int or count < 1):
            raise ValueError(f"{name} must be a positive integer, but got {count!r}.")
    given, found = _given(nproc_per_node)
    hosts = _hosts(given, found.addresses, nnodes or _number(given, "NNODES", 1))
    attached, generation = slices.attached_chips()
    stated = _number(given, "WORLD_SIZE", 1)
    on_each = _number(given, "TORCH_TPU_DEVICES_PER_HOST", 1) or attached or 1
    size = stated or found.size or len(hosts) * on_each
    source = f"WORLD_SIZE is {size}"
    if nproc_per_node is not None:
        size = len(hosts) * nproc_per_node
        source = f"{len(hosts)} x {nproc_per_node} processes were asked for"
    if stated not in (None, size):
        raise ConfigurationError(f"WORLD_SIZE is {stated}, but {source}. Unset it.")
    found.require_size(size, source)
    local, left_over = divmod(size, len(hosts))
    if left_over:
        raise ConfigurationError(f"{size} processes cannot be spread over {len(hosts)} hosts.")
    if 0 < attached < local:
        raise ConfigurationError(
            f"This machine has {attached} TPU devices, too few for {local} processes. For a job "
            "of several hosts, name them in TPU_WORKER_HOSTNAMES."
        )
    addresses = found.addresses
    if not addresses:
        chosen = _number(given, "TORCH_TPU_BASE_PORT", 1, 2**16 - local)
        first = chosen or (_FIRST_PORT if len(hosts) > 1 or "RANK" in given else None)
        ports = range(first, first + local) if first else _free_ports(local)
        addresses = tuple(f"{host}:{port}" for host in hosts for port in ports)
    decided = {
        TOPOLOGY: slices.format_topology(found.topology or _topology(given, size, generation)),
        ADDRESSES: ",".join(addresses),
        "WORLD_SIZE": size,
        **(_rendezvous(given, hosts) if len(hosts) > 1 else {}),
    }
    return {name: str(value) for name, value in decided.items()}


def set_tpu_launch_env(*, nnodes: int | None = None, nproc_per_node: int | None = None) -> None:
    """Set the variables that `python -m torch.tpu.distributed` prints, keeping any that are set.

    Call it in the process that starts the workers. It does not open the device.
    """
    decided, (given, _) = variables(nnodes, nproc_per_node), _given(nproc_per_node)
    config.export({name: value for name, value in decided.items() if name not in given})
