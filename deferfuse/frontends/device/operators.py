"""Which ops the shim takes by name."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch.nn.attention import SDPBackend

from deferfuse.compat import patches
from deferfuse.compat.imports import when_imported
from deferfuse.compat.torch_internals import (
    Op,
    aten_ops_with_kernels,
    has_own_dispatch,
    keys_of,
    schema_of,
    without_function_overrides,
)
from deferfuse.config import DEVICE_NAME
from deferfuse.ops import registry, schemas
from deferfuse.record.operators import operator_of


def _may_change_device(op: Op) -> bool:
    """The composite kernel of an op like `full_like` must sort out where its result goes."""
    kinds = [
        schemas.type_name(each) for each in schema_of(op).arguments if not schemas.is_out(each)
    ]
    return "Device" in kinds and "Tensor" in kinds


def _follows_a_listed_op(op: Op) -> bool:
    """Whether `op` is an in-place, `out=` or foreach form that the planner can take whole."""
    operator = operator_of(op)
    decomposes = not operator.foreach and schemas.functional_form(op) in registry.DECOMPOSITIONS
    return decomposes or operator.lowering is not None


def whole_ops(direct: Iterable[Op]) -> list[str]:
    """The ops whose composite kernels the device overrides. Any other op with one runs it."""
    listed = [*registry.LOWERINGS, *registry.DECOMPOSITIONS, *registry.REWRITES, *direct]
    names = {op.name() for op in listed if op.namespace == "aten" and not _may_change_device(op)}
    stems = {name.partition(".")[0] for name in names}
    explicit, structured = map(aten_ops_with_kernels, schemas.EXPLICIT_KEYS)
    # Looking up every op would add to each start, so the names are sifted first.
    for name in (explicit | structured) - {op.name() for op in listed}:
        stem = name.partition(".")[0].removeprefix("aten::")
        related = f"aten::{schemas.functional_name(stem)}" in stems or schemas.FOREACH in stem
        if related and _follows_a_listed_op(schemas.find_op(name)):
            names.add(name)
    # The composite kernel of a structured op only calls its `out=` form.
    names |= aten_ops_with_kernels("CPU") & structured
    return sorted(
        name.removeprefix("aten::") for name in names - aten_ops_with_kernels("PrivateUse1")
    )


def chunk_losses_as_on_the_cpu() -> None:
    def adjust(original: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        if getattr(keywords.get("device"), "type", None) == DEVICE_NAME:
            keywords["device"] = torch.device("cpu")
        return original(*arguments, **keywords)

    if hasattr(torch.nn, "LinearCrossEntropyOptions"):
        patches.CHUNKED_LOSS.wrap(adjust)


def attend_to_jagged_tensors_whole() -> None:
    def choose(original: Callable[..., Any], query: Any, *arguments: Any) -> Any:
        is_ours = query.device.type == DEVICE_NAME
        return SDPBackend.FLASH_ATTENTION if is_ours else original(query, *arguments)

    choice = patches.JAGGED_ATTENTION
    when_imported({choice.module: partial(choice.wrap, choose)})


def allow_moving_parameters() -> torch.library.Library:
    """Let `model.to("tpu")` keep its Parameter objects, and so tied weights and optimizers."""

    def is_plain(tensor: torch.Tensor) -> bool:
        dense = tensor.layout == torch.strided and not tensor.is_quantized and not tensor.is_nested
        is_subclass = has_own_dispatch(tensor)
        return dense and not is_subclass and tensor.device.type in ("cpu", "cuda", DEVICE_NAME)

    def compatible(first: torch.Tensor, second: torch.Tensor) -> bool:
        same = keys_of(first) == keys_of(second)
        # A lazy module's parameter refuses every question until it has a size.
        with without_function_overrides():
            return same or (is_plain(first) and is_plain(second))

    library = torch.library.Library("aten", "IMPL")
    for key in ("PrivateUse1", "AutogradPrivateUse1"):
        library.impl("_has_compatible_shallow_copy_type", compatible, key)
    return library
