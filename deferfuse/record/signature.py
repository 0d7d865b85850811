"""A call's signature: all that its plan depends on. csrc/repeat.h draws the same distinctions."""

import math
from bisect import bisect_left
from collections.abc import Hashable
from typing import Any, Protocol

import torch

from deferfuse.graph.arrays import ArrayType
from deferfuse.ops.registry import SPECIAL_VALUES
from deferfuse.record import context
from deferfuse.record.operators import Operator, Values

_LIMITS = (
    *(127, 128, 240, 255, 448, 32767, 32768, 57344, 65504, 65535),
    *(2**31 - 1, 2**31, 2**32 - 1, 2**63, 2**64),
)
_FLOAT_LIMITS = (torch.finfo(torch.bfloat16).max, torch.finfo(torch.float32).max, math.inf)
# A run-time number is known only by its place among these. That is enough for the CPU's errors:
# a value that overflows a dtype, a probability above 1, a divisor of 0.
LANDMARKS = sorted(
    {float(sign * mark) for mark in (*SPECIAL_VALUES, *_LIMITS, *_FLOAT_LIMITS) for sign in (-1, 1)}
)

storage_id = torch._C._storage_id  # type: ignore[attr-defined]


class Door(Protocol):
    """Where a call's tensors live."""

    def holds(self, tensor: torch.Tensor) -> bool:
        """Whether the tensor is an operand. Any other is 0-dim, and read as a number."""

    def base_of(self, tensor: torch.Tensor) -> ArrayType:
        """The type of the value of the tensor's storage."""


def _range_of(number: float) -> Hashable:
    if number != number:
        return "nan"
    place = bisect_left(LANDMARKS, number)
    return place, LANDMARKS[place] == number, math.copysign(1, number)


def _describe_number(number: complex, varying: bool) -> Hashable:
    if not varying:
        return repr(number)
    if isinstance(number, complex):
        return _range_of(number.real), _range_of(number.imag)
    # As floats, the largest int64 and the first number that is not one are equal.
    return type(number), number >= 2**63, _range_of(float(number))


class Call:
    """One call's operands, which are its distinct storages, and its signature."""

    def __init__(self, operator: Operator, values: Values, door: Door) -> None:
        self.operator = operator
        self.values = values
        self.door = door
        self.operands: list[torch.Tensor] = []  # a tensor of each storage
        self.bases: list[ArrayType] = []
        self.tensors: list[torch.Tensor] = []  # every tensor that the door holds, in order
        self._storages: dict[int, int] = {}
        parts = [
            self._describe(value, varying)
            for value, varying in zip(values, operator.varying, strict=True)
        ]
        # Whether a write overlaps a read is PyTorch's to judge, and depends on the offsets.
        if operator.written and len(self.tensors) > len(self.operands):
            parts += [tensor.storage_offset() for tensor in self.tensors]
        precision = context.chosen_precision() if operator.multiplies else None
        settings = torch.get_default_dtype(), context.current_pin(), precision
        self.signature = (operator, *settings, *parts)

    def operand_of(self, tensor: torch.Tensor) -> int:
        return self._storages[storage_id(tensor)]

    def _describe(self, value: Any, varying: bool) -> Hashable:
        if isinstance(value, torch.Tensor):
            if not self.door.holds(value):
                return value.dtype, _describe_number(value.item(), True)
            operand = self._storages.setdefault(storage_id(value), len(self.operands))
            if operand == len(self.operands):
                self.operands.append(value)
                self.bases.append(self.door.base_of(value))
            self.tensors.append(value)
            base = self.bases[operand]
            return (
                operand,
                base.shape,
                base.dtype,
                value.dtype,
                value.shape,
                value.stride(),
                value.is_conj(),
                value.is_neg(),
            )
        if isinstance(value, int | float | complex):
            return _describe_number(value, varying)
        if isinstance(value, list | tuple):
            return tuple(self._describe(item, varying) for item in value)
        return value.device if isinstance(value, torch.Generator) else value
