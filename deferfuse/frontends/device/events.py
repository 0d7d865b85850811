"""What the shim calls for events. csrc/streams.h records them, and keeps their marks."""

from deferfuse.frontends.device.downloads import arrivals
from deferfuse.frontends.device.transfers import shim
from deferfuse.runtime import progress
from deferfuse.runtime.progress import Mark


def start_timing(mark: Mark) -> None:
    progress.start_timing(shim, mark)


def query(mark: Mark) -> bool:
    if not progress.has_reached(shim, mark):
        return False
    if arrivals.any_through(mark.region):
        # Finishing a copy is a read, and a read launches the whole queue first.
        if not progress.try_to_launch_all():
            return False
        arrivals.finish(through=mark.region)
    return True


def wait(mark: Mark) -> None:
    progress.wait(shim, mark)
    arrivals.finish(through=mark.region)
