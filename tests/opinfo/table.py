"""Writes docs/operators.md from the registry: `python -m tests.opinfo.table`."""

import textwrap
from collections import defaultdict

import torch

from deferfuse import ops
from deferfuse.ops import registry, schemas
from deferfuse.record.operators import operator_of
from deferfuse.record.planning.decompose import source_of
from tests.opinfo.definedness import ROUNDING_FACTOR
from tests.support import ROOT

PATH = ROOT / "docs" / "operators.md"
RELEASE = "PyTorch " + ".".join(torch.__version__.split(".")[:2])

LOWERED, DECOMPOSED, REWRITTEN = "Lowered", "Decomposed", "Rewritten"
METADATA, COMPOSITE, FALLBACK = "Views and allocations", "Composite", "Falls back"
MEANINGS = {
    LOWERED: "a JAX function in `deferfuse/ops/`",
    DECOMPOSED: "traced into other ops once for each signature",
    REWRITTEN: "run as other ops at each call, usually because a size must be read first",
    METADATA: "changes sizes, strides or storages, and computes nothing",
    COMPOSITE: "PyTorch's own kernel, which calls other ops",
    FALLBACK: "runs on the CPU with a `FallbackWarning`",
}
ON_DEVICE = (LOWERED, DECOMPOSED, REWRITTEN, METADATA)
_CHECKING = f"""## How they are checked

```
python -m tests.opinfo --samples 3 --jobs 2 --remarks   # every entry, with figures and exceptions
python -m tests.opinfo 'linalg.*' --dtypes float32 -v   # some entries, with all their samples
python -m tests.opinfo --plan-only --large              # how a large call's results are inferred
```

These run the OpInfo samples of the installed PyTorch on the CPU and on the device. They compare
values, dtypes, strides, gradients, in-place and `out=` forms, non-contiguous inputs and the types
of errors.

- Tolerances are those of `torch.testing.assert_close`, or what the OpInfo declares for the CPU.
- A result outside them is measured from a float64 run, in units of the tolerance. It passes if its
  worst element is within 1, or within {ROUNDING_FACTOR} times the CPU's own worst.
- Random results are compared by size, dtype and strides. `tests/opinfo/definedness.py` has the
  others that are not unique.
- `tests/opinfo/exceptions.toml` lists each entry that fails, with its reason. Any other failure
  fails the sweep, and so does a listed entry that passes with all its samples.
"""


def aten_overloads():
    ops.load()
    names = sorted(torch._C._dispatch_get_all_op_names())
    return [schemas.find_op(name) for name in names if name.startswith("aten::")]


def route_of(op):
    """How the device runs an overload. None if it needs no kernel, or the CPU has none either."""
    operator = operator_of(op)
    has_cpu_kernel = schemas.has_kernel(op, "CPU")
    is_explicit = any(schemas.has_kernel(op, key) for key in schemas.EXPLICIT_KEYS)
    if operator.lowering is not None:
        return LOWERED
    if operator.rewrite is not None or operator.name == "_local_scalar_dense":
        return REWRITTEN
    if registry.find(registry.DECOMPOSITIONS, op) is not None:
        return DECOMPOSED
    if operator.composite or not (has_cpu_kernel or is_explicit):
        return None
    if operator.metadata_only or operator.resizes:
        return METADATA
    if not has_cpu_kernel:
        # A generated in-place or `out=` form goes the way of the op that it is a form of.
        return None if operator.written else COMPOSITE
    return FALLBACK if operator.data_dependent or source_of(op) is None else DECOMPOSED


def names_by_route():
    """Each op once, whatever its forms. One that falls back only in part names those overloads."""
    found = defaultdict(lambda: defaultdict(list))
    for op in aten_overloads():
        if (route := route_of(op)) is not None:
            found[operator_of(op).functional_name][route].append(str(op).removeprefix("aten."))
    names = {route: [] for route in MEANINGS}
    for name, routes in sorted(found.items()):
        best = next(route for route in MEANINGS if route in routes)
        names[best].append(name)
        if best != FALLBACK:
            names[FALLBACK] += routes.get(FALLBACK, [])
    return names


def _paragraph(text):
    return textwrap.fill(text, 100, break_long_words=False, break_on_hyphens=False) + "\n"


def document():
    names = names_by_route()
    core = [op for op in aten_overloads() if torch.Tag.core in op.tags]
    parts = [
        "# Operators\n",
        _paragraph(
            f"Written by `python -m tests.opinfo.table` for {RELEASE}. "
            f"{sum(len(names[route]) for route in ON_DEVICE)} ATen ops run on the device, besides "
            f"composite ones. {sum(route_of(op) != FALLBACK for op in core)} of the {len(core)} "
            "Core ATen overloads need no fallback."
        ),
        _paragraph(
            "An op counts once, with all its overloads and its in-place and `out=` forms. Ops that "
            "PyTorch takes apart before any backend sees them, such as `linear` and `einsum`, are "
            "left out. A lowering may decline some arguments or dtypes, and a decomposition may "
            "reach an op that falls back: `python -m tests.opinfo` shows where that happens."
        ),
        "| Route | Ops | Meaning |\n|---|---|---|",
        "".join(f"| {route} | {len(names[route])} | {MEANINGS[route]} |\n" for route in MEANINGS),
    ]
    parts.append(_CHECKING)
    for route in MEANINGS:
        parts += [f"## {route}\n", _paragraph(" ".join(f"`{name}`" for name in names[route]))]
    return "\n".join(parts)


if __name__ == "__main__":
    PATH.write_text(document())
