"""A store at any fsspec URL, such as gs://bucket/folder or s3://bucket/folder."""

import contextlib
import secrets
from functools import cached_property
from typing import Any

import fsspec

from deferfuse import config
from deferfuse.cache.entry import OWN_FILE
from deferfuse.cache.store import StoredFile

# An upload to these shows whole or not at all, and a rename is a second copy.
_OBJECT_STORES = ("s3", "s3a", "gs", "gcs", "abfs", "az")
_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs"}


def _plain_gcs() -> Any:
    """gcsfs's default class first asks for the bucket's layout over gRPC, for up to 30 s."""
    options = config.prepare_gcsfs()
    from gcsfs.core import GCSFileSystem

    return GCSFileSystem(use_listings_cache=False, **options)


class Remote:
    def __init__(self, url: str) -> None:
        self._url = url
        self._protocol, _, rest = url.partition("://")
        self._is_gcs = _EXTRAS.get(self._protocol) == "gcs"
        # A URL may hold a password, and the location is shown in warnings.
        self.location = f"{self._protocol}://{rest.rpartition('@')[2]}"

    @cached_property
    def _opened(self) -> tuple[Any, str]:
        try:
            if self._is_gcs:
                system, root = _plain_gcs(), self._url.partition("://")[2]
            else:
                system, root = fsspec.core.url_to_fs(self._url, use_listings_cache=False)
        except ImportError as error:
            if self._protocol not in _EXTRAS:
                raise
            raise ImportError(f"it needs deferfuse's `{_EXTRAS[self._protocol]}` extra") from error
        return system, root.rstrip("/")

    def connect(self) -> None:
        _ = self._opened

    def size(self, name: str) -> int | None:
        system, root = self._opened
        try:
            if self._is_gcs:
                # Its `size` would also list the bucket, which needs a permission of its own.
                bucket, _, key = f"{root}/{name}".partition("/")
                return int(system.call("GET", "b/{}/o/{}", bucket, key, json_out=True)["size"])
            return int(system.size(f"{root}/{name}"))
        except FileNotFoundError:
            return None

    def read(self, name: str) -> bytes | None:
        system, root = self._opened
        try:
            return bytes(system.cat_file(f"{root}/{name}"))
        except FileNotFoundError:
            return None

    def write(self, name: str, data: bytes) -> None:
        system, root = self._opened
        if self._protocol in _OBJECT_STORES:
            system.pipe_file(f"{root}/{name}", data)
            return
        system.makedirs(root, exist_ok=True)
        partial = f"{root}/{name}.{secrets.token_hex(8)}.partial"
        system.pipe_file(partial, data)
        system.mv(partial, f"{root}/{name}")

    def files(self) -> list[StoredFile]:
        system, root = self._opened
        try:
            listing = system.ls(root, detail=True)
        except FileNotFoundError:
            return []
        names = [
            (each["name"].rpartition("/")[2], each) for each in listing if each["type"] == "file"
        ]
        return [
            StoredFile(name, int(each["size"]), _written(each))
            for name, each in names
            if OWN_FILE.fullmatch(name)
        ]

    def delete(self, name: str) -> None:
        system, root = self._opened
        with contextlib.suppress(FileNotFoundError):
            system.rm_file(f"{root}/{name}")


def _written(details: dict[str, Any]) -> float:
    """Object stores do not note reads, and each has its own name for the time of writing."""
    moment = details.get("mtime") or details.get("LastModified") or details.get("created") or 0
    return float(moment.timestamp() if hasattr(moment, "timestamp") else moment)
