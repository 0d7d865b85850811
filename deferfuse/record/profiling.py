"""Shows the runtime's work in `torch.profiler`.

Functions are wrapped when a profile starts and put back when it ends, so that nothing is left on
the way of an op at other times.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from functools import partial, wraps
from typing import Any

from torch._C._profiler import _RecordFunctionFast
from torch.autograd import profiler

from deferfuse.backends.pjrt import buffers
from deferfuse.backends.pjrt.compiler import Executable
from deferfuse.errors import user_line
from deferfuse.frontends.device import fallback
from deferfuse.graph.region import Region, op_count
from deferfuse.record import device, recorder
from deferfuse.record.host_door import HostDoor
from deferfuse.runtime import building
from deferfuse.runtime.launcher import Launcher, launcher
from deferfuse.runtime.pool import Pool
from deferfuse.runtime.recipe_cache import RecipeBook
from deferfuse.runtime.recipes import Recipe
from deferfuse.runtime.tape import Tape

_SPANS = (
    (recorder, "make_plan", "plan"),
    (RecipeBook, "find", "cache_lookup"),
    (Pool, "_look_up", "shared_cache_lookup"),
    (building, "lower", "lower"),
    (Executable, "compile", "compile"),
    (buffers, "upload", "transfer_to_device"),
    (Launcher, "wait_for_device", "wait"),
    (fallback, "run", "fallback"),
)

_undo = ExitStack()
# The user's line of each pending op, by its tape and its position among all of that tape's ops.
_lines: dict[tuple[int, int], str] = {}
# Why each queued region was cut, and its ops' lines, by its first id.
_cuts: dict[int, tuple[str, list[str | None]]] = {}


def _span(name: str, **details: Any) -> Any:
    # PyTorch writes names into the trace's JSON as they are.
    return _RecordFunctionFast("deferfuse::" + re.sub(r'["\\\x00-\x1f]', "?", name), (), details)


def _within(name: str, original: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    with _span(name):
        return original(*arguments, **keywords)


def note_op(position: int) -> None:
    """The shim calls this for each op that it records during a profile."""
    _lines[id(device.shim), position] = user_line()


def _record_in_block(original: Callable[..., Any], door: HostDoor, *arguments: Any) -> Any:
    with _span("record"):
        _lines[id(door.tape), door.tape.counts()[0]] = user_line()
        return original(door, *arguments)


class _NotingTape:
    """Moves the lines of a tape's ops to each region that is cut from it."""

    def __init__(self, tape: Tape, reason: str) -> None:
        self._tape, self._reason = tape, reason

    def __getattr__(self, name: str) -> Any:
        return getattr(self._tape, name)

    def cut(self, region_type: type[Region], queue: list[Region], first: int, /) -> bool:
        if not self._tape.cut(region_type, queue, first):
            return False
        recorded, pending = self._tape.counts()
        end = recorded - pending
        positions = range(end - op_count(queue[-1].fingerprint), end)
        _cuts[first] = self._reason, [_lines.pop((id(self._tape), at), None) for at in positions]
        return True


def _materialize(
    original: Callable[..., None], self: Launcher, tape: Tape, reason: str, wait: bool = True
) -> None:
    original(self, _NotingTape(tape, reason), reason, wait)


def _launch_op(original: Callable[..., None], self: Launcher, tape: Tape) -> None:
    with self.lock:
        self._plain.clear()  # so that it takes the general path, which is the one that shows
        original(self, _NotingTape(tape, "strict"))


def _ops_by_line(recipe: Recipe, lines: list[str | None]) -> dict[str, list[str]]:
    """An op that was recorded before the profile has the line that first made such a call."""
    entries, line, line_of = iter(lines), None, {}
    for node in recipe.graph.nodes:
        # The ops of a compiled graph are one entry of the tape, and share the line of its call.
        if node.tape_words != 0:
            line = next(entries, None)
        line_of[node.first_value] = line
    grouped = defaultdict(list)
    for node in recipe.program.nodes:
        grouped[line_of.get(node.first_value) or node.plan.line].append(node.plan.name)
    return grouped


def _launch(
    original: Callable[..., Any], self: Launcher, region: Region, recipe: Recipe, *rest: Any
) -> Any:
    reason, lines = _cuts.pop(region.first, ("before the profile", []))
    if not recipe.program.nodes:
        return original(self, region, recipe, *rest)
    grouped = _ops_by_line(recipe, lines)
    with _span("launch", key=str(recipe.key), reason=reason, ops=len(recipe.program.nodes)):
        for line, names in grouped.items():
            with _span(f"ops {line} {', '.join(dict.fromkeys(names))}", ops=len(names)):
                pass
        return original(self, region, recipe, *rest)


def _download(original: Callable[..., Any], buffer: buffers.Buffer) -> Any:
    with _span("wait"):
        buffer.block_until_ready()
    with _span("transfer_to_host", bytes=buffer.nbytes):
        return original(buffer)


class _ThisThread:
    """Stands in for the compile pool's threads, which the profiler would not see."""

    def submit(self, function: Callable[..., Any], *arguments: Any) -> Future[Any]:
        future: Future[Any] = Future()
        try:
            future.set_result(function(*arguments))
        except Exception as error:
            future.set_exception(error)
        return future


@contextmanager
def _replaced(owner: object, name: str, replacement: object) -> Iterator[None]:
    original = vars(owner)[name]
    setattr(owner, name, replacement)
    try:
        yield
    finally:
        setattr(owner, name, original)


def _wrap(owner: object, name: str, wrapper: Callable[..., Any]) -> None:
    member = vars(owner)[name]
    original = member.__func__ if isinstance(member, classmethod) else member

    @wraps(original)
    def wrapped(*arguments: Any, **keywords: Any) -> Any:
        return wrapper(original, *arguments, **keywords)

    replacement = classmethod(wrapped) if isinstance(member, classmethod) else wrapped
    _undo.enter_context(_replaced(owner, name, replacement))


def _start() -> None:
    _stop()
    launcher.catch_up()  # or earlier compiles would launch their regions from unseen threads
    for owner, name, span in _SPANS:
        _wrap(owner, name, partial(_within, span))
    _wrap(HostDoor, "_append", _record_in_block)
    _wrap(Launcher, "materialize", _materialize)
    _wrap(Launcher, "launch_op", _launch_op)
    _wrap(Launcher, "_launch", _launch)
    _wrap(buffers, "download", _download)
    _undo.enter_context(_replaced(launcher.pool, "_threads", _ThisThread()))
    if device.shim is not None:
        device.shim.set_profiling(True)
        _undo.callback(device.shim.set_profiling, False)


def _stop() -> None:
    _undo.close()
    _lines.clear()
    _cuts.clear()


def follow_the_profiler() -> None:
    """PyTorch tells one function of its own when a profile starts or ends."""
    original = profiler._set_is_profiler_enabled

    def set_enabled(enable: bool) -> None:
        original(enable)
        if enable:
            _start()
        else:
            _stop()

    profiler._set_is_profiler_enabled = set_enabled
    if profiler._is_profiler_enabled:
        _start()
