"""The seam between the tiers and the places that hold their files."""

from typing import NamedTuple, Protocol

from deferfuse.cache.entry import SUFFIX


class StoredFile(NamedTuple):
    name: str
    size: int
    used: float  # when it was last read or written, in seconds since the epoch


class Store(Protocol):
    """A flat folder that other processes change too. Any method may raise or hang."""

    location: str

    def connect(self) -> None:
        """Do what only the first use needs, such as imports and a search for credentials."""

    def size(self, name: str) -> int | None:
        """The file's length, or None if it is absent."""

    def read(self, name: str) -> bytes | None:
        """The file's bytes, or None if it is absent."""

    def write(self, name: str, data: bytes) -> None:
        """Publish atomically, replacing any old file."""

    def files(self) -> list[StoredFile]:
        """deferfuse's own files, and no others."""

    def delete(self, name: str) -> None:
        """Remove the file, if it is still there."""


def prune(store: Store, limit: int, *, abandoned_before: float) -> list[StoredFile]:
    """Delete the least recently used entries beyond `limit` bytes, and return those that stay."""
    kept: list[StoredFile] = []
    total = 0
    for file in sorted(store.files(), key=lambda each: -each.used):
        if not file.name.endswith(SUFFIX):
            # A lock or a partial file may belong to a writer that is still at work.
            if file.used < abandoned_before:
                store.delete(file.name)
            continue
        total += file.size
        if total > limit or limit == 0:
            store.delete(file.name)
        else:
            kept.append(file)
    return kept
