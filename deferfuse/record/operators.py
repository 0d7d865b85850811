"""What recording needs to know of an op, whatever it is called with."""

import enum
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from typing import Any

import torch

from deferfuse.compat.torch_internals import Key, Op, call_kernel, schema_of
from deferfuse.compat.untraced import untraced
from deferfuse.ops import registry, schemas
from deferfuse.ops.registry import Memory, OpSpec, Shapes

Values = list[Any]


def tensors_in(value: Any) -> Iterator[torch.Tensor]:
    """The tensors in an argument, a list of arguments or a result."""
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from tensors_in(item)


def map_tensors(function: Callable[[torch.Tensor], Any], value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return function(value)
    if isinstance(value, list | tuple):
        return [map_tensors(function, item) for item in value]
    return value


class Treatment(enum.IntEnum):
    """What a block does with an op, whatever it is called with. csrc/plan.h mirrors it."""

    PLANNED = 0
    COPY = 1  # planned too, unless it only converts known integers
    FACTORY = 2  # planned too, and it reads only the sizes of its tensor
    VIEW = 3  # it touches no memory
    COMPOSITE = 4  # its kernel runs, and the ops that it calls come back
    AT_ONCE = 5
    EXCLUSIVE = 6  # at once, and as if it wrote all its arguments


class Operator:
    """An op overload. A call's `values` are all its arguments, in the order of its schema."""

    def __init__(self, op: Op) -> None:
        self.op = op
        self.name: str = op.overloadpacket.__name__
        self.functional_name = schemas.functional_name(self.name)
        self.arguments: list[Any] = schema_of(op).arguments
        self.names = [each.name for each in self.arguments]
        self._defaults = [each.default_value for each in self.arguments]
        self._positional = sum(not each.kwarg_only for each in self.arguments)
        self.written = [
            index for index, each in enumerate(self.arguments) if schemas.is_written(each)
        ]
        self.outs = [index for index in self.written if self.arguments[index].kwarg_only]
        is_aten = op.namespace == "aten"
        is_view = op.is_view or torch.Tag.inplace_view in op.tags
        self.lowering: OpSpec | None = registry.find(registry.LOWERINGS, op)
        self.spec = self.lowering or registry.find(registry.UNLOWERED, op) or OpSpec()
        self.resizes = self.spec.memory is Memory.REPLACED
        self.is_addressing = op in registry.UNLOWERED and (
            registry.UNLOWERED[op].memory is Memory.ADDRESSED
        )
        # Defined by the ops that it calls. A block sees one only where autograd is off, and
        # `reshape` or `to` may then compute as well as view.
        self.composite = (
            schemas.is_composite(op) and self.lowering is None and op not in registry.DECOMPOSITIONS
        )
        rearranges = is_aten and (is_view or self.spec.memory is Memory.UNTOUCHED)
        self.metadata_only = rearranges and not self.resizes and not self.composite
        self.random = torch.Tag.nondeterministic_seeded in op.tags
        self.data_dependent = bool(
            {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output} & set(op.tags)
        )
        self.foreach = is_aten and self.name.startswith(schemas.FOREACH)
        self.maps_over_lists = self.foreach or Shapes.PER_ITEM in self.spec.shapes
        self.rewrite = registry.REWRITES.get(op)
        # The arguments as the lowering knows them: for a foreach op, those of its element.
        self.parameters = self.arguments
        self.lowered_op = op if op in registry.LOWERINGS else schemas.functional_form(op)
        if self.foreach and self.outs:
            self.lowering = None
        elif self.lowering is None:
            elements = [
                each for each in schemas.element_overloads(op) if each in registry.LOWERINGS
            ]
            if elements:
                self.lowered_op = elements[0]
                self.lowering = registry.LOWERINGS[elements[0]]
                self.parameters = schema_of(elements[0]).arguments
        # Whether a call's plan may hold a matrix product, as any decomposition may.
        self.multiplies = (
            self.lowering is None
            or self.lowering.accepts is not None
            or "precision" in self.lowering.needs
        )
        # Whether numbers in each argument are inputs of the executable.
        self.varying = [self.is_varying(each) for each in self.parameters[: len(self.arguments)]]
        kinds = list(enumerate(map(schemas.type_name, self.arguments)))
        self.size_arguments = [index for index, kind in kinds if kind == "SymInt"]
        self.static_numbers = [
            index
            for index, kind in kinds
            if kind in ("SymInt", "int", "number") and not self.varying[index]
        ]
        # For each result, the argument that it hands back, if any.
        self.returned = [self._argument_of(each) for each in schema_of(op).returns]

    def _treatment(self) -> Treatment:
        if self.resizes:
            return Treatment.EXCLUSIVE
        if self.metadata_only:
            return Treatment.VIEW
        if self.is_addressing:
            return Treatment.AT_ONCE
        if self.composite or self.spec.only_calls_ops or self.op.namespace == "profiler":
            return Treatment.COMPOSITE
        # Draws come from the CPU's own generator, so a block changes no random number.
        if self.random and (self.lowering is None or "seed" in self.lowering.needs):
            is_own = schemas.has_kernel(self.op, "CPU") or self.op.namespace != "aten"
            return Treatment.AT_ONCE if is_own else Treatment.COMPOSITE
        if self.lowering is None and (self.data_dependent or self.rewrite):
            return Treatment.AT_ONCE if self.data_dependent else Treatment.EXCLUSIVE
        if self.spec.memory is Memory.MEASURED and not self.written:
            return Treatment.FACTORY
        return Treatment.COPY if self.spec.only_copies else Treatment.PLANNED

    @untraced
    def for_the_shim(self) -> tuple[int, int, bool, bool, bool, int]:
        """The fields of `Operator` in csrc/plan.h."""
        varying = sum(flag << index for index, flag in enumerate(self.varying[:64]))
        written = sum(1 << index for index in self.written if index < 64)
        # The CPU's kernels for these call an op in place for each tensor.
        bumps = bool(written) and not self.returned and bool(self.foreach or self.outs)
        mutates = self.spec.mutates is not None
        return varying, written, mutates, bumps, self.multiplies, self._treatment()

    def is_input(self, argument: int, value: Any) -> bool:
        """Whether a number that its signature holds exactly is still no part of the executable."""
        stays = self.lowering and self.lowering.static_if.get(self.names[argument])
        return bool(
            stays and isinstance(value, float) and math.isfinite(value) and not stays(value)
        )

    def is_varying(self, parameter: Any) -> bool:
        if self.lowering is None or parameter.name in self.lowering.static:
            return False
        is_named = parameter.name in (*self.lowering.runtime, *self.lowering.unrounded)
        return is_named or schemas.type_name(parameter) in ("Tensor", "number")

    def _argument_of(self, result: Any) -> int | None:
        if not schemas.is_written(result):
            return None
        names = result.alias_info.before_set
        return next(
            index for index in self.written if self.arguments[index].alias_info.before_set == names
        )

    def bind(self, positional: Sequence[Any], keywords: Mapping[str, Any]) -> Values:
        rest = zip(self.names[len(positional) :], self._defaults[len(positional) :], strict=True)
        return [*positional, *(keywords.get(name, default) for name, default in rest)]

    def split(self, values: Values) -> tuple[Values, dict[str, Any]]:
        count = self._positional
        return values[:count], dict(zip(self.names[count:], values[count:], strict=True))

    def call(self, values: Values) -> Any:
        positional, keywords = self.split(values)
        return self.op(*positional, **keywords)

    def call_kernel(self, key: Key, values: Values) -> Any:
        positional, keywords = self.split(values)
        return call_kernel(self.op, key, *positional, **keywords)

    def replaced(self, values: Values, **replacements: Any) -> Values:
        """`values` with the named arguments changed, where the op has them."""
        return [
            replacements.get(name, value) for name, value in zip(self.names, values, strict=True)
        ]

    def named(self, values: Values) -> dict[str, Any]:
        return dict(zip(self.names, values, strict=True))

    def elements(self, values: Values) -> Iterator[Values]:
        """For a foreach op, the arguments of its element at each position of its lists."""
        defaults = [each.default_value for each in self.parameters[len(values) :]]
        for index in range(len(next(value for value in values if isinstance(value, list)))):
            yield [each[index] if isinstance(each, list) else each for each in values] + defaults

    def mutated(self, values: Values) -> list[int]:
        """The arguments that this call writes, whether or not the schema says so."""
        if self.lowering is None or self.lowering.mutates is None:
            return self.written
        return sorted(
            {*self.written, *map(self.names.index, self.lowering.mutates(self.named(values)))}
        )

    def as_list(self, result: Any) -> list[Any]:
        """A call's result, as one item for each return of the schema."""
        return [result] if len(self.returned) == 1 else list(result or ())[: len(self.returned)]

    def from_list(self, results: list[Any]) -> Any:
        return results[0] if len(results) == 1 else tuple(results) or None


@cache
def operator_of(op: Op) -> Operator:
    return Operator(op)
