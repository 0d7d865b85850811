"""Lowerings, one module for each family of ops, and the means to trace them."""

import importlib
import pkgutil
from functools import cache
from pathlib import Path

import xxhash


@cache
def load() -> None:
    """Import every family, which fills the registry."""
    for module in pkgutil.walk_packages(__path__, f"{__name__}."):
        importlib.import_module(module.name)


@cache
def source_version() -> int:
    """A hash of all the code that decides what StableHLO a key stands for."""
    package = Path(__file__).parent.parent
    digest = xxhash.xxh3_64()
    for folder in ("graph", "bounds", "ops", "xla"):
        for path in sorted((package / folder).rglob("*.py")):
            digest.update(path.read_bytes())
    return digest.intdigest()
