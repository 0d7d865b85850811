"""A feature that a plugin lacks is refused by name, at the start or for one request."""

from collections.abc import Mapping
from typing import Any


def refuse(features: Mapping[str, Any], error: type[Exception] = NotImplementedError) -> None:
    """`features` says of each name whether it is used."""
    if names := [name for name, is_used in features.items() if is_used]:
        raise error(f"Serving on the tpu device does not support {', '.join(names)}.")
