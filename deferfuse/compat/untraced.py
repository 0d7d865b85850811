"""Keeps Dynamo out of the runtime, without importing it.

After a graph break, eager ops call back into Python while Dynamo is looking for frames to compile.
"""

from collections.abc import Callable
from types import FunctionType
from typing import Any, TypeVar

import torch

Function = TypeVar("Function", bound=Callable[..., Any])


def untraced(function: Function) -> Function:
    """Dynamo breaks its graph at a call of `function`, and compiles nothing that it calls."""
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    function._torchdynamo_disable = True  # type: ignore[attr-defined]
    return function


def untrace_members(*owners: Any) -> None:
    """Apply `untraced` to the functions that these classes and modules define."""
    for owner in owners:
        home = getattr(owner, "__module__", owner.__name__)
        for member in vars(owner).values():
            if isinstance(member, FunctionType) and member.__globals__["__name__"] == home:
                untraced(member)
