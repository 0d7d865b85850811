"""The `defer_and_fuse` context manager."""

from collections.abc import Iterator
from contextlib import contextmanager

from deferfuse.compat.untraced import untraced
from deferfuse.counters import counters
from deferfuse.record import device
from deferfuse.record.modes import EagerMode, set_eager_mode


@contextmanager
@untraced
def defer_and_fuse() -> Iterator[None]:
    """Defer and fuse the ops of the block, on ordinary CPU tensors as well as `tpu` ones.

    It is also a decorator. CPU tensors hold their values again when the block ends.
    """
    device.start_runtime()
    from deferfuse.record import startup
    from deferfuse.record.host_door import HostDoor
    from deferfuse.record.host_reads import HostReads
    from deferfuse.record.recorder import Recorder
    from deferfuse.runtime.launcher import launcher

    if startup.this_thread.block is not None:
        with set_eager_mode(EagerMode.DEFER_AND_FUSE):
            yield
        return
    door = HostDoor()
    startup.this_thread.block = door.tape
    startup.open_tapes.append(door.tape)
    try:
        with set_eager_mode(EagerMode.DEFER_AND_FUSE), HostReads(door), Recorder(door.record):
            yield
    finally:
        startup.this_thread.block = None
        startup.open_tapes.remove(door.tape)
        counters.recorded_ops += door.tape.counts()[0]
        door.close()
    if device.is_active():
        launcher.materialize(device.shim, "block exit")
