"""Finds 64-bit arithmetic that the user did not ask for. A TPU has to emulate it."""

import re

from jax.extend.mlir import ir

_WIDE_FLOAT = re.compile(r"[<x]f64>")
_WIDE_INTEGER = re.compile(r"[<x]u?i64>")
# These carry a 64-bit result, such as argmax's, or are folded away with a constant.
_MOVES = {
    *("constant", "convert", "reshape", "transpose", "broadcast_in_dim", "slice", "concatenate"),
    *("reverse", "optimization_barrier", "return"),
}
# The fill value of this int64 result may need every bit.
_NEEDED = {("nonzero_static", "select")}
# A power magnifies the rounding of its exponent, so this is in float64, as PyTorch defines it.
_EXACT = "logspace"


def wide_arithmetic(module, wide_integers=False):
    """The ops of a StableHLO module that compute in 64 bits, integers apart if they are allowed."""
    patterns = [_WIDE_INTEGER] * (not wide_integers) + [_WIDE_FLOAT]
    found = set()

    def inspect(operation):
        dialect, _, name = operation.name.partition(".")
        if dialect != "func" and name not in _MOVES:
            types = " ".join(str(each.type) for each in (*operation.operands, *operation.results))
            if any(pattern.search(types) for pattern in patterns):
                found.add(name)
        return ir.WalkResult.ADVANCE

    module.operation.walk(inspect)
    return sorted(found)


def leaks_of(plan, module):
    """64 bits are the user's where an operand has them, or, for a factory, where its result has."""
    given = {plan.storages[storage].dtype.name for storage in plan.reads}
    made = {each.dtype.name for each in plan.result_types}
    has_floats = any("float" in name or "complex" in name for name in given)
    wide_integers = bool({"int64", "uint64"} & (given if has_floats else given | made))
    if {"float64", "complex128", "uint64"} & (given | made):
        return []
    # Integers mix with floats in float64 only to be exact, as they do on the CPU.
    if not has_floats and not any("float" in name for name in made):
        return []
    slots = {f"{slot.dtype} number" for slot in plan.slots if slot.dtype.itemsize == 8}
    slots -= {"int64 number"} if wide_integers else set()
    found = wide_arithmetic(module, wide_integers) + sorted(slots)
    return [name for name in found if (plan.name, name) not in _NEEDED and plan.name != _EXACT]
