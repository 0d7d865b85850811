"""A call that the shim has no plan for, as csrc/signature.h describes it."""

import math
from dataclasses import dataclass
from functools import cached_property
from itertools import islice

import torch

from deferfuse.graph.arrays import ArrayType
from deferfuse.graph.region import unpack
from deferfuse.ops.dtypes import array_type
from deferfuse.ops.registry import SPECIAL_VALUES
from deferfuse.record import native
from deferfuse.record.operators import Operator, Values, tensors_in

# The role of a 0-dim CPU tensor that is read as a number, and of one that the tape cannot take.
NUMBER, STRANGER = -1, -2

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


@dataclass
class Call:
    operator: Operator
    values: Values
    signature: bytes | None  # all that its plan depends on, if that can be told
    layout: bytes

    @cached_property
    def roles(self) -> list[int]:
        """For each tensor: which of the operands, the call's distinct storages, it views."""
        count, *words = unpack(self.layout)
        return words[:count]

    @cached_property
    def bases(self) -> list[ArrayType]:
        """The type of each operand's value."""
        words, bases = iter(unpack(self.layout)[1 + len(self.roles) :]), []
        for code in words:
            bases.append(array_type(tuple(islice(words, next(words))), native.shim.dtype(code)))
        return bases

    def tensors(self, *, of_operands: bool = True) -> list[torch.Tensor]:
        """Those that view an operand, in order, or else the strangers."""
        pairs = zip(tensors_in(self.values), self.roles, strict=True)
        return [each for each, role in pairs if (role >= 0 if of_operands else role == STRANGER)]
