"""Runs a program's lowerings on JAX tracers."""

import builtins
import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import accumulate
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from deferfuse.backends.pjrt import client
from deferfuse.compat.jax_internals import INLINE
from deferfuse.config import EXCESS_PRECISION
from deferfuse.errors import CompileError
from deferfuse.graph.arrays import ArrayType, View
from deferfuse.graph.packs import Packing
from deferfuse.graph.plan import SEED_WORDS, Constant, Number, Plan, Size, Step
from deferfuse.graph.program import SLIDING, Program
from deferfuse.graph.region import UNINITIALIZED, Node
from deferfuse.liveness.analysis import ancestors_in
from deferfuse.ops import dtypes, fusion, joining, rounding, views
from deferfuse.ops.effects import Chain
from deferfuse.ops.joining import Part, alone
from deferfuse.ops.registry import OpSpec

# Sets the draws of one plan's steps apart.
_STEP_SPACING = 0x9E3779B9


@dataclass(frozen=True)
class Check:
    """What one of an executable's flags means."""

    node: int  # among the program's nodes
    error: str  # the name of a built-in exception, or of torch.linalg.LinAlgError
    message: str


class PlanRun:
    """One plan's storages while its steps are traced."""

    def __init__(
        self,
        plan: Plan,
        offsets: Sequence[int],
        reads: Sequence[Array | None],
        words: Sequence[Array],
    ) -> None:
        self.storages: list[Array | ArrayType] = list(plan.storages)
        for storage, array in zip(plan.reads, reads, strict=True):
            if array is not None:
                self.storages[storage] = array
        self.words, self._is_checked = words, plan.checked
        self.seed = words[len(plan.slots) :][:SEED_WORDS]
        moving = iter(words[plan.word_count :])
        self.offsets = [
            offset if offset >= 0 else views.MovingOffset(next(moving), offset == SLIDING)
            for offset in offsets
        ]
        self.failures: list[Array] = []
        self.meanings: list[tuple[str, str]] = []

    def offset(self, view: View) -> views.Offset:
        return view.offset if view.offset_slot is None else self.offsets[view.offset_slot]

    def read(self, view: View) -> Array:
        return views.read(self.storages[view.storage], view, self.offset(view))

    def require(self, holds: Array, error: type[Exception], message: str) -> None:
        if not self._is_checked:
            return
        self.failures.append(~jnp.all(holds))
        built_in = getattr(builtins, error.__name__, None) is error
        self.meanings.append((error.__name__ if built_in else "LinAlgError", message))

    def resolve(self, argument: Any, step: Step) -> Any:
        match argument:
            case list():
                return [self.resolve(item, step) for item in argument]
            case Size():
                return argument.value
            case View():
                array = self.read(argument)
                if step.promotion is not None:
                    array = dtypes.cast(array, step.promotion[0])
            case Number():
                parts = [alone(self.words[slot]) for slot in argument.slots]
                array = dtypes.cast(
                    lax.complex(*parts) if len(parts) == 2 else parts[0], argument.dtype
                )
            case Constant():
                array = jnp.asarray(
                    np.frombuffer(argument.data, argument.type.dtype).reshape(argument.type.shape)
                )
            case _:
                return argument
        return array if step.promotion is None else dtypes.cast(array, step.promotion[1])

    def supply(self, need: str, step: Step, index: int) -> Any:
        types = [None if view is None else view.type for view in step.destinations]
        match need:
            case "result":
                return next(each for each in types if each is not None)
            case "results":
                return types
            case "require":
                return self.require
            case "precision":
                # The user chose none. Deciding here lets one plan serve a chip that is not here.
                backend = client.backend()
                return (
                    backend.layer_precision
                    if cast(OpSpec, step.rule).layer
                    else backend.default_precision
                )
            case "is_checked":
                return self._is_checked
            case "transposed":
                return [view.strides[-2:-1] == (1,) for view in step.sources()]
            case "seed":
                return jnp.stack(
                    [*self.seed[:-1], self.seed[-1] + np.uint32(index * _STEP_SPACING % 2**32)]
                )
        raise ValueError(f"nothing supplies {need!r}")

    def compute(self, step: Step, index: int) -> list[Array | None]:
        """The new values of the step's first destinations, or None for one that stays."""
        rule = cast(OpSpec, step.rule)
        keywords = {
            need: self.supply(need, step, index) for need in rule.needs - step.keywords.keys()
        }
        keywords.update((name, self.resolve(value, step)) for name, value in step.keywords.items())
        results = rule.function(*self.resolve(list(step.arguments), step), **keywords)
        return [
            None if view is None or result is None else _conform(result, view, rule)
            for view, result in zip(step.destinations, _flatten(results), strict=False)
        ]

    def run(self, step: Step, index: int) -> None:
        for view, value in zip(step.destinations, self.compute(step, index), strict=False):
            if view is not None and value is not None:
                self.storages[view.storage] = views.write(
                    self.storages[view.storage], view, self.offset(view), value
                )


