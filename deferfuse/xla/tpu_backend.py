"""What JAX's lowering rules need in order to suit a TPU."""

from collections.abc import Iterator
from typing import Any

import jax
from jax import lax
from jax._src import core
from jax._src.interpreters import mlir

OPTIONS: dict[str, bool | int | str] = {
    # It follows every path through the generator's rounds when random numbers feed a loop, as in
    # `multinomial`, and never ends.
    "xla_disable_hlo_passes": "while-loop-fusible-sinking",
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
        entry = mlir._platform_specific_lowerings["tpu"].get(primitive)
        entry = entry or mlir._lowerings[primitive]
        types = (*context.avals_in, *context.avals_out, *_types_in(parameters))
        with jax.enable_x64(any(map(_is_wide, types))):
            return entry.rule(context, *arguments, **parameters)

    return rule


_RULES: Any = tuple((primitive, _narrow_rule(primitive)) for primitive in _COUNTING)
LOWERING_PARAMETERS = mlir.LoweringParameters(override_lowering_rules=_RULES)
