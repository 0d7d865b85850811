"""What an op's schema says, and how its in-place, `out=` and foreach forms are related."""

from collections.abc import Iterator
from functools import cache
from typing import Any

import torch

from deferfuse.compat import torch_internals
from deferfuse.compat.torch_internals import Op, schema_of

# Arguments that shape a call's results, and that no lowering needs.
PLUMBING = frozenset(
    {"layout", "device", "pin_memory", "memory_format", "generator", "non_blocking"}
)
FOREACH = "_foreach_"
# Kernels that serve any backend by calling other ops, below autograd.
EXPLICIT_KEYS = ("CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional")
# Foreach forms whose element is not the op of the same name.
_ELEMENTS = {"maximum": "clamp_min", "minimum": "clamp_max"}


def find_op(name: str, overload: str = "") -> Op:
    """Look up `namespace::name` and an overload, which may also be given as `name.overload`."""
    name, _, suffix = name.partition(".")
    namespace, _, name = name.partition("::")
    op: Op = getattr(getattr(getattr(torch.ops, namespace), name), overload or suffix or "default")
    return op


def has_kernel(op: Op, key: str) -> bool:
    return torch_internals.has_kernel(op.name(), key)


def is_composite(op: Op) -> bool:
    """Whether the op is defined by the ops that it calls, and so reaches no backend."""
    is_known = torch_internals.is_dispatched(op.name())
    return is_known and has_kernel(op, "CompositeImplicitAutograd") and not has_kernel(op, "CPU")


def is_written(argument: Any) -> bool:
    return argument.alias_info is not None and bool(argument.alias_info.is_write)


def is_out(argument: Any) -> bool:
    return bool(argument.kwarg_only) and is_written(argument)


def type_name(argument: Any) -> str:
    """The argument's type without its list and optional wrappers: Tensor, number, SymInt..."""
    kind = argument.real_type
    while isinstance(kind, torch.ListType | torch.OptionalType):
        kind = kind.getElementType()
    return {"SymIntType": "SymInt", "ScalarTypeType": "ScalarType"}.get(kind.kind(), str(kind))


def meaningful_keywords(op: Op) -> set[str]:
    arguments = schema_of(op).arguments
    return (
        {each.name for each in arguments if each.kwarg_only and not is_out(each)}
        - PLUMBING
        - {"dtype"}
    )


def overloads(packet: Any) -> Iterator[Op]:
    """The packet's overloads that the dispatcher knows. TorchScript adds others."""
    for name in packet.overloads():
        op = getattr(packet, name)
        if torch_internals.is_dispatched(op.name()):
            yield op


def primary_overloads(packet: Any) -> Iterator[Op]:
    """The packet's overloads that reach a backend, less those with `out=`."""
    for op in overloads(packet):
        if not is_composite(op) and not any(map(is_out, schema_of(op).arguments)):
            yield op


def _inputs(op: Op) -> list[tuple[str, str]]:
    """What an op's forms have in common. A factory's `out=` form has no dtype."""
    return [
        (each.name if each.kwarg_only else "", str(each.type))
        for each in schema_of(op).arguments
        if not is_out(each)
        and each.name not in PLUMBING
        and not (each.kwarg_only and each.name == "dtype")
    ]


def functional_name(name: str) -> str:
    if name.startswith("__i") and name.endswith("__"):
        return "__" + name[3:]
    return name if name.endswith("__") else name.removesuffix("_")


@cache
def functional_form(op: Op) -> Op | None:
    """The op that an in-place or `out=` form is derived from."""
    arguments = schema_of(op).arguments
    if (
        op.namespace != "aten"
        or torch.Tag.inplace_view in op.tags
        or not any(map(is_written, arguments))
    ):
        return None
    packet = getattr(torch.ops.aten, functional_name(op.overloadpacket.__name__), None)
    candidates = () if packet is None else primary_overloads(packet)
    return next(
        (each for each in candidates if each is not op and _inputs(each) == _inputs(op)), None
    )


def element_overloads(op: Op) -> list[Op]:
    """For a foreach op, the overloads that it may apply to each element of its lists."""
    name = functional_name(op.overloadpacket.__name__)
    if (
        op.namespace != "aten"
        or not name.startswith(FOREACH)
        or any(map(is_out, schema_of(op).arguments))
    ):
        return []
    name = name.removeprefix(FOREACH)
    packet = getattr(torch.ops.aten, _ELEMENTS.get(name, name), None)
    # A list of numbers that arrives as one tensor has no element in a plan.
    if packet is None or any(
        each.name == "scalars" and type_name(each) == "Tensor" for each in schema_of(op).arguments
    ):
        return []
    kinds = [type_name(each) for each in schema_of(op).arguments]
    candidates = [
        each for each in primary_overloads(packet) if len(schema_of(each).arguments) >= len(kinds)
    ]

    def distance(candidate: Op) -> tuple[bool, int]:
        own_kinds = [type_name(each) for each in schema_of(candidate).arguments]
        return own_kinds[: len(kinds)] != kinds, len(own_kinds)

    return sorted(candidates, key=distance)
