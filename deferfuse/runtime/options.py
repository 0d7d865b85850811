"""The compiler options that the user has chosen. It imports no jax, so they can be set early."""

from typing import Any

ChosenOptions = tuple[tuple[str, Any], ...]


# What a region that is cut now is compiled with. It changes only under the scheduler's lock.
chosen: ChosenOptions = ()
