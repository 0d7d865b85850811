"""What the shim calls for events. csrc/streams.h records them, and keeps their marks."""

from functools import partial
from typing import Any

from deferfuse.frontends.device.downloads import downloads
from deferfuse.frontends.device.threads import cut_every_thread
from deferfuse.graph.cuts import Reason
from deferfuse.runtime.progress import Mark
from deferfuse.runtime.runtime import runtime


def _cut(mark: Any, wait: bool) -> None:
    mark.frontend.cuts.cut_for(mark.place, Reason.EVENT, wait)


def before_timing() -> None:
    cut_every_thread(Reason.EVENT)


def start_timing(mark: Mark) -> None:
    runtime.start_timing(mark, partial(_cut, mark))


def query(mark: Mark) -> bool:
    if not runtime.has_reached(mark, partial(_cut, mark)):
        return False
    if downloads.any_through(mark.region):
        downloads.finish(through=mark.region)
    return True


def wait(mark: Mark) -> None:
    runtime.wait_for(mark, partial(_cut, mark))
    downloads.finish(through=mark.region)
