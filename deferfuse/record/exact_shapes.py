"""The scope that switches automatic padding off."""

from collections.abc import Iterator
from contextlib import contextmanager

from deferfuse.record import device


@contextmanager
def exact_shapes() -> Iterator[None]:
    """Compile what materializes inside for its exact sizes, unless they have a declared bound."""
    device.start_runtime()
    from deferfuse.runtime.launcher import launcher
    from deferfuse.shapes.policy import dynamism

    with launcher.lock:
        dynamism.exact_scopes += 1
    try:
        yield
    finally:
        with launcher.lock:
            dynamism.exact_scopes -= 1
