"""The bytes of a shared cache entry: a header, then the executable. Nothing in it is a pickle."""

import re
import struct

import xxhash

from deferfuse.cache.key import CacheKey

FORMAT_VERSION = 1
SUFFIX = ".deferfuse"
# An entry, or the lock or half-written file that goes with one. Nothing else is ever deleted.
OWN_FILE = re.compile(r"[0-9a-f]{16}(-[0-9a-f]{16}){2}\.deferfuse(\.lock|\.\w+\.partial)?")

_MAGIC = b"DEFERFUS"
_HEADER = struct.Struct("<8sI3qQ16s")  # magic, format version, key, length, checksum


def file_name(key: CacheKey) -> str:
    return f"{key}{SUFFIX}"


def _header(key: CacheKey, payload: bytes) -> bytes:
    return _HEADER.pack(_MAGIC, FORMAT_VERSION, *key, len(payload), xxhash.xxh3_128_digest(payload))


def seal(key: CacheKey, payload: bytes) -> bytes:
    return _header(key, payload) + payload


def unseal(key: CacheKey, data: bytes) -> bytes | None:
    """The payload, unless the entry is damaged, of another format or for another key."""
    payload = data[_HEADER.size :]
    return payload if data[: _HEADER.size] == _header(key, payload) else None
