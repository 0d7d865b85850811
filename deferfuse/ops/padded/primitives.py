"""Evaluates a jaxpr with symbolic shapes on padded arrays, by one rule for each primitive.

Working below the lowerings, a few dozen rules serve every op. A primitive with no rule is refused.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Literal

from deferfuse.ops import dtypes
from deferfuse.ops.padded.arrays import (
    Axis,
    Extents,
    Padded,
    Unsupported,
    along,
    broadcast,
    transposed,
    varies,
)
from deferfuse.xla.client import platform
from deferfuse.xla.symbols import Dimension, is_symbolic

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
        factors = max(
            (values[which].array.shape[axis] > 1, len(values[which].axes[axis]), -which, axis)
            for which, axis in places
        )
        chosen = values[-factors[2]].axes[factors[3]]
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
    inner = jax.extend.core.jaxprs_in_params(equation.params)
    return any(_is_symbolic(each) for jaxpr in inner for each in jaxpr.eqns)


def plain(array: Any) -> Padded:
    return Padded.compact(jnp.asarray(array), np.shape(array))


def evaluate(extents: Extents, closed: Any, arguments: Sequence[Padded]) -> list[Padded]:
    jaxpr = closed.jaxpr
    values = dict(zip(jaxpr.constvars, map(plain, closed.consts), strict=True))
    values.update(zip(jaxpr.invars, arguments, strict=True))

    def read(atom: Any) -> Padded:
        return (
            plain(np.asarray(atom.val, atom.aval.dtype))
            if isinstance(atom, Literal)
            else values[atom]
        )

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


@rule("jit", "pjit", "closed_call", "custom_jvp_call", "custom_vjp_call")
def _inline(call: Call, *operands: Padded) -> list[Padded]:
    parameters = call.equation.params
    return evaluate(call.extents, parameters.get("jaxpr") or parameters["call_jaxpr"], operands)


@rule("cond")
def _for_platform(call: Call, index: Padded, *operands: Padded) -> list[Padded]:
    platforms = call.equation.params.get("branches_platforms")
    if platforms is None:
        raise Unsupported("it branches at run time")
    branches = zip(call["branches"], platforms, strict=True)
    chosen = next(branch for branch, names in branches if names is None or platform() in names)
    return evaluate(call.extents, chosen, operands)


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
def _bitcast(call: Call, value: Padded) -> Padded:
    if len(call.shape) != len(value.axes):
        raise Unsupported("it changes the width of its elements")
    return _elementwise(call, value)


@rule("optimization_barrier")
def _barrier(call: Call, *operands: Padded) -> Sequence[Padded]:
    return lax.optimization_barrier(operands)


@rule("iota")
def _iota(call: Call) -> Padded:
    axis = call["dimension"]
    counts = lax.iota(call["dtype"], call.extents.padded(call.shape[axis]))
    is_count = len(call.shape) == 1 and not dtypes.is_inexact(counts.dtype)
    return Padded(
        along(counts, axis, len(call.shape)), tuple((size,) for size in call.shape), is_count
    )


@rule("broadcast_in_dim")
def _broadcast(call: Call, value: Padded) -> Padded:
    return broadcast(value, call.shape, call["broadcast_dimensions"])


@rule("transpose")
def _transpose(call: Call, value: Padded) -> Padded:
    return transposed(value, call["permutation"])


@rule("reshape", "squeeze")
def _reshape(call: Call, value: Padded) -> Padded:
    if call.equation.primitive.name == "reshape" and call["dimensions"] is not None:
        value = transposed(value, call["dimensions"])
    return call.extents.reshape(value, call.shape)


def _windows(call: Call, value: Padded, starts: Sequence[Any], steps: Sequence[int]) -> Padded:
    if varies(steps):
        raise Unsupported("its step varies")
    for axis, window in enumerate(zip(starts, call.shape, steps, strict=True)):
        value = call.extents.window(value, axis, *window)
    return value


@rule("slice")
def _slice(call: Call, value: Padded) -> Padded:
    return _windows(call, value, call["start_indices"], call["strides"] or [1] * len(call.shape))


def _clamped(
    call: Call, starts: Sequence[Padded], outer: Padded, inner: Sequence[Dimension]
) -> list[Any]:
    return [
        0 if size == count else jnp.clip(start.array, 0, call.extents.true(size - count))
        for start, size, count in zip(starts, outer.shape, inner, strict=True)
    ]


@rule("dynamic_slice")
def _dynamic_slice(call: Call, value: Padded, *starts: Padded) -> Padded:
    return _windows(call, value, _clamped(call, starts, value, call.shape), [1] * len(starts))


@rule("dynamic_update_slice")
def _update(call: Call, base: Padded, value: Padded, *starts: Padded) -> Padded:
    return call.extents.updated(
        base, value, _clamped(call, starts, base, value.shape), [1] * len(starts)
    )


@rule("split")
def _split(call: Call, value: Padded) -> list[Padded]:
    sizes = call["sizes"]
    return [
        call.extents.window(value, call["axis"], sum(sizes[:at]), size, 1)
        for at, size in enumerate(sizes)
    ]


def _joined(call: Call, operands: Sequence[Padded], axis: int) -> Padded:
    extents, values, size = call.extents, list(operands), call.shape[axis]
    for other in set(range(len(call.shape))) - {axis}:
        call.aligned(values, *((which, other) for which in range(len(values))))
    if not is_symbolic(size):
        values = [extents.compacted(each, [axis]) for each in values]
        if not varies([each.shape[axis] for each in values]):
            return values[0].with_axis(
                lax.concatenate([each.array for each in values], axis), axis, (size,)
            )
    # The first part stays where it is, so a cache that is donated grows in place.
    result, starts = extents.placed(values[0], axis, 0, 1, size)[0], [0] * len(call.shape)
    for before, value in pairwise(values):
        starts[axis] += before.shape[axis]
        result = extents.updated(result, value, starts, [1] * len(starts))
    return result


@rule("concatenate")
def _concatenate(call: Call, *operands: Padded) -> Padded:
    return _joined(call, operands, call["dimension"])


@rule("stack")
def _stack(call: Call, *operands: Padded) -> Padded:
    axis = call["axis"]
    shape = (*call.shape[:axis], 1, *call.shape[axis + 1 :])
    places = [each for each in range(len(shape)) if each != axis]
    return _joined(call, [broadcast(each, shape, places) for each in operands], axis)


@rule("unstack")
def _unstack(call: Call, value: Padded) -> list[Padded]:
    axis = call["axis"]
    parts = (call.extents.window(value, axis, at, 1, 1) for at in range(value.shape[axis]))
    return [call.extents.reshape(each, call.shape) for each in parts]


@rule("tile")
def _tile(call: Call, value: Padded) -> Padded:
    pairs = [size for pair in zip(call["reps"], value.shape, strict=True) for size in pair]
    return call.extents.reshape(broadcast(value, pairs, range(1, len(pairs), 2)), call.shape)


@rule("pad")
def _pad(call: Call, value: Padded, filler: Padded) -> Padded:
    for axis, (low, high, gap) in enumerate(call["padding_config"]):
        if is_symbolic(gap):
            raise Unsupported("its step varies")
        if (low, high, gap) != (0, 0, 0):
            value, is_filled = call.extents.placed(value, axis, low, gap + 1, call.shape[axis])
            value = Padded(jnp.where(is_filled, value.array, filler.array), value.axes)
    return value


@rule("rev")
def _reverse(call: Call, value: Padded) -> Padded:
    for axis in call["dimensions"]:
        value, size = call.extents.compacted(value, [axis]), value.shape[axis]
        value = Padded(lax.rev(value.array, [axis]), value.axes)
        if is_symbolic(size):
            value = call.extents.window(value, axis, call.extents.padded(size) - size, size, 1)
    return value
