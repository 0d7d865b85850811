"""Takes the mark for SparseCore offload off the ops on which the TPU compiler would fail.

It leaves most marked ops that it cannot offload on the TensorCore, but it refuses or aborts on
some gathers and scatters. The forms kept here are those that it was seen to take.
"""

import math
from typing import Any

from deferfuse.compat.jax_internals import hlo, ir

_ATTRIBUTES, _MARK = "mhlo.frontend_attributes", "_xla_compute_type"
_ELEMENTS = ("f32", "bf16", "f16", "i32")
_COMBINERS = (["stablehlo.add"], ["stablehlo.maximum"], ["stablehlo.minimum"])
# Indices come in groups, and a scatter's row must fit in a core's scratch memory.
_GROUP, _WIDEST_SCATTER = 16, 768
# These would hand their mark down to all that they hold, which has its own.
_HOLDERS = ("func.call", "stablehlo.while", "stablehlo.case", "stablehlo.if")


def _is_offloadable(operation: Any, moved: Any, indexed_axes: list[int], widest: float) -> bool:
    """Whether it moves single elements, or whole rows of a table, in whole groups."""
    table, indices = operation.operands[0].type, operation.operands[1].type
    count = math.prod(indices.shape[:-1])
    if str(table.element_type) not in _ELEMENTS or not count or count % _GROUP:
        return False
    width = math.prod(moved.type.shape) // count
    return width == 1 or (indexed_axes == [0] and table.shape[1:] == [width] and width <= widest)


def _may_stay(operation: Any) -> bool:
    if operation.name == "stablehlo.gather":
        axes = hlo.GatherDimensionNumbers(operation.attributes["dimension_numbers"]).start_index_map
        return _is_offloadable(operation, operation.results[0], axes, math.inf)
    if operation.name != "stablehlo.scatter":
        return operation.name not in _HOLDERS
    *body, _ = operation.regions[0].blocks[0].operations
    if len(operation.results) > 1 or [each.operation.name for each in body] not in _COMBINERS:
        return False
    numbers = hlo.ScatterDimensionNumbers(operation.attributes["scatter_dimension_numbers"])
    axes = numbers.scattered_dims_to_operand_dims
    return _is_offloadable(operation, operation.operands[2], axes, _WIDEST_SCATTER)


def unmark_refused(module: Any) -> None:
    def visit(operation: Any) -> Any:
        if _ATTRIBUTES in operation.attributes:
            attributes = {each.name: each.attr for each in operation.attributes[_ATTRIBUTES]}
            if "sparse" in str(attributes.pop(_MARK, "")) and not _may_stay(operation):
                operation.attributes[_ATTRIBUTES] = ir.DictAttr.get(attributes)
        return ir.WalkResult.ADVANCE

    with module.context:
        module.operation.walk(visit)
