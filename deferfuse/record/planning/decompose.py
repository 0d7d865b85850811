"""Turns a call into steps: its lowering's, or those of a decomposition down to ops that have one.

A decomposition runs on CPU tensors that hold no data, so that it takes the CPU's branches.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch

from deferfuse.backends.pjrt import buffers, client
from deferfuse.compat.torch_internals import (
    DispatchMode,
    Key,
    Op,
    call_kernel,
    decomposition_of,
    is_all_zeros,
    storage_id,
)
from deferfuse.graph.arrays import ArrayType, View, dense_order, dense_strides, memory_order
from deferfuse.graph.plan import Constant, Plan
from deferfuse.ops import limits, registry, schemas
from deferfuse.ops.dtypes import TO_TORCH
from deferfuse.record import host_memory
from deferfuse.record.operators import Operator, Values, map_tensors, operator_of, tensors_in
from deferfuse.record.planning.inference import infer
from deferfuse.record.planning.steps import Builder, Given, Unplannable, array_dtype, flatten
from deferfuse.record.planning.trials import Geometry

# A longer trace is a Python loop over elements, which compiles slower than the CPU runs it.
_MOST_STEPS = 4000
# C++ makes a constant by filling a new tensor through its address. One this small may be such.
_MOST_CONSTANT_BYTES = 2**16


def _kernel(op: Op, key: str) -> Callable[..., Any]:
    return partial(call_kernel, op, getattr(Key, key))


def _own_decomposition(op: Op) -> Callable[..., Any] | None:
    if op in registry.DECOMPOSITIONS:
        return registry.DECOMPOSITIONS[op]
    function = None if operator_of(op).spec.copies_through_view else decomposition_of(op)
    if function is not None:
        return function
    if op.namespace != "aten" or operator_of(op).is_addressing or schemas.has_kernel(op, "CPU"):
        return None
    keys = [key for key in schemas.EXPLICIT_KEYS if schemas.has_kernel(op, key)]
    return _kernel(op, keys[0]) if keys else None


@cache
def source_of(op: Op) -> tuple[Operator, Callable[..., Any]] | None:
    """The op to decompose in place of `op`, which is its functional form if it has one, and how."""
    own = None if operator_of(op).outs else op
    forms = (own,) if op in registry.DECOMPOSITIONS else (schemas.functional_form(op), own)
    for form in filter(None, forms):
        if (function := _own_decomposition(form)) is not None:
            return operator_of(form), function
    return None


def is_lowered(operator: Operator, values: Values) -> bool:
    lowering = operator.lowering
    dtypes = (each.dtype for each in tensors_in(values))
    if lowering is not None and limits.declines(client.planning_backend(), lowering, dtypes):
        return False
    if lowering is None or lowering.accepts is None:
        return lowering is not None
    if not operator.foreach:
        return lowering.accepts(operator.named(values))
    names = [each.name for each in operator.parameters]
    return all(
        lowering.accepts(dict(zip(names, element, strict=True)))
        for element in operator.elements(values)
    )


def check_decomposes(operator: Operator) -> None:
    if operator.data_dependent or source_of(operator.op) is None:
        declined = " for these arguments" if operator.lowering is not None else ""
        raise Unplannable(f"{operator.op} has no lowering{declined}")


def _arguments_for(source: Operator, operator: Operator, values: Values) -> tuple[Values, Any]:
    """The arguments of a call of `operator`, as the decomposition of `source` takes them."""
    positional, keywords = operator.split(
        operator.replaced(values, device=torch.device("cpu"), generator=None)
    )
    # A decomposition may not take a keyword that is rarely given.
    defaults = source.named(source.bind([], {}))
    keywords = {
        name: value
        for name, value in keywords.items()
        if name in defaults and (type(value) is not type(defaults[name]) or value != defaults[name])
    }
    # With `out=`, a factory or a reduction works in the dtype of that tensor.
    if operator.outs and "dtype" in source.split(source.names)[1]:
        keywords.setdefault("dtype", TO_TORCH[values[operator.outs[0]].dtype])
    return positional, keywords


def plan_of(name: str, function: Callable[..., Any], operands: Sequence[ArrayType]) -> Plan:
    """A pure function as a plan, whose storages are laid out by rows. It is given CPU tensors."""
    builder = Builder([])

    def allocate(kind: ArrayType) -> View:
        strides = dense_strides(kind.shape, range(kind.ndim))
        return builder.allocate(Geometry(TO_TORCH[kind.dtype], kind.shape, strides))

    fresh = []
    for result in Tracer(builder).trace(function, list(map(allocate, operands))):
        builder.copy(result, copy := allocate(result.type))
        fresh.append(copy.storage)
    storages, steps = tuple(builder.storages), tuple(builder.steps)
    plan = Plan(name, storages, len(operands), steps, tuple(fresh), (), (), "")
    if plan.random or plan.has_effect or plan.writes:
        raise Unplannable("it draws random numbers, or changes a tensor that it has captured")
    return plan


class Tracer(DispatchMode):
    def __init__(self, builder: Builder) -> None:
        super().__init__()
        self._builder = builder
        # The plan's storage for each CPU storage. Holding a tensor keeps its id from being reused.
        self._storages: dict[int, tuple[int, torch.Tensor]] = {}
        self._active: list[Op] = []
        self._refusal: str | None = None

    def decompose(self, operator: Operator, symbols: Values, results: list[Any]) -> None:
        """Add steps that compute the views `results`, and the arguments that the op writes."""
        found = source_of(operator.op)
        if found is None or operator.op in self._active:
            raise Unplannable(f"{operator.op} has no lowering")
        source, function = found
        copies: list[tuple[View, View]] = []
        values = [
            symbol if index in operator.outs else self._private_copy(symbol, copies)
            for index, symbol in enumerate(symbols)
        ]
        first_step = len(self._builder.steps)
        positional, keywords = _arguments_for(source, operator, values)
        self._active.append(operator.op)
        computed = source.as_list(self._run(function, positional, keywords))
        self._active.pop()
        # Batch norm updates its statistics although its schema does not say so.
        written = self._builder.written_since(first_step)
        for original, copy in copies:
            if copy.storage in written:
                self._builder.copy(copy, original)
        if source is operator:
            fresh = [index for index, given in enumerate(operator.returned) if given is None]
            computed, results = [computed[at] for at in fresh], [results[at] for at in fresh]
        else:
            targets = operator.outs or operator.written
            results = results + [symbols[at] for at in targets if at not in operator.returned]
        for tensor, destination in zip(flatten(computed), flatten(results), strict=True):
            if destination is not None and 0 not in destination.shape:
                if tensor is None or tensor.shape != destination.shape:
                    raise Unplannable(f"the decomposition of {operator.op} gives another shape")
                self._builder.copy(self._view_of(tensor), destination)

    def trace(self, function: Callable[..., Any], arguments: list[View]) -> list[View]:
        """Add the steps of a function from tensors to a list of tensors."""
        results = self._run(function, list(map(self._tensor_for, arguments)), {})
        return list(map(self._view_of, results))

    def _run(self, function: Callable[..., Any], positional: Values, keywords: Any) -> Any:
        try:
            with self:
                result = function(*positional, **keywords)
        finally:
            # A composite kernel may have caught the refusal, or changed its type.
            if self._refusal is not None:
                raise Unplannable(self._refusal)
        if result is NotImplemented:
            raise Unplannable(f"the decomposition of {self._active[-1]} declined")
        return result

    def _private_copy(self, symbol: Any, copies: list[tuple[View, View]]) -> Any:
        """Inner views are static, so a trace works on a copy of each argument. XLA removes it."""
        if isinstance(symbol, list):
            return [self._private_copy(item, copies) for item in symbol]
        if isinstance(symbol, Given):
            if symbol.dtype is None:
                return symbol.value
            copy = self._builder.allocate(Geometry(TO_TORCH[symbol.dtype], (), ()))
        elif isinstance(symbol, View):
            shape, strides = symbol.shape, symbol.strides
            if dense_order(shape, strides) is None:
                order = range(len(shape)) if 0 in strides else memory_order(strides)
                strides = dense_strides(shape, order)
            copy = self._builder.allocate(Geometry(TO_TORCH[symbol.dtype], shape, strides))
            copies.append((symbol, copy))
        else:
            return symbol
        self._builder.copy(symbol, copy)
        return self._tensor_for(copy)

    def _tensor_for(self, view: Any) -> Any:
        """A tensor that stands for a new storage of the plan."""
        if not isinstance(view, View):
            return view and [self._tensor_for(each) for each in view]
        dtype = TO_TORCH[view.dtype]
        tensor = torch.empty_strided(view.shape, view.strides, dtype=dtype, device="cpu")
        self._storages[storage_id(tensor)] = view.storage, tensor
        return tensor

    def _adopt(self, tensor: torch.Tensor, has_data: bool) -> None:
        """Give a storage of the plan to a tensor that no step has made."""
        storage = tensor.untyped_storage()
        base = host_memory.type_for(tensor, storage.nbytes())
        strides = dense_strides(base.shape, range(base.ndim))
        whole = self._builder.allocate(Geometry(TO_TORCH[base.dtype], base.shape, strides))
        self._storages[storage_id(tensor)] = whole.storage, tensor
        if has_data and any(data := buffers.array_at(0, storage.data_ptr(), base).tobytes()):
            self._builder.copy(Constant(data, base), whole)

    def _view_of(self, tensor: torch.Tensor) -> View:
        if not tensor.is_cpu:
            raise Unplannable("the decomposition left the CPU")
        if storage_id(tensor) not in self._storages:
            self._adopt(tensor, has_data=not is_all_zeros(tensor))
        storage, _ = self._storages[storage_id(tensor)]
        layout = tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset())
        signs = tensor.is_conj(), tensor.is_neg()
        return View(storage, array_dtype(tensor.dtype), *layout, None, *signs)

    def __torch_dispatch__(self, func: Op, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        operator = operator_of(func)
        try:
            return self._trace(operator, operator.bind(args, kwargs or {}))
        except Unplannable as refusal:
            self._refusal = self._refusal or str(refusal)
            raise

    def _trace(self, operator: Operator, values: Values) -> Any:
        if len(self._builder.steps) > _MOST_STEPS:
            raise Unplannable("the decomposition is too long")
        if operator.op.namespace == "prims" and hasattr(operator.op, "impl_aten"):
            return self._run(operator.op.impl_aten, *operator.split(values))
        if operator.composite and not operator.is_addressing:
            kernel = _kernel(operator.op, "CompositeImplicitAutograd")
            return self._run(kernel, *operator.split(values))
        if operator.metadata_only or operator.resizes:
            return self._rearrange(operator, values)
        if operator.data_dependent and not any(
            storage_id(each) in self._storages for each in tensors_in(values)
        ):
            return operator.call(values)  # it reads only constants
        lowered = is_lowered(operator, values)
        if not lowered:
            check_decomposes(operator)
        outcome = infer(operator, values, [])
        outs = tensors_in([values[index] for index in operator.outs])
        for out, geometry in zip(outs, flatten(outcome.outs), strict=True):
            if out.shape != geometry.shape:
                out.set_(self._tensor_for(self._builder.allocate(geometry)))
        symbols = map_tensors(self._view_of, values)
        results = self._builder.allocate_results(operator, symbols, outcome)
        if lowered:
            self._builder.add(operator, symbols, results, operator.mutated(values))
        else:
            self.decompose(operator, symbols, results)
        pairs = zip(operator.returned, results, strict=True)
        return operator.from_list(
            [self._tensor_for(view) if given is None else values[given] for given, view in pairs]
        )

    def _rearrange(self, operator: Operator, values: Values) -> Any:
        """Run an op that makes, views or resizes tensors without computing anything."""
        sizes = {storage_id(each): each.untyped_storage().nbytes() for each in tensors_in(values)}
        result = operator.call(values)
        for tensor in tensors_in(result):
            storage, before = tensor.untyped_storage(), sizes.get(storage_id(tensor), 0)
            if storage.nbytes() == before or is_all_zeros(tensor):
                continue
            if before:
                raise Unplannable("the decomposition grows a storage")
            self._storages.pop(storage_id(tensor), None)
            if storage.nbytes() <= _MOST_CONSTANT_BYTES:
                storage.fill_(0)  # type: ignore[attr-defined]
            else:
                self._adopt(tensor, has_data=False)
        return result
