"""Replaces a module's matrix products with library calls.

It edits the module, since what comes before and after a product decides its form: a transposed
operand is read as it lies, and a narrow float stays narrow if the result is rounded at once.
"""

import math
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from deferfuse.backends.cpu.library import Call, Layout, parts_for
from deferfuse.compat.jax_internals import hlo, ir, mlir

_GRAIN = 2**20  # multiplications
# A product of fewer rows takes as long as one of this many, since it waits for memory.
_FEWEST_ROWS = 8
# With so few rows, XLA's sum of products reads a weight four times as fast as the library does.
_FEW_ROWS, _LONGEST_SUM = 4, 2**14
_NARROW = {"bf16": "bfloat16", "f16": "float16"}
_FLOATS = {"f32": "float32", "f64": "float64", **_NARROW}

Value = Any
Axes = list[int]


def _dtype(value: Value) -> str | None:
    return _FLOATS.get(str(value.type.element_type))


def _typed(value: Value, shape: Sequence[int] | None = None, like: Value = None) -> Any:
    element = (value if like is None else like).type.element_type
    return ir.RankedTensorType.get(list(value.type.shape if shape is None else shape), element)


def _maker(value: Value, name: str) -> Any:
    is_result = isinstance(value, ir.OpResult)
    return value.owner if is_result and value.owner.name == f"stablehlo.{name}" else None


def _only_reader(value: Value, name: str) -> Any:
    readers = [use.owner for use in value.uses]
    return readers[0] if [each.name for each in readers] == [f"stablehlo.{name}"] else None


def _source(value: Value, groups: Sequence[Sequence[int]]) -> tuple[Value, Sequence[Sequence[int]]]:
    """What the value is a transpose of, and these axes there."""
    while transpose := _maker(value, "transpose"):
        sources = list(transpose.attributes["permutation"])
        value, groups = transpose.operands[0], [[sources[at] for at in each] for each in groups]
    return value, groups


def _narrowest(value: Value, groups: Sequence[Sequence[int]]) -> tuple[Value, Any]:
    """As `_source`, but back to a weight of int8, whose conversions lose nothing."""
    found = earlier = _source(value, groups)
    while _dtype(earlier[0]) and (conversion := _maker(earlier[0], "convert")):
        earlier = _source(conversion.operands[0], earlier[1])
    return earlier if str(earlier[0].type.element_type) == "i8" else found


def _as_stack(value: Value, groups: Sequence[Sequence[int]], strided: bool) -> tuple[Value, Axes]:
    """Join the axes of two batches, the rows and the columns. Also give their order in memory."""
    value, groups = _source(value, groups)
    order = sorted(range(4), key=lambda at: max(groups[at], default=-1))
    if not strided or order[-1] < 2:
        order = [0, 1, *(at for at in order if at >= 2)]
    sizes = [math.prod(value.type.shape[axis] for axis in groups[at]) for at in order]
    axes = mlir.dense_int_array([axis for at in order for axis in groups[at]])
    return hlo.reshape(_typed(value, sizes), hlo.transpose(value, axes)), order


def _narrow_addend(value: Value, like: Value) -> Value | None:
    """What a widened and broadcast value was made from, with 1 for each axis that it lacked."""
    rank = value.type.rank
    axes = list(range(rank))
    while spread := _maker(value, "broadcast_in_dim"):
        value = spread.operands[0]
        axes = [axes[at] for at in spread.attributes["broadcast_dimensions"]]
    widening = _maker(value, "convert")
    if not widening or _dtype(widening.operands[0]) != _dtype(like) or axes != sorted(axes):
        return None
    sizes = dict(zip(axes, value.type.shape, strict=True))
    shape = [sizes.get(axis, 1) for axis in range(rank - 4, rank)]
    return hlo.reshape(_typed(like, shape), widening.operands[0])


