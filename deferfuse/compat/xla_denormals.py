"""Makes XLA's CPU client compute with denormal numbers, for which it has no setting.

It sets the processor to flush them to zero, in each of its threads and around each launch. Right
after that it calls `fesetround`, which record/csrc/cpu/denormals.h answers by undoing it.
"""

from typing import Any

from deferfuse.compat.xla_memory import LIBRARY


def keep(shim: Any) -> None:
    """JAX is imported by now, and its client has yet to start its threads."""
    shim.keep_denormals(LIBRARY)
