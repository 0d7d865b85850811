"""A launch in `torch.profiler`: why it was cut, and its ops by the user's lines."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from deferfuse import spans
from deferfuse.graph.cuts import Reason
from deferfuse.graph.region import Region
from deferfuse.runtime.plans import line_text
from deferfuse.runtime.recipes import Recipe

# Why each region was cut during this profile, by its first id, until it is launched.
reasons: dict[int, Reason] = {}


def _ops_by_line(region: Region, recipe: Recipe) -> dict[str, list[str]]:
    """An op that was recorded before the profile has the line that first made such a call."""
    entries, line, line_of = iter(region.op_lines), 0, {}
    for node in recipe.graph.nodes:
        # The ops of a compiled graph are one entry of the tape, and share the line of its call.
        if node.tape_words != 0:
            line = next(entries, 0)
        line_of[node.first_value] = line
    grouped = defaultdict(list)
    for node in recipe.program.nodes:
        line = line_of[node.first_value]
        grouped[line_text(line) if line else node.plan.line].append(node.plan.name)
    return grouped


@contextlib.contextmanager
def _described(region: Region, recipe: Recipe) -> Iterator[None]:
    reason = reasons.pop(region.first, None)
    label = "before the profile" if reason is None else reason.label
    with spans.span("launch", key=str(recipe.key), reason=label, ops=len(recipe.program.nodes)):
        for line, names in _ops_by_line(region, recipe).items():
            with spans.span(f"ops {line} {', '.join(dict.fromkeys(names))}", ops=len(names)):
                pass
        yield


def launch_span(region: Region, recipe: Recipe) -> contextlib.AbstractContextManager[Any]:
    return _described(region, recipe) if spans.enabled else contextlib.nullcontext()
