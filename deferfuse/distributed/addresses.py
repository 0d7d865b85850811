"""Chooses the address that a rank listens on: loopback, unless the ranks span several hosts."""

import fcntl
import ipaddress
import json
import os
import socket
import struct
from pathlib import Path
from typing import Any

from deferfuse import config
from deferfuse.errors import ConfigurationError

LOOPBACK = "127.0.0.1"
_GET_INTERFACE_ADDRESS = 0x8915  # SIOCGIFADDR


def family_of(host: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in host else socket.AF_INET


def _network_identity() -> str:
    """Equal for processes that share a loopback interface. Containers may share a host name."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{socket.gethostname()} {boot} {os.stat('/proc/self/ns/net').st_ino}"
    except OSError:
        return socket.gethostname()


def _route_to(host: str) -> str:
    """This machine's address on the way to `host`. Connecting a UDP socket sends nothing."""
    try:
        choices = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)
        family, kind, _, _, address = min(choices, key=lambda each: each[0] != socket.AF_INET)
        with socket.socket(family, kind) as probe:
            probe.connect(address)
            return str(probe.getsockname()[0])
    except OSError:
        return LOOPBACK


def _address_of(interface: str) -> str:
    try:
        with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
            request = struct.pack("256s", interface.encode())
            return socket.inet_ntoa(fcntl.ioctl(probe, _GET_INTERFACE_ADDRESS, request)[20:24])
    except OSError as error:
        raise ConfigurationError(
            f"GLOO_SOCKET_IFNAME={interface!r} is not an interface with an IPv4 address: {error}"
        ) from None


def _store_host(store: Any) -> str:
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    return str(getattr(store, "host", None) or socket.gethostname())


def gather(store: Any, topic: str, rank: int, size: int, note: Any) -> list[Any]:
    store.set(f"{topic}/{rank}", json.dumps(note))
    return [json.loads(store.get(f"{topic}/{other}")) for other in range(size)]


def choose(store: Any, rank: int, size: int) -> str:
    """Every rank calls this."""
    if len(set(gather(store, "network", rank, size, _network_identity()))) == 1:
        return LOOPBACK
    interface = config.network_interface()
    own = _address_of(interface) if interface else _route_to(_store_host(store))
    routes = gather(store, "route", rank, size, own)
    outward = [each for each in routes if not ipaddress.ip_address(each).is_loopback]
    if not outward:
        raise ConfigurationError(
            "The ranks are on several hosts, but know only loopback addresses. Set MASTER_ADDR to "
            "an address that all can reach, or name an interface in GLOO_SOCKET_IFNAME."
        )
    # The store's own host often knows its name as 127.0.1.1.
    return own if own in outward else _route_to(outward[0])
