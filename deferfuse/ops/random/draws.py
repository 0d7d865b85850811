"""Draws that transform one random number for each element, and dropout."""

import math
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from deferfuse.backends.pjrt import client
from deferfuse.graph.arrays import ArrayType, Sizes
from deferfuse.ops import dtypes, ranges
from deferfuse.ops.random import random_bits
from deferfuse.ops.random.random_bits import DOUBLE_WORD, WORD
from deferfuse.ops.registry import Arguments, Require, Shapes, aten, lowering

_TARGET = {"self"}


def _drawn_once(numbers: Array) -> Array:
    """XLA's CPU backend thinks integer rounds cheap, and repeats them in every kernel that can.

    A transformer's dropout masks would each be drawn thirty times.
    """
    return client.backend().computed_once(numbers)


def _float_for(dtype: np.dtype) -> np.dtype:
    """The dtype in which to draw numbers that end as `dtype`."""
    return dtypes.FLOAT64 if dtypes.real_of(dtype) == dtypes.FLOAT64 else dtypes.FLOAT32


def _in_parts(draw: Callable[[Array], Array], seed: Array, dtype: np.dtype) -> Array:
    """A complex number's parts are drawn independently."""
    if dtypes.is_complex(dtype):
        return lax.complex(draw(seed), draw(random_bits.stream(seed, 1)))
    return draw(seed)


def _wrapped(values: Array, low: Array, high: Array, dtype: np.dtype) -> Array:
    """Round to `dtype`. A value that rounds up to the excluded bound starts over at `low`."""
    values, low, high = (dtypes.cast(each, dtype) for each in (values, low, high))
    return jnp.where(values >= high, low, values)


@lowering(
    aten.uniform,
    runtime={"from", "to"},
    shape_only=_TARGET,
    shapes=Shapes.COPIED,
    pads=True,
    checks=lambda call: call["to"].satisfies(lambda high: call["from"].data <= high),
)
def uniform(target: ArrayType, low: Array, high: Array, *, seed: Array, require: Require) -> Array:
    require(low <= high, RuntimeError, "expects to return a [from, to) range, but found from > to")

    def draw(seed: Array) -> Array:
        fraction = _drawn_once(random_bits.unit(seed, target.shape, _float_for(target.dtype)))
        return _wrapped(low + fraction * (high - low), low, high, dtypes.real_of(target.dtype))

    return _in_parts(draw, seed, target.dtype)


def _normal(mean: Array, deviation: Array, seed: Array, result: ArrayType) -> Array:
    dtype = _float_for(result.dtype)
    noise = _in_parts(
        lambda seed: _drawn_once(random_bits.standard_normal(seed, result.shape, dtype)),
        seed,
        result.dtype,
    )
    if dtypes.is_complex(result.dtype):
        deviation = deviation * math.sqrt(0.5)
    return noise * dtypes.cast(deviation, dtype) + dtypes.cast(mean, noise.dtype)


@lowering(
    aten.normal_,
    aten.normal_functional,
    runtime={"mean", "std"},
    shape_only=_TARGET,
    shapes=Shapes.COPIED,
    pads=True,
)
def fill_normal(target: ArrayType, mean: Array, deviation: Array, *, seed: Array) -> Array:
    # The CPU gives the mean to both parts of a complex number.
    mean = lax.complex(mean, mean) if dtypes.is_complex(target.dtype) else mean
    return _normal(mean, deviation, seed, target)


@lowering(aten.normal.Tensor_float, runtime={"std"}, shapes=Shapes.COPIED, pads=True)
def normal_around(mean: Array, deviation: Array, *, seed: Array, result: ArrayType) -> Array:
    return _normal(mean, deviation, seed, result)


@lowering(
    aten.normal.float_Tensor,
    aten.normal.Tensor_Tensor,
    runtime={"mean"},
    shapes=Shapes.COPIED,
    pads=True,
    checks=lambda call: call["std"].lies_in(0, math.inf),
)
def normal(
    mean: Array, deviation: Array, *, seed: Array, result: ArrayType, require: Require
) -> Array:
    require(deviation >= 0, RuntimeError, "expects all elements of std >= 0.0")
    return _normal(mean, deviation, seed, result)


