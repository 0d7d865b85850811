"""Ops in the `deferfuse` namespace, for work that no ATen op describes in a form fit to lower."""

from collections.abc import Callable
from typing import Any

import torch

from deferfuse.ops.schemas import Op, find_op

_library = torch.library.Library("deferfuse", "FRAGMENT")  # type: ignore[no-untyped-call]


def define(schema: str, results: Callable[..., Any]) -> Op:
    """A new op, to be lowered with `infer_on_meta`. `results` makes its empty results."""
    name = _library.define(schema)  # type: ignore[no-untyped-call]
    _library.impl(name, results, "Meta")  # type: ignore[no-untyped-call]
    return find_op(f"deferfuse::{name}")
