"""What the runtime's work is called in `torch.profiler`."""

import contextlib
import re
from typing import Any

from deferfuse.compat.torch_internals import profiler_span

enabled = False  # while a profile is taken

_NOTHING = contextlib.nullcontext()


def span(name: str, **details: Any) -> contextlib.AbstractContextManager[Any]:
    if not enabled:
        return _NOTHING
    # PyTorch writes names into the trace's JSON as they are.
    return profiler_span("deferfuse::" + re.sub(r'["\\\x00-\x1f]', "?", name), (), details)
