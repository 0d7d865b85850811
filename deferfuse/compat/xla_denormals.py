"""Makes XLA's CPU client compute with denormal numbers, for which it has no setting.

It sets the processor to flush them to zero, in each of its threads and around each launch. Right
after that it calls `fesetround`, which record/csrc/cpu/denormals.h answers by undoing it.
"""

from typing import Any

import jax

from deferfuse.compat.jax_internals import open_clients
from deferfuse.compat.xla_memory import LIBRARY

_VISITOR = "deferfuse_keep_denormals"


def keep(shim: Any) -> None:
    """The device has no client yet, but the user's own JAX code may have opened one."""
    shim.keep_denormals(LIBRARY)
    if any(each.platform == "cpu" for each in open_clients()):
        jax.ffi.register_ffi_target(_VISITOR, shim.denormals_visitor, platform="cpu")
        with jax.default_device(jax.local_devices(backend="cpu")[0]):
            jax.block_until_ready(jax.ffi.ffi_call(_VISITOR, jax.ShapeDtypeStruct((), bool))())
