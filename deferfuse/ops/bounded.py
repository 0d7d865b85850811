"""Lets a lowering whose sizes are symbols work on the padded arrays themselves, as a loop over
tiles must. shapes/padded/control.py has the rule for this primitive."""

from collections.abc import Callable, Sequence
from typing import Any

from jax import Array

from deferfuse.compat.jax_internals import core
from deferfuse.graph.arrays import ArrayType
from deferfuse.ops.sizes import varies

_at_bounds = core.Primitive("at_bounds")
_at_bounds.multiple_results = True
_at_bounds.def_abstract_eval(
    lambda *_, results, function: [core.ShapedArray(each.shape, each.dtype) for each in results]
)


def at_bounds(
    function: Callable[..., Sequence[Array]], arrays: Sequence[Any], results: Sequence[ArrayType]
) -> list[Array]:
    """`function(*arrays)`, each filled up with zeros to a fixed size. Its results are cut back."""
    if not varies([size for each in arrays for size in each.shape]):
        return list(function(*arrays))
    return list(_at_bounds.bind(*arrays, function=function, results=tuple(results)))
