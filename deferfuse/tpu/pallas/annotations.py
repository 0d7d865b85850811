"""Reads an op's schema from the annotations of a JAX function."""

import inspect
import typing
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from types import NoneType, SimpleNamespace, UnionType
from typing import Any

import jax
import numpy as np
import torch

from deferfuse.compat.torch_internals import parse_schema

_STATIC = {
    int: "SymInt",
    float: "float",
    bool: "bool",
    str: "str",
    np.dtype: "ScalarType",
    torch.dtype: "ScalarType",
}
_EMPTY = inspect.Parameter.empty
_TAKEN = "jax.Array, int, float, bool, str or jnp.dtype, a sequence of one of them, or optional"


@dataclass(frozen=True)
class Parameter:
    name: str
    type: str  # as a schema spells it
    default: Any = _EMPTY
    by_keyword: bool = False

    @property
    def takes_tensors(self) -> bool:
        return self.type.startswith("Tensor")

    def __str__(self) -> str:
        default = "" if self.default is _EMPTY else f"={_literal(self.default)}"
        return f"{self.type} {self.name}{default}"


@dataclass(frozen=True)
class Signature:
    parameters: tuple[Parameter, ...]  # in the schema's order
    # "Tensor", "Tensor[]", or the length of a tuple, where 0 stands for None.
    returns: str | int

    @property
    def schema(self) -> str:
        positional = [str(each) for each in self.parameters if not each.by_keyword]
        keywords = [str(each) for each in self.parameters if each.by_keyword]
        arguments = ", ".join([*positional, *(["*", *keywords] if keywords else [])])
        if isinstance(self.returns, str):
            return f"({arguments}) -> {self.returns}"
        return f"({arguments}) -> ({', '.join(['Tensor'] * self.returns)})"

    def bind(self, positional: Sequence[Any], keywords: dict[str, Any]) -> list[Any]:
        """All the arguments of a call. The dispatcher leaves out those at their defaults."""
        rest = self.parameters[len(positional) :]
        return [*positional, *(keywords.get(each.name, each.default) for each in rest)]

    def flatten_results(self, results: Any) -> list[Any]:
        """Raises unless the function returned what its annotation says."""
        flat = [] if results is None else results
        flat = list(flat) if isinstance(flat, list | tuple) else [flat]
        if self.returns == "Tensor":
            wanted, fits = "one array", len(flat) == 1 and flat[0] is results
        elif self.returns == "Tensor[]":
            wanted, fits = "a sequence of arrays", isinstance(results, list | tuple)
        else:
            wanted, fits = f"{self.returns} arrays", len(flat) == self.returns
        if not fits or not all(isinstance(each, jax.Array | np.ndarray) for each in flat):
            raise TypeError(f"The function is annotated to return {wanted}, but gave {results!r}.")
        return flat

    def pack_results(self, tensors: list[torch.Tensor]) -> Any:
        if self.returns == "Tensor[]":
            return tensors
        return tensors[0] if self.returns == "Tensor" else tuple(tensors) or None


def _literal(value: Any) -> str:
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_literal, value))}]"
    if isinstance(value, str):
        return '"{}"'.format(value.replace("\\", "\\\\").replace('"', '\\"'))
    if isinstance(value, type | np.dtype | torch.dtype):
        name = str(value) if isinstance(value, torch.dtype) else np.dtype(value).name
        return name.removeprefix("torch.")
    return repr(value)


def _is_array(annotation: Any) -> bool:
    # `array_type` is jaxtyping's, and a union is such as `jax.typing.ArrayLike`.
    if typing.get_origin(annotation) in (typing.Union, UnionType):
        return any(map(_is_array, typing.get_args(annotation)))
    return getattr(annotation, "array_type", annotation) is jax.Array


def _schema_type(annotation: Any) -> str | None:
    origin, members = typing.get_origin(annotation), typing.get_args(annotation)
    if origin in (typing.Union, UnionType):
        kinds = {_schema_type(each) for each in members if each is not NoneType}
        kind = "Tensor" if _is_array(annotation) else kinds.pop() if len(kinds) == 1 else None
        return kind and kind + "?" * (NoneType in members)
    if origin in (list, tuple, Sequence):
        kinds = {_schema_type(each) for each in members if each is not ...}
        kind = kinds.pop() if len(kinds) == 1 else None
        return None if kind is None or kind.endswith(("]", "?")) else f"{kind}[]"
    return "Tensor" if _is_array(annotation) else _STATIC.get(annotation)


def _returns(name: str, annotation: Any) -> str | int:
    if annotation is _EMPTY:
        raise TypeError(f"{name} needs an annotation for its result, such as `-> jax.Array`.")
    if annotation is NoneType:
        return 0
    kind, members = _schema_type(annotation), typing.get_args(annotation)
    if kind not in ("Tensor", "Tensor[]"):
        raise TypeError(
            f"{name} must return jax.Array, a tuple or a list of them, or None, not {annotation}."
        )
    # To a schema, a tuple of one tensor is that tensor.
    is_fixed = typing.get_origin(annotation) is tuple and len(members) > 1 and ... not in members
    return len(members) if is_fixed else kind


def _resolved(name: str, function: Any, annotation: Any) -> Any:
    """Evaluate the strings in an annotation. `inspect` does not for a function under `jax.jit`."""
    while isinstance(function := inspect.unwrap(function), partial):
        function = function.func
    # A function that was defined beside its imports does not have them among its globals.
    names = {"jax": jax, "jnp": jax.numpy, **getattr(function, "__globals__", {})}
    try:
        holder = SimpleNamespace(__annotations__={name: annotation})
        return typing.get_type_hints(holder, names)[name]
    except NameError as error:
        raise TypeError(f"An annotation of {name} cannot be resolved: {error}.") from None


def read(name: str, function: Callable[..., Any]) -> tuple[Signature, Callable[..., Any]]:
    """The signature, and `function` in a form that takes its arguments in the schema's order."""
    if not callable(function):
        raise TypeError(f"{name} must be made from a function, not {function!r}.")
    inspected = inspect.signature(function)
    bound = function.keywords if isinstance(function, partial) else {}
    parameters = []
    for each in inspected.parameters.values():
        if each.name in bound:
            continue
        if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            raise TypeError(f"{name} cannot take `{each}`: an op has a fixed list of arguments.")
        if each.annotation is _EMPTY:
            raise TypeError(f"Argument `{each.name}` of {name} needs an annotation: {_TAKEN}.")
        if (kind := _schema_type(_resolved(name, function, each.annotation))) is None:
            raise TypeError(
                f"Argument `{each.name}` of {name} is annotated {each.annotation}. It must be "
                f"{_TAKEN}. Give any other value with functools.partial."
            )
        kind += "?" * (each.default is None and not kind.endswith("?"))
        # Autograd does not see a tensor that a schema takes only by keyword.
        by_keyword = each.kind is each.KEYWORD_ONLY and not kind.startswith("Tensor")
        parameters.append(Parameter(each.name, kind, each.default, by_keyword))
    parameters.sort(key=lambda each: each.by_keyword)
    returns = _returns(name, _resolved(name, function, inspected.return_annotation))
    signature = Signature(tuple(parameters), returns)
    try:
        parse_schema(name + signature.schema)
    except RuntimeError as error:
        raise TypeError(f"PyTorch cannot express the arguments of {name}: {error}") from None
    count = sum(each.kind < each.KEYWORD_ONLY for each in inspected.parameters.values())
    names = [each.name for each in parameters[count:]]

    def in_order(*values: Any) -> Any:
        return function(*values[:count], **dict(zip(names, values[count:], strict=True)))

    return signature, in_order
