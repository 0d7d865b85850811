"""Google's TPUs, through libtpu."""

import contextlib
import importlib.metadata
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar

import jax
import numpy as np
from jax import lax

from deferfuse import config
from deferfuse.backends.base import INEXACT, Backend, Options
from deferfuse.backends.tpu import chips, slices, sparse_cores
from deferfuse.compat.jax_internals import core, rule_of
from deferfuse.errors import DeviceUnavailableError

_OPTIONS: Options = {
    # It follows every path through the generator's rounds when random numbers feed a loop, as in
    # `multinomial`, and never ends.
    "xla_disable_hlo_passes": "while-loop-fusible-sinking",
}

_DOUBLES = tuple(map(np.dtype, (np.float64, np.complex128)))
_REFUSALS = {
    **dict.fromkeys(("convolution", "conv_tbc", "_trilinear"), (np.dtype(np.int64),)),
    **dict.fromkeys(("linalg_lu_factor_ex", "linalg_lu", "_linalg_solve_ex"), _DOUBLES),
    **dict.fromkeys(("linalg_inv_ex", "_linalg_det", "_linalg_slogdet"), _DOUBLES),
    **dict.fromkeys(("_fft_c2c", "_fft_r2c", "_fft_c2r"), _DOUBLES),
    **dict.fromkeys(("linalg_eig", "_linalg_eigvals", "_linalg_svd", "linalg_lstsq"), INEXACT),
}

# Their rules count in Python's default integer, which is 64 bits wide while deferfuse lowers.
_COUNTING = (
    lax.scan_p,
    lax.linalg.cholesky_p,
    lax.linalg.eigh_p,
    lax.linalg.lu_p,
    lax.linalg.lu_pivots_to_permutation_p,
    lax.linalg.qr_p,
)


def _types_in(parameters: dict[str, Any]) -> Iterator[Any]:
    for body in core.jaxprs_in_params(parameters):
        for equation in body.eqns:
            yield from (each.aval for each in (*equation.invars, *equation.outvars))
            yield from _types_in(equation.params)


def _is_wide(kind: Any) -> bool:
    return str(getattr(kind, "dtype", "")) in ("int64", "uint64", "float64", "complex128")


def _narrow_rule(primitive: Any) -> Any:
    """JAX's own rule, with 64 bits switched off unless the call itself has them."""

    def rule(context: Any, *arguments: Any, **parameters: Any) -> Any:
        types = (*context.avals_in, *context.avals_out, *_types_in(parameters))
        with jax.enable_x64(any(map(_is_wide, types))):
            return rule_of(primitive, "tpu")(context, *arguments, **parameters)

    return rule


class TpuBackend(Backend):
    name = "tpu"
    cure = "Check that no other process holds the chip, and that JAX_PLATFORMS includes tpu."
    options = _OPTIONS
    lowering_rules = tuple((primitive, _narrow_rule(primitive)) for primitive in _COUNTING)
    # Some ops abort the compiler, and it refuses any result whose layout it would change.
    refused_dtypes = (np.dtype(np.complex128),)
    refusals = _REFUSALS
    default_precision = layer_precision = "default"
    own_options = ("xla_tpu_", "xla_sc_", "xla_jf_", "xla_msa_", "xla_mosaic_", "megascale_")
    largest_kernel_integer = 2**24  # a few sums of such stay within Mosaic's 32 bits
    has_mosaic = True
    cores: ClassVar[Mapping[str, str]] = {"dense": "device", "sparse": "tpu_sparsecore"}

    @contextlib.contextmanager
    def starting(self) -> Iterator[None]:
        with (
            config.overriding(slices.libtpu_variables()),
            config.overriding(chips.variables_for_one_chip()),
            chips.loading_libtpu(),
        ):
            yield

    def own_device(self, devices: Sequence[Any]) -> Any:
        if len(devices) > 1 and config.world_size() > 1 and not config.is_set(*config.CHOSEN_CHIPS):
            raise DeviceUnavailableError(
                f"JAX was used before the tpu device, and has opened {len(devices)} chips, which "
                "the other ranks need. Make a tensor on the tpu device before the first JAX array."
            )
        return devices[0]

    def place(self, device: Any) -> tuple[Any, ...]:
        """Even `x + 1` compiles to other code on another chip of a slice."""
        members = [(each.id, tuple(each.coords)) for each in device.client.devices()]
        return (device.id, members) if len(members) > 1 else ()

    def can_group(self, devices: Sequence[Any]) -> bool:
        """It refuses devices that are no box within the slice, such as every second one."""
        if None in devices:
            return False
        places = [(*each.coords, each.core_on_chip) for each in devices]
        return math.prod(max(axis) - min(axis) + 1 for axis in zip(*places, strict=True)) == len(
            places
        )

    def cached_token(self, heads: int, features: int, dtype: np.dtype) -> tuple[int, ...]:
        """JAX's kernel needs heads that fill whole tiles. The other has tiles of tokens."""
        words, rest = divmod(2 * heads * dtype.itemsize, 4)
        fills_tiles = features == 128 and not rest and (words in (1, 2, 4) or words % 8 == 0)
        is_for_jax = fills_tiles and dtype in (np.float32, jax.numpy.bfloat16)
        return (2 * heads, features) if is_for_jax else (2 * heads * features,)

    def why_unavailable(self) -> str:
        return chips.describe_holders() + self.cure

    def identity(self) -> tuple[Any, ...]:
        versions = [each.version for each in importlib.metadata.distributions(name="libtpu")]
        return versions[:1], chips.without_launch_barrier(config.xla_flags()).split()

    def finish(self, module: Any) -> None:
        sparse_cores.unmark_refused(module)

    def join(self, own: Any, service: Any, host: str, rank: int, size: int) -> Any:
        return own  # libtpu has joined the slice already, by its own variables
