"""XLA's own `exp` makes no denormal number, and its `log` and `rsqrt` take none.

So each gets its operand moved into the normal range, and its result moved back.
"""

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from deferfuse.compat.jax_internals import mlir, rule_of

_Change = Callable[[Array], Array]

_SHIFT, _SCALE = 64, 2.0**64


def _underflows(exponent: Array) -> Array:
    return exponent.real < math.log(np.finfo(exponent.dtype).tiny) + 1


def _is_denormal(array: Array) -> Array:
    return (abs(array) if jnp.iscomplexobj(array) else array) < np.finfo(array.dtype).tiny


def _moved(primitive: Any, is_outside: _Change, there: _Change, back: _Change) -> tuple[Any, Any]:
    before = mlir.lower_fun(lambda x: jnp.where(is_outside(x), there(x), x), False)
    after = mlir.lower_fun(lambda x, y: jnp.where(is_outside(x), back(y), y), False)

    def lower(context: Any, operand: Any, **parameters: Any) -> Any:
        plain = rule_of(primitive, "cpu")
        if context.avals_in[0].dtype not in (np.float32, np.float64, np.complex64):
            return plain(context, operand, **parameters)
        results = plain(context, *before(context.replace(), operand), **parameters)
        both = context.replace(avals_in=[*context.avals_in] * 2, tokens_out=None)
        return after(both, operand, *results)

    return primitive, lower


RULES = (
    _moved(lax.exp_p, _underflows, lambda x: x + _SHIFT, lambda y: y * math.exp(-_SHIFT)),
    _moved(lax.log_p, _is_denormal, lambda x: x * _SCALE, lambda y: y - math.log(_SCALE)),
    _moved(lax.rsqrt_p, _is_denormal, lambda x: x * _SCALE, lambda y: y * math.sqrt(_SCALE)),
)
