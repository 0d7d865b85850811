"""A feature that a plugin lacks is refused by name, at the start or for one request."""

import fnmatch
from collections.abc import Mapping
from typing import Any


def refuse(features: Mapping[str, Any], error: type[Exception] = NotImplementedError) -> None:
    """`features` says of each name whether it is used."""
    if names := [name for name, is_used in features.items() if is_used]:
        raise error(f"Serving on the tpu device does not support {', '.join(names)}.")


def changed(
    given: Mapping[str, Any], defaults: Mapping[str, Any], patterns: str
) -> dict[str, bool]:
    """For `refuse`: the fields that match a pattern, and whether each differs from its default.

    None stands for the default, and all that are false are alike.
    """
    names = (name for each in patterns.split() for name in fnmatch.filter(defaults, each))
    pairs = {name: (given[name], defaults[name]) for name in names}
    return {
        name: own is not None and own != usual and bool(own or usual)
        for name, (own, usual) in pairs.items()
    }
