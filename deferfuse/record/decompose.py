"""Plans an op that has no lowering, by tracing a decomposition down to ops that do.

The trace runs on CPU tensors that hold no data, so that a decomposition takes the CPU's branches.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch._prims
from torch._decomp import decomposition_table
from torch.utils._python_dispatch import TorchDispatchMode

from deferfuse.graph.arrays import ArrayType, View, dense_order, dense_strides, memory_order
from deferfuse.graph.plan import Constant
from deferfuse.ops import registry, schemas
from deferfuse.ops.dtypes import TO_TORCH
from deferfuse.ops.registry import aten
from deferfuse.ops.schemas import Op
from deferfuse.record.inference import Geometry, infer
from deferfuse.record.operators import Operator, Values, map_tensors, operator_of, tensors_in
from deferfuse.record.signature import storage_id
from deferfuse.record.steps import Builder, Given, Unplannable, array_dtype

# A longer trace is a Python loop over elements, which compiles slower than the CPU runs it.
_MOST_STEPS = 2000
# Composite kernels that read a CPU tensor through its address, where no dispatch mode sees it.
READS_HOST_MEMORY = frozenset(
    {"_pack_padded_sequence", "_ctc_loss", "_ctc_loss_backward", "_nested_tensor_from_tensor_list"}
)
_COMPOSITE_KEYS = (
    "CompositeExplicitAutograd",
    "CompositeExplicitAutogradNonFunctional",
    "CompositeImplicitAutograd",
)


def _own_decomposition(op: Op) -> Callable[..., Any] | None:
    if op in registry.DECOMPOSITIONS:
        return registry.DECOMPOSITIONS[op]
    if (
        op.namespace == "prims"
        and (prim := getattr(torch._prims, op.overloadpacket.__name__, None)) is not None
    ):
        return getattr(prim, "impl_aten", None)
    if op in decomposition_table and not any(map(schemas.is_out, op._schema.arguments)):
        return decomposition_table[op]
    if (
        op.namespace != "aten"
        or op.overloadpacket.__name__ in READS_HOST_MEMORY
        or schemas.has_kernel(op, "CPU")
    ):
        return None
    keys = [key for key in _COMPOSITE_KEYS if schemas.has_kernel(op, key)]
    return partial(op._op_dk, getattr(torch._C.DispatchKey, keys[0])) if keys else None


def source_of(op: Op) -> tuple[Op, Callable[..., Any]] | None:
    """The op to decompose in place of `op`, which is its functional form if it has one, and how."""
    for candidate in filter(None, (schemas.functional_form(op), op)):
        if (function := _own_decomposition(candidate)) is not None:
            return candidate, function
    return None


def is_lowered(operator: Operator, values: Values) -> bool:
    lowering = operator.lowering
    if lowering is None or lowering.accepts is None:
        return lowering is not None
    if not operator.foreach:
        return lowering.accepts(operator.named(values))
    count = len(next(value for value in values if isinstance(value, list)))
    names = [each.name for each in operator.parameters]
    elements = (
        [value[index] if isinstance(value, list) else value for value in values]
        for index in range(count)
    )
    return all(lowering.accepts(dict(zip(names, element, strict=False))) for element in elements)


class Tracer(TorchDispatchMode):
    def __init__(self, builder: Builder) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.builder = builder
        # Holding the tensors keeps their storages' ids from being used again.
        self._storages: dict[int, tuple[int, torch.Tensor]] = {}
        self._active: list[Op] = []
        self._refusal: Unplannable | None = None

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # skipping would import Dynamo, which takes a second

    def _tensor(self, view: View) -> torch.Tensor:
        tensor = torch.empty_strided(
            view.shape, view.strides, dtype=TO_TORCH[view.dtype], device="cpu"
        )
        self._storages[storage_id(tensor)] = view.storage, tensor
        return tensor

    def _adopt(self, tensor: torch.Tensor, has_data: bool) -> None:
        """Give a storage of the plan to a tensor that was made outside it."""
        length = tensor.untyped_storage().nbytes() // tensor.itemsize
        whole = (
            tensor.as_strided((length,), (1,), 0)
            if length != tensor.numel() or 0 in tensor.stride()
            else tensor
        )
        view = self.builder.allocate(Geometry.of(whole))
        self._storages[storage_id(tensor)] = view.storage, tensor
        if has_data and length:
            data = whole.resolve_conj().contiguous().reshape(-1).view(torch.uint8).numpy().tobytes()
            self.builder.copy(Constant(data, ArrayType(view.shape, view.dtype)), view)

    def view_of(self, tensor: torch.Tensor) -> View:
        if not tensor.is_cpu:
            raise Unplannable("the decomposition left the CPU")
        if storage_id(tensor) not in self._storages:
            self._adopt(tensor, has_data=True)
        storage, _ = self._storages[storage_id(tensor)]
        geometry = tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset())
        return View(
            storage, array_dtype(tensor.dtype), *geometry, None, tensor.is_conj(), tensor.is_neg()
        )

    def _private_copy(self, value: Any) -> Any:
        """Inner views are static, so the trace works on a copy of each argument. XLA removes it."""
        if isinstance(value, list):
            return [self._private_copy(item) for item in value]
        if isinstance(value, Given):
            if value.dtype is None:
                return value.value
            geometry = Geometry(TO_TORCH[value.dtype], (), ())
        elif isinstance(value, View):
            order = dense_order(value.shape, value.strides)
            strides = (
                value.strides
                if order is not None
                else dense_strides(value.shape, memory_order(value.strides))
            )
            geometry = Geometry(TO_TORCH[value.dtype], value.shape, strides)
        else:
            return value
        view = self.builder.allocate(geometry)
        self.builder.copy(value, view)
        return self._tensor(view)

    def plan(self, operator: Operator, symbols: Values, results: list[Any]) -> None:
        """Add steps that compute `results`, and the arguments that the op writes."""
        values = [
            symbol if index in operator.outs else self._private_copy(symbol)
            for index, symbol in enumerate(symbols)
        ]
        destinations = results + [
            symbols[index] for index in operator.written if index not in operator.returned
        ]
        for source, destination in self._decompose(operator, values, destinations):
            if destination is None or 0 in destination.shape:
                continue
            view = self.view_of(source)
            if view.shape != destination.shape:
                raise Unplannable(
                    f"the decomposition of {operator.op} disagrees with the CPU about a shape"
                )
            self.builder.copy(view, destination)

    def _decompose(
        self, operator: Operator, values: Values, destinations: list[Any]
    ) -> list[tuple[Any, Any]]:
        """Pair each of the call's destinations with the tensor that belongs in it."""
        found = source_of(operator.op)
        if found is None or operator.op in self._active:
            raise Unplannable(f"{operator.op} has no lowering")
        source, function = operator_of(found[0]), found[1]
        if source is not operator:
            inputs = [value for index, value in enumerate(values) if index not in operator.outs]
            positional, keywords = operator.split(values)
            keywords = {name: value for name, value in keywords.items() if name in source.names}
            if (
                "dtype" in source.names
                and keywords.get("dtype") is None
                and source.arguments[source.names.index("dtype")].kwarg_only
                and operator.outs
            ):
                first = destinations[0]
                keywords["dtype"] = (
                    TO_TORCH[first.dtype] if isinstance(first, View) else first.dtype
                )
            values = source.bind(inputs[: len(positional)], keywords)
        elif any(isinstance(each, View) for each in values):
            raise Unplannable(f"{operator.op} has no functional form")
        positional, keywords = source.split(
            source.replaced(values, device=torch.device("cpu"), generator=None)
        )
        # Decompositions do not all take the keywords that are rarely given.
        defaults = source.named(source.bind([], {}))
        keywords = {
            name: value
            for name, value in keywords.items()
            if isinstance(value, torch.Tensor | list) or repr(value) != repr(defaults[name])
        }
        self._active.append(operator.op)
        try:
            with self:
                result = function(*positional, **keywords)
        finally:
            self._active.pop()
        # A composite kernel may have caught the exception, or changed its type.
        if self._refusal is not None:
            raise self._refusal
        if result is NotImplemented:
            raise Unplannable(f"the decomposition of {operator.op} declined")
        sources = source.as_list(result) + [
            values[index] for index in source.written if index not in source.returned
        ]
        pairs: list[tuple[Any, Any]] = []
        for part, destination in zip(sources, destinations, strict=True):
            pairs += (
                zip(part, destination, strict=True)
                if isinstance(destination, list)
                else [(part, destination)]
            )
        return pairs

    def __torch_dispatch__(self, func: Op, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        operator = operator_of(func)
        try:
            return self._trace(operator, operator.bind(args, kwargs or {}))
        except Unplannable as refusal:
            self._refusal = refusal
            raise

    def _trace(self, operator: Operator, values: Values) -> Any:
        if len(self.builder.steps) > _MOST_STEPS:
            raise Unplannable("the decomposition is too long")
        if operator.resizes and values[0].numel() == 0 and operator.name == "resize_":
            self._storages.pop(storage_id(values[0]), None)
            self._adopt(operator.call(values), has_data=False)
            return values[0]
        if operator.metadata_only or (
            operator.name == "resize_" and torch.Size(values[1]).numel() <= values[0].numel()
        ):
            known = {storage_id(each) for each in tensors_in(values)}
            result = operator.call(values)
            for tensor in tensors_in(result):
                if not tensor._is_zerotensor() and storage_id(tensor) not in known:
                    self._adopt(tensor, has_data=False)
            return result
        if is_lowered(operator, values):
            return self._lower(operator, values)
        if operator.data_dependent or operator.resizes:
            raise Unplannable(f"{operator.op} reads values")
        return self._expand(operator, values)

    def _resize_outs(self, operator: Operator, values: Values, geometries: list[Any]) -> None:
        for index, geometry in zip(operator.outs, geometries, strict=True):
            out = values[index]
            if isinstance(geometry, Geometry) and tuple(out.shape) != geometry.shape:
                out.set_(self._tensor(self.builder.allocate(geometry)))

    def _lower(self, operator: Operator, values: Values) -> Any:
        outcome = infer(operator, values, [])
        self._resize_outs(operator, values, outcome.outs)
        symbols = map_tensors(self.view_of, values)
        results = self.builder.allocate_results(operator, symbols, outcome)
        self.builder.add(operator, symbols, results, operator.mutated(values))

        def tensor(view: Any) -> Any:
            return (
                [tensor(each) for each in view]
                if isinstance(view, list)
                else view and self._tensor(view)
            )

        pairs = zip(operator.returned, results, strict=True)
        return operator.from_list(
            [tensor(view) if argument is None else values[argument] for argument, view in pairs]
        )

    def _expand(self, operator: Operator, values: Values) -> Any:
        kept = [None if argument is None else values[argument] for argument in operator.returned]
        destinations = kept + [
            values[index] for index in operator.written if index not in operator.returned
        ]
        results = []
        for source, destination in self._decompose(operator, values, destinations):
            if destination is not None and destination is not source:
                if destination.shape != source.shape:
                    destination.set_(
                        self._tensor(
                            self.builder.allocate(
                                Geometry(
                                    destination.dtype,
                                    source.shape,
                                    dense_strides(source.shape, range(source.ndim)),
                                )
                            )
                        )
                    )
                self._trace(operator_of(aten.copy_.default), [destination, source, False])
            results.append(source if destination is None else destination)
        return operator.from_list(results[: len(kept)])
