"""The compiler options that the user has chosen. It imports no jax, so they can be set early."""

from collections.abc import Mapping
from typing import Any

ChosenOptions = tuple[tuple[str, Any], ...]

EXCESS_PRECISION = "xla_allow_excess_precision"
_DISABLED_PASSES = "xla_disable_hlo_passes"
# Only libtpu knows these, and a script that sets them must still run elsewhere.
_TPU_PREFIXES = ("xla_tpu_", "xla_sc_", "xla_jf_", "xla_msa_", "xla_mosaic_", "megascale_")

# What a region that is cut now is compiled with. It changes only under the runtime's lock.
chosen: ChosenOptions = ()


def merged(defaults: Mapping[str, Any], extra: ChosenOptions, platform: str) -> dict[str, Any]:
    """What to hand to this platform's compiler."""
    options = dict(defaults)
    for name, value in extra:
        if name == _DISABLED_PASSES and name in options:
            options[name] = f"{options[name]},{value}"
        elif platform == "tpu" or not name.startswith(_TPU_PREFIXES):
            options[name] = value
    return options
