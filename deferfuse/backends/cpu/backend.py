"""What XLA's CPU backend needs in order to be right and fast."""

import contextlib
import math
import os
import platform
import resource
from collections.abc import Callable, Collection, Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax import Array, lax

from deferfuse.backends.base import Backend, Options
from deferfuse.backends.cpu import denormals, library, products
from deferfuse.compat import xla_memory
from deferfuse.compat.jax_internals import hlo, pjrt, rule_of, xla_client
from deferfuse.compat.torch_internals import onednn_dtypes

_OPTIONS: Options = {
    # Without the first pass, an optimization barrier also stops fusion. The second makes every
    # reduction twice as slow for the sake of long sums, which `staged_sum` splits instead.
    "xla_disable_hlo_passes": "cse_barrier_expander,tree_reduction_rewriter",
    # The YNN library's fused reductions drop NaN from max, and drop casts to narrower floats.
    "xla_cpu_experimental_ynn_fusion_type": "",
    "xla_cpu_ftz": False,
}

_STRICT_ACCOUNTING = "2"
_FEW_PARTS = 8
_LARGEST_TABLE = 2**18  # elements


@partial(jax.jit, static_argnames="shape")
def _hidden_part(vector: Array, start: Array, shape: tuple[int, ...]) -> Array:
    part = lax.dynamic_slice(vector, [lax.optimization_barrier(start)], [math.prod(shape)])
    return lax.reshape(part, shape)


@contextlib.contextmanager
def _polite_threads() -> Iterator[None]:
    """Threads started in here do not preempt whoever wakes them.

    Gloo's poller spins on a lock that its waker holds. Where cores are scarce, it would take the
    waker's core until the next scheduler tick, which adds 4 ms to a collective.
    """
    policy, priority = os.sched_getscheduler(0), os.sched_getparam(0)
    changed = False
    if policy == os.SCHED_OTHER:
        with contextlib.suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, priority)
            changed = True
    try:
        yield
    finally:
        if changed:
            os.sched_setscheduler(0, policy, priority)


@cache
def _most_granted() -> int:
    with contextlib.suppress(OSError):
        if Path("/proc/sys/vm/overcommit_memory").read_text().strip() != _STRICT_ACCOUNTING:
            return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2
    return 0


def _computed_as_a_table(primitive: Any) -> Any:
    """XLA takes a sine to be cheap, and would call libm again for each head that a rotary
    embedding is spread over."""

    def lower(context: Any, angles: Any, **parameters: Any) -> Any:
        results = rule_of(primitive, "cpu")(context, angles, **parameters)
        is_small = context.avals_in[0].size <= _LARGEST_TABLE
        return [hlo.optimization_barrier(results)] if is_small else results

    return primitive, lower


class CpuBackend(Backend):
    name = "cpu"
    cure = "Check that JAX_PLATFORMS, if it is set, includes cpu."
    options = _OPTIONS
    lowering_rules = (*map(_computed_as_a_table, (lax.sin_p, lax.cos_p)), *denormals.RULES)
    is_host = interprets = True
    fails_late = True
    sure_bytes = xla_memory.SURE_BYTES
    has_cheap_loops = True
    sorts_slowly = True
    joins_small_tensors = True
    largest_packed = 2**10
    flop_rate, byte_rate, op_seconds = 2e11, 2e10, 2e-7
    compile_seconds = 0.04, 0.012, 0.001
    piece_seconds = 3e-5
    overlap_seconds = (
        3e-3  # its threads take cores from the host, which shorter work does not repay
    )
    _onednn_dtypes: Collection[str] = ()

    def identity(self) -> tuple[Any, ...]:
        # XLA builds for the host's own instruction set, and a missing feature is a crash.
        lines = Path("/proc/cpuinfo").read_text().partition("\n\n")[0].splitlines()
        wanted = ("flags", "Features", "model name", "CPU part")
        features = [line for line in lines if line.startswith(wanted)]
        return platform.machine(), features, *super().identity()

    def take_kernels(self, shim: Any) -> None:
        library.register(shim.cpu_kernels)
        self.is_short_of_memory = xla_memory.keep_large_blocks(shim)
        # On Arm it would multiply float32 in bfloat16.
        if shim.has_onednn and platform.machine() == "x86_64":
            self._onednn_dtypes = onednn_dtypes()

    def compiling(self) -> contextlib.AbstractContextManager[None]:
        return xla_memory.room_to_compile()

    def always_grants(self, size: int) -> bool:
        """Unless it is told otherwise, Linux refuses only what exceeds all its memory."""
        limits = map(resource.getrlimit, (resource.RLIMIT_AS, resource.RLIMIT_DATA))
        is_unlimited = all(soft == resource.RLIM_INFINITY for soft, _ in limits)
        return is_unlimited and size < _most_granted()

    def make_sure_of(self, size: int, used: int, upload: Callable[[np.ndarray], Any]) -> None:
        xla_memory.make_sure_of(size)

    def give_back_memory(self) -> None:
        xla_memory.release_large_blocks()

    def call_library(self, module: Any) -> None:
        products.call_library(module, self._onednn_dtypes)

    def computed_once(self, array: Array) -> Array:
        return lax.optimization_barrier(array)

    def part_of(self, vector: Array, start: int, shape: tuple[int, ...]) -> Array:
        """XLA compiles equal kernels once, but a start that it could see would make each differ."""
        if len(vector) <= _FEW_PARTS:
            return super().part_of(vector, start, shape)
        part: Array = _hidden_part(vector, np.uint32(start), shape)
        return part

    def join(self, own: Any, service: Any, host: str, rank: int, size: int) -> Any:
        with _polite_threads():
            gloo = pjrt.make_gloo_tcp_collectives(service, hostname=host)
        shared: Any = xla_client.make_cpu_client(
            distributed_client=service,
            node_id=rank,
            num_nodes=size,
            collectives=gloo,
            num_devices=1,
        )
        return shared.local_devices()[0]