def _grid(outer: int, inner: int, rows: int, columns: int, depth: int) -> list[int]:
    parts = parts_for(outer * inner * max(rows, _FEWEST_ROWS) * columns * depth, _GRAIN)
    grid = []
    for size in (outer, inner):
        grid.append(min(size, parts))
        parts //= grid[-1]
    # Each part reads its rows and its columns.
    down = min(
        (each for each in range(1, min(parts, rows) + 1) if parts % each == 0),
        key=lambda each: rows / each + columns * each / parts,
    )
    return [*grid, down, min(parts // down, columns)]


class _Product:
    def __init__(self, operation: Any) -> None:
        self.operation = operation
        self.left, self.right = operation.operands
        numbers = hlo.DotDimensionNumbers(operation.attributes["dot_dimension_numbers"])
        batch = numbers.lhs_batching_dimensions, numbers.rhs_batching_dimensions
        summed = numbers.lhs_contracting_dimensions, numbers.rhs_contracting_dimensions
        rows, columns = (
            [axis for axis in range(operand.type.rank) if axis not in (*own, *others)]
            for operand, own, others in zip(operation.operands, batch, summed, strict=True)
        )
        self.axes = (batch[0], rows, summed[0]), (batch[1], summed[1], columns)
        self.batch, self.rows, self.depth = (
            math.prod(self.left.type.shape[axis] for axis in each) for each in self.axes[0]
        )
        self.columns = math.prod(self.right.type.shape[axis] for axis in columns)

    def suits_library(self) -> bool:
        """XLA makes a loop of any other, which fuses with its neighbours."""
        return (
            _dtype(self.left) == _dtype(self.right) is not None
            and _dtype(self.operation.result) in (_dtype(self.left), "float32")
            and "algorithm" not in self.operation.attributes
            and min(self.batch * self.rows * self.columns, self.depth) > 1
            and self.rows * self.columns > 1
        )

    def _rounding(self) -> tuple[Any, Value | None]:
        """The op that rounds the result to the operands' dtype, and what is added before it."""
        result, other = self.operation.result, None
        if _dtype(result) == _dtype(self.left):
            return self.operation, None
        is_plain = len(self.axes[0][0]) <= 1 == len(self.axes[0][1]) == len(self.axes[1][2])
        if is_plain and (total := _only_reader(result, "add")):
            (other,) = (each for each in total.operands if each != result)
            result = total.result
        cast = _only_reader(result, "convert")
        return cast if cast and _dtype(cast.result) == _dtype(self.left) else None, other

    def _emit(self, kernel: str, left: Value, right: Value, addend: Value | None = None) -> Value:
        strided = kernel == "panels"
        # Heads need not lie together, as they do not in attention.
        split = max(len(self.axes[0][0]) - 1, 0) * strided
        outer = math.prod(self.left.type.shape[axis] for axis in self.axes[0][0][:split])
        sizes = outer, self.batch // outer, self.rows, self.columns
        (left, left_order), (right, right_order) = (
            _as_stack(value, (batch[:split], batch[split:], *rest), strided)
            for value, (batch, *rest) in zip((left, right), self.axes, strict=True)
        )
        operands = [left, right]
        layouts = [Layout(left_order, (0, 1, 2, None)), Layout(right_order, (0, 1, None, 3))]
        if addend is not None:
            operands.append(addend)
            varying = [axis if size > 1 else None for axis, size in enumerate(addend.type.shape)]
            layouts.append(Layout(range(4), varying))
        layouts.append(Layout(range(4), range(4)))
        call = Call(f"product_by_{kernel}", [], _grid(*sizes, self.depth), layouts)
        return call.emit(operands, _typed(left, sizes))

    def _is_sum_along_weights(self) -> bool:
        """As a decoder's products are."""
        _, (_, summed, columns) = _narrowest(self.right, self.axes[1])
        is_along = max(summed) > max(columns, default=-1)
        return is_along and self.rows <= _FEW_ROWS and self.depth <= _LONGEST_SUM

    def _as_sum(self) -> Value:
        def spread(value: Value, groups: Sequence[Sequence[int]], axes: Axes, once: bool) -> Value:
            value, groups = _narrowest(value, groups)
            order = mlir.dense_int_array([axis for each in groups for axis in each])
            value = hlo.transpose(value, order)
            value = hlo.reshape(_typed(value, [sizes[axis] for axis in axes]), value)
            value = hlo.convert(ir.RankedTensorType.get(value.type.shape, wide), value)
            if once:
                value = hlo.optimization_barrier([value])
            return hlo.broadcast_in_dim(_typed(value, sizes), value, mlir.dense_int_array(axes))

        wide = ir.F64Type.get() if _dtype(self.left) == "float64" else ir.F32Type.get()
        # With the rows inside the columns, a weight is read from memory once.
        sizes = [self.batch, self.columns, self.rows, self.depth]
        batch, summed, columns = self.axes[1]
        terms = hlo.multiply(
            spread(self.left, self.axes[0], [0, 2, 3], once=True),
            spread(self.right, (batch, columns, summed), [0, 1, 3], once=False),
        )
        zero = mlir.ir_constant(np.zeros((), _dtype(terms)))
        total = hlo.ReduceOp([_typed(terms, sizes[:3])], [terms], [zero], mlir.dense_int_array([3]))
        body = total.regions[0].blocks.append(zero.type, zero.type)
        with ir.InsertionPoint(body):
            hlo.return_([hlo.add(*body.arguments)])
        result: Value = hlo.optimization_barrier([total.result])
        return hlo.transpose(result, mlir.dense_int_array([0, 2, 1]))

    def replace(self, onednn_dtypes: Collection[str]) -> None:
        last, dtype = self.operation, _dtype(self.left)
        if self._is_sum_along_weights():
            with last.location, ir.InsertionPoint(last):
                return _give(last, self._as_sum())
        if dtype in onednn_dtypes and dtype in _NARROW.values():
            cast, added = self._rounding()
            with last.location, ir.InsertionPoint(cast or last):
                addend = _narrow_addend(added, self.left) if cast and added is not None else None
                if cast and (added is None or addend is not None):
                    return _give(cast, self._emit("onednn", self.left, self.right, addend))
        with last.location, ir.InsertionPoint(last):
            left, right = map(_widened, (self.left, self.right))
            has_panels = _dtype(left) == "float32" in onednn_dtypes
            return _give(last, self._emit("panels" if has_panels else "blas", left, right))


def _widened(value: Value) -> Value:
    if _dtype(value) not in _NARROW.values():
        return value
    if transpose := _maker(value, "transpose"):
        return hlo.transpose(_widened(transpose.operands[0]), transpose.attributes["permutation"])
    return hlo.convert(ir.RankedTensorType.get(value.type.shape, ir.F32Type.get()), value)


def _give(operation: Any, value: Value) -> None:
    """XLA drops the operation, and whatever only it read."""
    old = operation.result
    shaped = hlo.reshape(_typed(old, like=value), value)
    old.replace_all_uses_with(hlo.convert(old.type, shaped))


def call_library(module: Any, onednn_dtypes: Collection[str]) -> None:
    found = []

    def note(operation: Any) -> Any:
        if operation.name == "stablehlo.dot_general":
            found.append(operation)
        return ir.WalkResult.ADVANCE

    with module.context:
        module.operation.walk(note)
        for product in map(_Product, found):
            if product.suits_library():
                product.replace(onednn_dtypes)
