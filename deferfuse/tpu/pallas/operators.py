"""The PyTorch op that `jax_op` makes."""

import itertools
import re
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import cached_property
from typing import Any

import torch
from jax import Array

from deferfuse.config import DEVICE_NAME
from deferfuse.ops.dtypes import FROM_TORCH
from deferfuse.ops.registry import describe
from deferfuse.record.operators import tensors_in
from deferfuse.tpu.pallas import annotations, calls, gradients
from deferfuse.tpu.pallas.annotations import Signature
from deferfuse.tpu.pallas.meshes import Sharding

_NAME = re.compile(r"(?!(?:aten|prim|prims|deferfuse|_)::)[a-z_]\w*::[a-z_]\w*", re.I | re.A)
_TENSOR = torch.Tensor  # stands in a call's arguments for each of its tensors

_defined: dict[str, "JaxOp"] = {}
_gradient_numbers = itertools.count()


def check_name(name: Any) -> None:
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise ValueError(
            f'The name of a jax_op is "namespace::op", such as "pallas::add_vectors", with two '
            f"identifiers and a namespace that is not PyTorch's own. Got {name!r}."
        )


def _without_tensors(value: Any) -> Any:
    """What is static in an argument."""
    if isinstance(value, list | tuple):
        return tuple(map(_without_tensors, value))
    if isinstance(value, torch.Tensor):
        return _TENSOR
    return int(value) if isinstance(value, torch.SymInt) else value


def _for_jax(value: Any) -> Any:
    return FROM_TORCH[value] if isinstance(value, torch.dtype) else value


def _filled(template: Any, supply: Iterator[Any]) -> Any:
    """Undo `_without_tensors`, with the next items of `supply` for the tensors."""
    if not isinstance(template, tuple):
        return next(supply) if template is _TENSOR else template
    items = [_filled(each, supply) for each in template]
    return items if all(each is _TENSOR for each in template) else tuple(items)


class JaxOp(torch.library.CustomOpDef):
    """`register_fake` and `register_autograd` replace what is derived from the function."""

    def __init__(
        self,
        name: str,
        signature: Signature,
        function: Callable[..., Any],
        donated: Sequence[int] = (),
        label: str | None = None,
        sharding: Sharding | None = None,
    ) -> None:
        self._signature = signature
        self._function = function
        self._donated = donated
        self._sharding = sharding
        self._label = label or name
        self._kernels: dict[Hashable, calls.Kernel] = {}
        self._is_replaced = False
        if name in _defined:
            # PyTorch frees the old op, and a call through its handle could crash.
            _defined[name]._is_replaced = True
        namespace, _, short_name = name.partition("::")
        super().__init__(namespace, short_name, signature.schema, self._record)
        _defined[name] = self
        self.register_kernel(None, self._record)
        self.register_fake(self._infer)
        describe(self._opoverload, only_calls_ops=sharding is None)
        if signature.returns and sharding is None:
            self.register_autograd(self._backward, setup_context=self._save)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._is_replaced:
            raise RuntimeError(
                f"{self._label} has been defined again, and this is the earlier op. "
                "Give each kernel a name of its own."
            )
        # A compiled graph may read an argument again, in its backward pass. Liveness serves there.
        if not self._donated or torch.compiler.is_compiling():
            return self._opoverload(*args, **kwargs)
        values = self._signature.bind(args, kwargs)
        named = tensors_in([values[position] for position in self._donated])
        plain = torch.Tensor, torch.nn.Parameter
        given = [each for each in named if type(each) in plain and each.device.type == DEVICE_NAME]
        is_saved = torch.is_grad_enabled() and any(t.requires_grad for t in tensors_in(values))
        if is_saved or not given:
            return self._opoverload(*args, **kwargs)
        from deferfuse.tpu.pallas.donation import donating

        with donating(self._label, given):
            return self._opoverload(*args, **kwargs)

    def _kernel(self, values: list[Any]) -> tuple[calls.Kernel, list[torch.Tensor]]:
        tensors, template = list(tensors_in(values)), _without_tensors(values)
        operands = list(map(calls.type_of, tensors))
        # `repr` tells 0.0 from -0.0, and makes NaN equal to itself.
        static = repr(template)
        key = static, *operands
        if key not in self._kernels:

            def function(*arrays: Array) -> list[Array]:
                arguments = map(_for_jax, _filled(template, iter(arrays)))
                return self._signature.flatten_results(self._function(*arguments))

            local = function if self._sharding is None else self._sharding.for_shards(function)
            self._kernels[key] = calls.Kernel(self._label, local, operands, static)
        return self._kernels[key], tensors

    def _record(self, /, *args: Any, **kwargs: Any) -> Any:
        kernel, tensors = self._kernel(self._signature.bind(args, kwargs))
        calls.device_of(self._label, tensors)
        sharding = self._sharding
        results = kernel(tensors) if sharding is None else sharding.call(kernel, tensors)
        return self._signature.pack_results(results)

    def _infer(self, /, *args: Any, **kwargs: Any) -> Any:
        kernel, tensors = self._kernel(self._signature.bind(args, kwargs))
        place = calls.device_of(self._label, tensors)
        return self._signature.pack_results(kernel.empty_results(place))

    @cached_property
    def _gradient(self) -> "JaxOp":
        """An op of this same kind, so it compiles, and has a gradient in turn."""
        return JaxOp(
            f"deferfuse_gradients::{self._name}_{next(_gradient_numbers)}",
            gradients.signature_of(self._signature),
            gradients.function_of(self._label, self._signature, self._function),
            label=f"{self._label}_backward",
        )

    def _save(self, ctx: Any, inputs: Any, output: Any, keyword_only_inputs: Any = None) -> None:
        values = self._signature.bind(inputs, keyword_only_inputs or {})
        tensors = list(tensors_in(values))
        ctx.save_for_backward(*tensors)
        ctx.template = _without_tensors(values)
        ctx.wanted = [place for place, each in enumerate(tensors) if each.requires_grad]
        ctx.inexact = [each.is_floating_point() or each.is_complex() for each in tensors_in(output)]

    def _backward(self, ctx: Any, *of_results: Any) -> Any:
        flat = of_results[0] if self._signature.returns == "Tensor[]" else of_results
        tensors = ctx.saved_tensors
        found = self._gradient(
            list(itertools.compress(flat, ctx.inexact)),
            ctx.wanted,
            *_filled(ctx.template, iter(tensors)),
        )
        by_place = dict(zip(ctx.wanted, found, strict=True))
        supply = map(by_place.get, range(len(tensors)))
        answers = _filled(ctx.template, supply)[: len(ctx.needs_input_grad)]
        return tuple(each if isinstance(each, torch.Tensor | list) else None for each in answers)


def define(
    name: str,
    function: Callable[..., Any],
    *,
    donate_argnums: int | Sequence[int] | None,
    sharding: Sharding | None,
) -> JaxOp:
    signature, in_order = annotations.read(name, function)
    donated = [donate_argnums] if isinstance(donate_argnums, int) else list(donate_argnums or ())
    arrays = [place for place, each in enumerate(signature.parameters) if each.takes_tensors]
    if not set(donated) <= set(arrays):
        raise ValueError(
            f"donate_argnums of {name} is {donate_argnums!r}, but its arrays are at {arrays}."
        )
    return JaxOp(name, signature, in_order, donated, sharding=sharding)
