"""What the shim calls for events. csrc/streams.h records them, and keeps their marks."""

from deferfuse.frontends.device.downloads import downloads
from deferfuse.frontends.device.tape import cuts
from deferfuse.graph.cuts import Reason
from deferfuse.runtime.progress import Mark
from deferfuse.runtime.runtime import runtime


def _cut(wait: bool) -> None:
    cuts.cut(Reason.EVENT, wait)


def start_timing(mark: Mark) -> None:
    runtime.start_timing(mark, _cut)


def query(mark: Mark) -> bool:
    if not runtime.has_reached(mark, _cut):
        return False
    if downloads.any_through(mark.region):
        # Finishing a copy is a read, and a read launches the whole queue first.
        if not runtime.try_to_flush():
            return False
        downloads.finish(through=mark.region)
    return True


def wait(mark: Mark) -> None:
    runtime.wait_for(mark, _cut)
    downloads.finish(through=mark.region)