class _JoinedRun(PlanRun):
    """A foreach op's run. Its storages and its words may be parts of vectors."""

    def __init__(
        self, plan: Plan, offsets: Sequence[int], reads: Sequence[Any], words: Sequence[Part]
    ) -> None:
        self._plan, self._parts = plan, words
        count = len(plan.slots)
        given: list[Any] = [*words[:count], *map(alone, words[count:])]
        super().__init__(plan, offsets, reads, given)

    def run(self, step: Step, index: int) -> None:
        for view in step.views():
            self.storages[view.storage] = alone(self.storages[view.storage])
        super().run(step, index)

    def run_as_one(self, steps: Sequence[Step]) -> None:
        joined = copy.copy(self)
        step, vectors, joined.words = joining.as_one_step(steps, self.storages, self._parts)
        joined.storages = list(vectors)
        for storage, part in joining.split(
            cast(Array, joined.compute(step, 0)[0]), steps, self._plan
        ):
            self.storages[storage] = cast(Array, part)


def _flatten(results: Any) -> Iterator[Any]:
    for result in results if isinstance(results, list | tuple) else (results,):
        yield from result if isinstance(result, list | tuple) else (result,)


def _conform(result: Any, view: View, rule: OpSpec) -> Array:
    value = dtypes.cast(jnp.asarray(result), view.dtype)
    if value.shape == view.shape:
        return value
    if value.size == view.type.size:
        return lax.reshape(value, view.shape)
    if rule.fuses or value.ndim == 0 or view.type.size == 0:
        return (
            jnp.broadcast_to(value, view.shape)
            if view.type.size
            else jnp.zeros(view.shape, view.dtype)
        )
    raise ValueError(f"{rule.name} gave shape {value.shape} for a result of shape {view.shape}")


class _PlanFunction:
    """A plan as a JAX function, so that a stack of equal layers is traced once."""

    def __init__(self, plan: Plan, offsets: Sequence[int]) -> None:
        self.meanings: list[tuple[str, str]] = []
        groups = joining.groups_in(plan)

        def run(reads: list[Any], words: list[Any]) -> tuple[list[Array], list[Array]]:
            state = (_JoinedRun if groups else PlanRun)(plan, offsets, reads, words)
            for group in groups:
                cast(_JoinedRun, state).run_as_one([plan.steps[index] for index in group])
            done = {index for group in groups for index in group}
            for index, step in enumerate(plan.steps):
                if index not in done:
                    state.run(step, index)
            self.meanings = state.meanings
            results = [state.storages[storage] for storage in plan.results]
            return [
                jnp.zeros(each.shape, each.dtype) if isinstance(each, ArrayType) else each
                for each in results
            ], state.failures

        self.takes_parts = bool(groups)
        self.call = run if groups else jax.jit(run, inline=INLINE)


def has_flags(program: Program) -> bool:
    """Whether the executable's last result is its flags. They also tell when it is done."""
    return len(program.nodes) > 1 or program.nodes[0].plan.checked or program.has_effect


def packing_of(program: Program) -> Packing:
    ancestors = ancestors_in(program.nodes) if program.state else {}
    return Packing(program, ancestors, client.backend().largest_packed)


