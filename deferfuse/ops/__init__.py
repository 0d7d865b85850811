"""Lowerings, one module for each family of ops, and the means to trace them."""

import importlib
import pkgutil
from functools import cache
from pathlib import Path

import xxhash

PACKAGE = Path(__file__).parent.parent


@cache
def load() -> None:
    """Import every family, which fills the registry."""
    for module in pkgutil.walk_packages(__path__, f"{__name__}."):
        importlib.import_module(module.name)


@cache
def source_version() -> int:
    """A hash of the whole package, so that no move of a file can leave a stale executable."""
    digest = xxhash.xxh3_64()
    for path in sorted(PACKAGE.rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.intdigest()
