"""The slice that a job's processes form: its two variables, checked and put in libtpu's terms.

This imports no jax, since every process group checks the variables.
"""

import contextlib
import ipaddress
import math
import re
from dataclasses import dataclass

from deferfuse import config
from deferfuse.errors import ConfigurationError

TOPOLOGY = "TORCH_TPU_TOPOLOGY"
ADDRESSES = "TORCH_TPU_SLICEBUILDER_ADDRESSES"
_CURE = "Unset both variables, or export what `python -m torch.tpu.distributed` prints."
_HOST_NAME = re.compile(r"\w[\w.-]{0,252}", re.ASCII)

Topology = tuple[int, ...]  # chips along x, y and z, and then devices on a chip, if it has several

_place: tuple[int, int] | None = None  # rank and world size, once a process group knows them


def is_host(text: str) -> bool:
    """A name, an IPv4 address, or an IPv6 address in brackets."""
    if not re.fullmatch(r"\[[0-9a-fA-F:.]+\]", text):
        return bool(_HOST_NAME.fullmatch(text))
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(text[1:-1]).version == 6
    return False


def parse_number(text: str) -> int | None:
    return int(text) if re.fullmatch(r"[0-9]{1,9}", text.strip()) else None


def parse_topology(text: str, name: str = TOPOLOGY) -> Topology:
    sizes = [parse_number(part) or 0 for part in re.split("[,xX]", text)]
    if not all(sizes) or len(sizes) > 4:
        raise ConfigurationError(
            f"{name}={text!r} is not valid. Set it to the slice's positive sizes, such as 2,2,1 "
            "or 2x2x1, with a fourth where each chip is several devices."
        )
    return (*sizes, *[1] * (3 - len(sizes)))


def parse_addresses(text: str) -> tuple[str, ...]:
    addresses: dict[str, None] = {}
    for position, entry in enumerate(text.strip().removesuffix(",").split(","), 1):
        host, colon, digits = entry.strip().rpartition(":")
        port = parse_number(digits) or 0
        address = f"{host.lower()}:{port}"
        if not colon or not is_host(host):
            fault = "is not host:port"
        elif not 0 < port < 2**16:
            fault = "needs a port from 1 to 65535"
        elif address in addresses:
            fault = "is there twice"
        else:
            addresses[address] = None
            continue
        raise ConfigurationError(
            f"{ADDRESSES} is not valid: entry {position}, {entry!r}, {fault}. "
            "Set it to one host:port for each process, with commas between them."
        )
    return tuple(addresses)


def format_topology(topology: Topology) -> str:
    return ",".join(map(str, topology))


@dataclass(frozen=True)
class Slice:
    """Either part is empty if its variable is not set."""

    topology: Topology
    addresses: tuple[str, ...]

    @property
    def size(self) -> int | None:
        return math.prod(self.topology) if self.topology else len(self.addresses) or None

    @property
    def is_lone(self) -> bool:
        """Off a TPU the launcher describes one device, and a job of any size may follow."""
        return bool(self.topology) and len(self.addresses) == 1

    def require_size(self, size: int, source: str) -> None:
        if self.topology and self.size != size:
            claim = f"{TOPOLOGY}={format_topology(self.topology)} has {self.size} devices"
        elif self.addresses and len(self.addresses) != size:
            claim = f"{ADDRESSES} has {len(self.addresses)} addresses"
        else:
            return
        raise ConfigurationError(f"{claim}, but {source}. A process has one device. {_CURE}")


def read() -> Slice:
    given = config.launch_variables()
    found = Slice(
        parse_topology(given[TOPOLOGY]) if TOPOLOGY in given else (),
        parse_addresses(given[ADDRESSES]) if ADDRESSES in given else (),
    )
    if found.topology and found.size is not None:
        source = f"{TOPOLOGY}={format_topology(found.topology)} has {found.size} devices"
        found.require_size(found.size, source)
    return found


def _world_size() -> int | None:
    if _place is not None:
        return _place[1]
    return config.world_size() if "WORLD_SIZE" in config.launch_variables() else None


def check(world_size: int | None = None) -> None:
    """Raise if the variables are malformed, or describe another number of processes."""
    found = read()
    if found.size is not None and not found.is_lone and (size := world_size or _world_size()):
        found.require_size(size, f"WORLD_SIZE is {size}")


def take_place(rank: int, world_size: int) -> None:
    """A process group's word outranks the variables, which `multiprocessing.spawn` does not set."""
    global _place
    check(world_size)
    _place = rank, world_size


def _rank(size: int) -> int | None:
    if _place is not None:
        return _place[0]
    text = config.launch_variables().get("RANK", "-1")
    rank = parse_number(text)
    if text != "-1" and (rank is None or rank >= size):
        raise ConfigurationError(f"RANK={text!r} is not valid. The slice has {size} processes.")
    return rank


def _own_chip(addresses: tuple[str, ...], rank: int) -> dict[str, str]:
    local_rank = config.local_rank()
    if local_rank is None:
        hosts = [address.rpartition(":")[0] for address in addresses]
        local_rank = hosts[:rank].count(hosts[rank])
    given = config.launch_variables()
    name = next((each for each in config.CHOSEN_CHIPS if each in given), None)
    if name is None:
        return {"LOCAL_RANK": str(local_rank)}
    # One chip was chosen for this process. Several were chosen for the whole host.
    chosen = [chip.strip() for chip in given[name].split(",")]
    if 1 < len(chosen) <= local_rank:
        raise ConfigurationError(f"{name}={given[name]!r} has no chip for local rank {local_rank}.")
    return dict.fromkeys(config.CHOSEN_CHIPS, chosen[local_rank if len(chosen) > 1 else 0])


def libtpu_variables() -> dict[str, str]:
    """What makes libtpu join the slice. Nothing, for a process that is not one of its ranks."""
    found = read()
    if found.size is None or (rank := _rank(found.size)) is None:
        return {}
    if size := _world_size():
        found.require_size(size, f"WORLD_SIZE is {size}")
    if not found.topology or not found.addresses:
        if found.size == 1:
            return {}
        present, absent = (TOPOLOGY, ADDRESSES) if found.topology else (ADDRESSES, TOPOLOGY)
        raise ConfigurationError(f"{present} is set, but a TPU also needs {absent}. {_CURE}")
    bounds, one = format_topology(found.topology), format_topology((1,) * len(found.topology))
    return {
        **_own_chip(found.addresses, rank),
        "CLOUD_TPU_TASK_ID": str(rank),
        "TPU_PROCESS_ADDRESSES": ",".join(found.addresses),
        "TPU_PROCESS_PORT": found.addresses[rank].rpartition(":")[2],
        **dict.fromkeys(config.SLICE_BOUNDS, bounds),
        **dict.fromkeys(config.CHIP_BOUNDS, one),
        "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
    }


def attached_chips() -> tuple[int, str]:
    """The number of this machine's TPU devices, and their generation. It opens none of them."""
    if config.platform() not in (None, "tpu"):
        return 0, ""
    from deferfuse.backends.tpu import chips
    from deferfuse.compat import jax_internals

    count = chips.count()
    return count, jax_internals.tpu_chips()[1].name if count else ""