class ProgramFunction:
    """A program as a function of its arguments. Calling it fills in `checks`."""

    __name__ = "region"

    def __init__(self, program: Program) -> None:
        self.program, self.packing = program, packing_of(program)
        self.checks: list[Check] = []
        self._functions: dict[tuple[int, tuple[int, ...]], _PlanFunction] = {}
        self._exposed: dict[int, list[bool]] = {}  # by the id of a node's function

    def enter(self, inputs: dict[int, Array], words: dict[int, Array]) -> dict[int, Any]:
        """The inputs, as the nodes' functions take them."""
        return inputs

    def leave(self, value: Any) -> Any:
        return value

    def refusal(self, index: int, error: Exception) -> Exception:
        plan = self.program.nodes[index].plan
        return CompileError(f"{plan.name} at {plan.line} could not be lowered: {error}", index)

    def function_of(self, node: Node) -> _PlanFunction:
        identity = node.plan.id, self.program.offsets_of(node)
        if identity not in self._functions:
            self._functions[identity] = _PlanFunction(node.plan, identity[1])
        return self._functions[identity]

    def _exposed_results(self, node: Node, reads: list[Any], numbers: list[Any]) -> list[bool]:
        function = self.function_of(node)
        if id(function) not in self._exposed:
            if function.takes_parts:
                flags = [True] * len(node.values)
            elif rounding.is_elementwise(node.plan):
                flags = [rounding.is_arithmetic(node.plan)] * len(node.values)
            else:
                flags = rounding.exposed_results(
                    jax.make_jaxpr(function.call)(reads, numbers).jaxpr
                )
            wide = (each.dtype in rounding.WIDE_DTYPES for each in node.plan.result_types)
            self._exposed[id(function)] = [*map(all, zip(flags, wide, strict=False))]
        return self._exposed[id(function)]

    def _unpacked(self, arguments: Sequence[Array]) -> list[Any]:
        """The program's inputs, and then its vectors."""
        packs, plain = self.packing.packs, self.packing.plain_inputs
        inputs: dict[int, Any] = dict(zip(plain, arguments[len(packs) :], strict=False))
        for pack, vector in zip(packs, arguments, strict=False):
            starts = accumulate((each.size for each in pack.types), initial=0)
            for at, kind, start in zip(pack.inputs, pack.types, starts, strict=False):
                inputs[at] = Part(vector, start, kind.shape)
        return [*map(inputs.__getitem__, sorted(inputs)), *arguments[len(packs) + len(plain) :]]

    def _packed(self, outputs: Sequence[Any]) -> tuple[Array, ...]:
        packs = (joining.join([outputs[at] for at in each.outputs]) for each in self.packing.packs)
        return (*packs, *(alone(outputs[at]) for at in self.packing.plain_outputs))

    def __call__(self, *given: Array) -> tuple[Array, ...]:
        program, arguments = self.program, self._unpacked(given)
        words = {
            word.position: Part(vector, index, ())
            for vector, members in zip(
                arguments[len(program.inputs) :], program.vectors.values(), strict=True
            )
            for index, word in enumerate(members)
        }
        inputs = dict(zip(program.inputs, arguments, strict=False))
        sizes = {word.position: words[word.position].array for word in program.size_words}
        values = {UNINITIALIZED: None, **self.enter(inputs, sizes)}
        failures: list[Array] = []
        backend, settled = client.backend(), fusion.shared_results(program)
        ends = fusion.ends_of_chains(program, backend.longest_fused_chain)
        rounds = not dict(program.options).get(EXCESS_PRECISION)
        read = {operand for node in program.nodes for operand in node.operands if rounds}
        zero = cache(rounding.hidden_zero)
        chain = Chain() if program.has_effect else None
        for index, node in enumerate(program.nodes):
            function = self.function_of(node)
            reads = [values[operand] for operand in node.operands]
            numbers = [words[word.position] for word in program.words_of(node)]
            if not function.takes_parts:
                reads, numbers = list(map(alone, reads)), list(map(alone, numbers))
            if chain and node.plan.has_effect:
                reads = chain.before(reads)
            try:
                # The device's own trace shows this name.
                with jax.named_scope(node.plan.name):
                    results, failed = function.call(reads, numbers)
            except Exception as error:
                raise self.refusal(index, error) from error
            if chain and node.plan.has_effect:
                chain.after(results)
            for at, (value, result) in enumerate(zip(node.values, results, strict=True)):
                is_stored = isinstance(result, Part)  # and so rounded, and computed once
                if (
                    value in read
                    and not is_stored
                    and self._exposed_results(node, reads, numbers)[at]
                ):
                    result = rounding.rounded(result, zero())
                if value in ends and not is_stored:
                    result = lax.optimization_barrier(result)
                is_shared = value in settled and not is_stored
                values[value] = backend.computed_once(result) if is_shared else result
            failures += failed
            self.checks += [Check(index, *meaning) for meaning in function.meanings]
        outputs = self._packed([self.leave(values[value]) for value in program.outputs])
        if not has_flags(program):
            return outputs
        flags = jnp.stack(failures) if failures else jnp.zeros(1, bool)
        return (*outputs, flags | chain.link if chain else flags)
