"""Evaluates a jaxpr with symbolic shapes on padded arrays, by one rule for each primitive.

Working below the lowerings, a few dozen rules serve every op. A primitive with no rule is refused.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Literal, jaxprs_in_params

from deferfuse.numerics.sizes import is_symbolic
from deferfuse.shapes.padded.arrays import Axis, Extents, Padded, Unsupported
from deferfuse.shapes.symbols import Dimension

_ELEMENTWISE = """
    abs acos acosh add add_any and asin asinh atan atan2 atanh bessel_i0e bessel_i1e cbrt ceil clamp
    clz complex conj convert_element_type copy copy_p cos cosh digamma div eq erf erf_inv erfc exp
    exp2 expm1 floor ge gt igamma igammac imag integer_pow is_finite le le_to lgamma log log1p
    logistic lt lt_to max min mul ne neg nextafter not or polygamma population_count pow real
    reduce_precision rem round rsqrt select_n shift_left shift_right_arithmetic
    shift_right_logical sign sin sinh sqrt square stop_gradient sub tan tanh xor zeta
    """.split()  # noqa: SIM905


@dataclass
class Call:
    """One equation, as a rule sees it."""

    extents: Extents
    equation: Any

    def __getitem__(self, name: str) -> Any:
        return self.equation.params[name]

    @property
    def shape(self) -> tuple[Dimension, ...]:
        return tuple(self.equation.outvars[0].aval.shape)

    def bind(self, *arrays: Array, **changed: Any) -> Any:
        return self.equation.primitive.bind(*arrays, **{**self.equation.params, **changed})

    def aligned(self, values: list[Padded], *places: tuple[int, int]) -> Axis:
        """Give some axes, each named by its value and its number, the same factors."""
        # A broadcast takes any factors for nothing, and more factors spare a later split.
        options = [(values[at].array.shape[axis] > 1, values[at].axes[axis]) for at, axis in places]
        _, chosen = max(options, key=lambda option: (option[0], len(option[1])))
        for which, axis in places:
            values[which] = self.extents.laid_out(values[which], axis, chosen)
        return chosen


Rule = Callable[..., Padded | Sequence[Padded]]
RULES: dict[str, Rule] = {}


def rule(*names: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, function))
        return function

    return register


def _is_symbolic(equation: Any) -> bool:
    shapes = [each.aval.shape for each in (*equation.invars, *equation.outvars)]
    if any(map(is_symbolic, jax.tree.leaves((shapes, list(equation.params.values()))))):
        return True
    inner = jaxprs_in_params(equation.params)
    return any(_is_symbolic(each) for jaxpr in inner for each in jaxpr.eqns)


def plain(array: Any) -> Padded:
    return Padded.compact(jnp.asarray(array), np.shape(array))


def evaluate(extents: Extents, closed: Any, arguments: Sequence[Padded]) -> list[Padded]:
    jaxpr = closed.jaxpr
    values = dict(zip(jaxpr.constvars, map(plain, closed.consts), strict=True))
    values.update(zip(jaxpr.invars, arguments, strict=True))

    def read(atom: Any) -> Padded:
        dtype = atom.aval.dtype
        return plain(np.asarray(atom.val, dtype)) if isinstance(atom, Literal) else values[atom]

    for equation in jaxpr.eqns:
        primitive, operands = equation.primitive, list(map(read, equation.invars))
        if not _is_symbolic(equation):
            results = _run_fixed(equation, [extents.full(each).array for each in operands])
        elif primitive.name in RULES:
            made = RULES[primitive.name](Call(extents, equation), *operands)
            results = [made] if isinstance(made, Padded) else list(made)
        else:
            raise Unsupported(f"{primitive.name} has no rule for padded arrays")
        for variable, result in zip(equation.outvars, results, strict=True):
            if result.shape != variable.aval.shape:
                raise Unsupported(f"{primitive.name} gave {result.shape} for {variable.aval.shape}")
            values[variable] = result
    return list(map(read, jaxpr.outvars))


def _run_fixed(equation: Any, arrays: list[Array]) -> list[Padded]:
    primitive = equation.primitive
    results = primitive.bind(*arrays, **primitive.get_bind_params(equation.params))
    return list(map(plain, results if primitive.multiple_results else [results]))


@rule("dim_as_value")
def _size(call: Call) -> Padded:
    return plain(jnp.asarray(call.extents.true(call["dim"]), call.equation.outvars[0].aval.dtype))


@rule(*_ELEMENTWISE)
def _elementwise(call: Call, *operands: Padded) -> Padded:
    values, axes = list(operands), []
    for axis, size in enumerate(call.shape):
        full = [at for at, each in enumerate(values) if each.axes and each.shape[axis] == size]
        axes.append(call.aligned(values, *((which, axis) for which in full)))
    shape = jnp.broadcast_shapes(*(each.array.shape for each in values))
    arrays = [jnp.broadcast_to(each.array, shape) if each.axes else each.array for each in values]
    return Padded(call.bind(*arrays), tuple(axes))


@rule("bitcast_convert_type")
def _bitcast(call: Call, value: Padded) -> Padded | Sequence[Padded]:
    if len(call.shape) != len(value.axes):
        raise Unsupported("it changes the width of its elements")
    return _elementwise(call, value)


@rule("optimization_barrier")
def _barrier(call: Call, *operands: Padded) -> Sequence[Padded]:
    return lax.optimization_barrier(operands)