@lowering(aten.log_normal, runtime={"mean", "std"}, shape_only=_TARGET, pads=True)
def log_normal(target: ArrayType, mean: Array, deviation: Array, *, seed: Array) -> Array:
    return jnp.exp(_normal(mean, deviation, seed, target))


def _open_unit(seed: Array, target: ArrayType) -> Array:
    return random_bits.open_unit(seed, target.shape, _float_for(target.dtype))


@lowering(aten.exponential, runtime={"lambd"}, shape_only=_TARGET, shapes=Shapes.COPIED, pads=True)
def exponential(target: ArrayType, rate: Array, *, seed: Array) -> Array:
    return -jnp.log(_open_unit(seed, target)) / rate


@lowering(aten.geometric, runtime={"p"}, shape_only=_TARGET, pads=True)
def geometric(target: ArrayType, probability: Array, *, seed: Array) -> Array:
    fraction = random_bits.open_unit(seed, target.shape, probability.dtype)
    return jnp.ceil(jnp.log(fraction) / jnp.log1p(-probability))


@lowering(aten.cauchy, runtime={"median", "sigma"}, shape_only=_TARGET, pads=True)
def cauchy(target: ArrayType, median: Array, scale: Array, *, seed: Array) -> Array:
    return median + scale * jnp.tan(math.pi * (_open_unit(seed, target) - 0.5))


def _trials(probability: Array, shape: Sizes, seed: Array) -> Array:
    dtype = _float_for(probability.dtype)
    return _drawn_once(random_bits.unit(seed, shape, dtype) < dtypes.cast(probability, dtype))


@lowering(aten.bernoulli.p, runtime={"p"}, shape_only=_TARGET, shapes=Shapes.COPIED, pads=True)
def fill_bernoulli(target: ArrayType, probability: Array, *, seed: Array) -> Array:
    return _trials(probability, target.shape, seed)


@lowering(
    aten.bernoulli.Tensor,
    shape_only=_TARGET,
    shapes=Shapes.COPIED,
    pads=True,
    checks=lambda call: call["p"].lies_in(0, 1),
)
def fill_bernoulli_each(
    target: ArrayType, probability: Array, *, seed: Array, require: Require
) -> Array:
    require(
        (probability >= 0) & (probability <= 1), RuntimeError, "got a probability outside [0, 1]"
    )
    return _trials(probability, target.shape, seed)


@lowering(
    aten.bernoulli.default,
    shapes=Shapes.COPIED,
    pads=True,
    checks=lambda call: call["self"].lies_in(0, 1),
)
def bernoulli(probability: Array, *, seed: Array, result: ArrayType, require: Require) -> Array:
    return fill_bernoulli_each(result, probability, seed=seed, require=require)


@lowering(aten.native_dropout, runtime={"p"}, shapes=Shapes.COPIED, pads=True)
def dropout(
    source: Array, probability: Array, train: bool | None, *, seed: Array
) -> tuple[Array, Array | bool]:
    if train is False:
        return source, True
    kept = ~_trials(probability, source.shape, seed)
    scale = jnp.where(probability == 1, 0, 1 / (1 - probability))
    return dropout_backward(source, kept, scale), kept


@lowering(aten.native_dropout_backward, runtime={"scale"}, shapes=Shapes.UNCHECKED, pads=True)
def dropout_backward(gradient: Array, kept: Array, scale: Array) -> Array:
    # A product, where a selection would hide the NaN that the CPU keeps in a dropped element.
    return dtypes.widen(gradient) * (dtypes.cast(kept, scale.dtype) * scale)


@lowering(
    aten.rrelu_with_noise, aten.rrelu_with_noise_, aten.rrelu_with_noise_functional, pads=True
)
def randomized_relu(
    source: Array, noise: Array, lower: Array, upper: Array, training: bool, *, seed: Array
) -> tuple[Array, Array]:
    wide = dtypes.widen(source)
    if not training:
        return jnp.where(wide > 0, wide, wide * ((lower + upper) / 2)), noise
    slope = lower + random_bits.unit(seed, source.shape, wide.dtype) * (upper - lower)
    slope = dtypes.cast(jnp.where(wide <= 0, slope, 1), source.dtype)
    return wide * dtypes.widen(slope), slope


