"""The scopes that limit what is compiled."""

from collections.abc import Iterator
from contextlib import contextmanager

from deferfuse.record import startup


@contextmanager
def no_recompile() -> Iterator[None]:
    """Raise RecompileError, with the cause, wherever the block needs a compile.

    It holds for what any thread materializes inside. Refused ops stay queued, and run later.
    """
    startup.start()
    from deferfuse.runtime.runtime import runtime

    with runtime.forbidding_compiles():
        yield


@contextmanager
def exact_shapes() -> Iterator[None]:
    """Compile what materializes inside for its exact sizes, unless they have a declared bound."""
    startup.start()
    from deferfuse.shapes.policy import size_policy

    size_policy.exact_scopes.append(None)
    try:
        yield
    finally:
        size_policy.exact_scopes.pop()