def _whole_floats(target: ArrayType, low: Array, high: Array, seed: Array) -> Array:
    """Whole numbers in [low, high) for a floating-point target."""
    unsigned = DOUBLE_WORD if low.dtype == dtypes.FLOAT64 else WORD
    # In a range too wide for the integers, neighbouring floats are far more than `spacing` apart.
    spacing = jnp.maximum(1, (high - low) * 2.0 ** (1 - 8 * unsigned.itemsize))
    steps = random_bits.below(seed, target.shape, ((high - low) / spacing).astype(unsigned))
    values = jnp.floor(low + steps.astype(low.dtype) * spacing)
    rounded = dtypes.cast(dtypes.cast(values, target.dtype), low.dtype)
    return jnp.where(rounded >= high, low, values)


def _largest_whole(dtype: np.dtype) -> int:
    """The end of the run of whole numbers that `dtype` holds."""
    if dtypes.is_floating(dtype):
        return int(2 ** (jnp.finfo(dtype).nmant + 1))
    return 1 if dtype == dtypes.BOOL else int(np.iinfo(dtype).max)


def _bounds_are_ordered(call: Arguments) -> ranges.Verdict:
    low, high = call["from"], call["to"]
    if high is None or (high.dtype == dtypes.INT32 and high.data == np.iinfo(np.int32).min):
        return True
    return bool(low.data < high.data)


def _drawn_integers(call: Arguments) -> ranges.Range | None:
    low, high = (ranges.range_of(call.get(name) or 0).low for name in ("from", "to"))
    return ranges.between(low, high - 1) if call["to"] is not None and low < high else None


@lowering(
    getattr(aten.random, "from"),
    runtime={"from", "to"},
    shape_only=_TARGET,
    shapes=Shapes.COPIED,
    pads=True,
    checks=_bounds_are_ordered,
    range=_drawn_integers,
)
def integers_between(
    target: ArrayType, low: Array, high: Array | None, *, seed: Array, require: Require
) -> Array:
    if high is not None:
        # An int32's bound may be 2**31, which arrives wrapped.
        wraps = high == np.iinfo(np.int32).min if high.dtype == dtypes.INT32 else False
        require((low < high) | wraps, RuntimeError, "expects 'from' to be less than 'to'")
    return _integers(target, low, high, seed)


def _integers(target: ArrayType, low: Array, high: Array | None, seed: Array) -> Array:
    end = _largest_whole(target.dtype) + 1
    if dtypes.is_floating(target.dtype):
        return _whole_floats(target, low, jnp.full_like(low, end) if high is None else high, seed)
    unsigned = DOUBLE_WORD if target.dtype.itemsize == 8 else WORD
    if high is None:
        high = jnp.asarray(unsigned.type(end % 2 ** (8 * unsigned.itemsize)))
    low, high = low.astype(unsigned), high.astype(unsigned)
    return low + random_bits.below(seed, target.shape, high - low)


@lowering(
    aten.random.to,
    runtime={"to"},
    shape_only=_TARGET,
    shapes=Shapes.COPIED,
    pads=True,
    range=_drawn_integers,
)
def integers_below(target: ArrayType, high: Array, *, seed: Array) -> Array:
    return _integers(target, jnp.zeros_like(high), high, seed)


@lowering(aten.random.default, shape_only=_TARGET, shapes=Shapes.COPIED, pads=True)
def integers(target: ArrayType, *, seed: Array) -> Array:
    return _integers(target, jnp.zeros((), _float_for(target.dtype)), None, seed)


@lowering(aten.randperm, pads=True, range=lambda call: ranges.between(0, call["n"] - 1))
def permutation(count: int, *, seed: Array) -> Array:
    # With 32-bit keys, ties would keep some of a data set's examples in their order.
    positions = lax.iota(np.int32 if count < 2**31 else np.int64, count)
    return lax.sort((*random_bits.words(seed, (count,)), positions), num_keys=2)[2]
