"""The compile pool: finds or builds the executable for a key, off the recording thread."""

import contextlib
import os
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field

from deferfuse import config, spans
from deferfuse.backends import hollow
from deferfuse.backends.pjrt.buffers import DeviceError
from deferfuse.cache import memory_maps
from deferfuse.cache.key import CacheKey
from deferfuse.cache.memory import RecentlyUsed
from deferfuse.cache.tiers import Tier, configured_tiers
from deferfuse.counters import counters
from deferfuse.errors import RecompileError
from deferfuse.runtime import building, notices
from deferfuse.runtime.building import Compiled
from deferfuse.runtime.journal import Build, journal
from deferfuse.runtime.recipes import Recipe
from deferfuse.shapes.policy import size_policy

_THREAD_NAME = "deferfuse-compile"
# PjRt does not say what a loaded executable weighs. These are typical of the CPU.
_BYTES_PER_EXECUTABLE, _BYTES_PER_NODE = 384 * 2**10, 16 * 2**10
_KERNELS_PER_NODE = 4


@dataclass
class Job:
    """A recipe's executable, which is None if the recipe has nothing to run."""

    recipe: Recipe
    future: Future[Compiled | None] = field(default_factory=Future)
    build: Build | None = None
    start: float = field(default_factory=time.monotonic)

    def succeeded(self) -> bool:
        return self.future.done() and self.future.exception() is None

    def wait(self) -> None:
        if self.build is None:
            wait([self.future])
        else:
            notices.wait_for(self.future, self.build, self.start)


class Pool:
    """`request` and `finish` are called under the runtime's lock."""

    def __init__(self) -> None:
        self.tier1: RecentlyUsed[CacheKey, Compiled] = RecentlyUsed(0)
        self.tiers: list[Tier] = []
        self.forbidden: list[None] = []  # one for each `no_recompile` scope that is open
        self._builds: dict[CacheKey, Job] = {}
        self._threads = ThreadPoolExecutor(min(max(os.cpu_count() or 1, 2), 8), _THREAD_NAME)

    def configure(self) -> None:
        self.tier1.limit = config.tier1_size()
        self.tiers = [] if hollow.is_on() else configured_tiers()

    def owns_this_thread(self) -> bool:
        return threading.current_thread().name.startswith(_THREAD_NAME)

    def request(self, recipe: Recipe) -> Job:
        job, compiled, running = (
            Job(recipe),
            self.tier1.get(recipe.key),
            self._builds.get(recipe.key),
        )
        counters.tier1_hits += compiled is not None or running is not None
        if compiled is not None or not recipe.program.nodes:
            job.future.set_result(compiled)
        elif running is not None:
            job.future, job.build = running.future, running.build
        else:
            job.build = journal.note_build(recipe.key, recipe.graph, recipe.program)
            self._make_room([job, *self._builds.values()])
            job.future = self._start(job.build)
            self._builds[recipe.key] = job
        return job

    def _make_room(self, jobs: list[Job]) -> None:
        programs = (job.recipe.program for job in jobs if not job.future.done())
        nodes = sum(len(program.nodes) for program in programs)
        memory_maps.make_room(self.tier1, _KERNELS_PER_NODE * nodes)

    def _start(self, build: Build) -> Future[Compiled | None]:
        # The profiler sees no other thread. And the executor closes with the main thread, before
        # other threads and exit handlers end.
        if not spans.enabled:
            with contextlib.suppress(RuntimeError):
                return self._threads.submit(self._obtain, build, bool(self.forbidden))
        future: Future[Compiled | None] = Future()
        try:
            future.set_result(self._obtain(build, bool(self.forbidden)))
        except Exception as error:
            future.set_exception(error)
        return future

    def has(self, key: CacheKey) -> bool:
        """Whether the executable is loaded, or on its way."""
        return self.tier1.get(key) is not None or key in self._builds

    def prepare(self, recipe: Recipe) -> None:
        """Start on an executable that nothing needs yet."""
        if not self.has(recipe.key) and not self.forbidden:
            self.request(recipe)

    def jobs(self) -> list[Job]:
        return list(self._builds.values())

    def finish(self, job: Job) -> Compiled | None:
        """Keep what a job that is done has made, or raise its error."""
        key = job.recipe.key
        is_first = key in self._builds and self._builds[key].future is job.future
        if is_first:
            del self._builds[key]
        compiled = job.future.result()
        if is_first and compiled is not None and job.build is not None:
            self.tier1.put(
                key,
                compiled,
                _BYTES_PER_EXECUTABLE + _BYTES_PER_NODE * len(job.recipe.program.nodes),
            )
            journal.warn_if_habitual(job.build, pads=size_policy.is_automatic)
        return compiled

    def forget(self) -> None:
        """Drop every loaded executable, those that were foreseen included."""
        wait([job.future for job in self._builds.values()])
        self._builds.clear()
        self.tier1.clear()

    def flush(self) -> None:
        """Before exit: let the compiles under way reach the shared tiers."""
        if self.tiers:
            wait([job.future for job in self.jobs()])
        for tier in self.tiers:
            tier.flush()

    def _obtain(self, build: Build, forbidden: bool) -> Compiled:
        start = time.perf_counter()
        try:
            with contextlib.ExitStack() as held:
                for tier in self.tiers:
                    held.enter_context(tier.building(build.key))
                with spans.span("shared_cache_lookup"):
                    found = self._look_up(build)
                return found or self._compile(build, forbidden)
        except BaseException:
            build.outcome = "failed" if build.program.bounds is None else "not bounded"
            raise
        finally:
            build.seconds = time.perf_counter() - start

    def _look_up(self, build: Build) -> Compiled | None:
        for tier in self.tiers:
            payload = tier.get(build.key)
            try:
                compiled = None if payload is None else building.deserialize(payload, build.program)
            except Exception:
                tier.note_damage(build.key)  # PjRt refuses it, so it is a miss, and is replaced
                continue
            if payload is not None and compiled is not None:
                build.outcome = f"found in tier {tier.number}"
                counters.tier2_hits += tier.number == 2
                counters.tier3_hits += tier.number == 3
                for other in self.tiers:
                    if other is not tier:
                        other.put(build.key, payload)
                return compiled
        return None

    def _compile(self, build: Build, forbidden: bool) -> Compiled:
        if forbidden:
            raise RecompileError(
                f"{build.line} needed a compile inside deferfuse.no_recompile(): "
                f"{build.cause.text}. "
                + (build.cause.cure or "Run the same work once before entering the scope.")
            )
        start = time.perf_counter()
        compiled = building.build(build.program)
        build.outcome = "compiled"
        counters.compiles += not hollow.is_on()
        seconds = time.perf_counter() - start
        counters.compile_seconds += seconds
        notices.compiled(build, seconds, is_kept=bool(self.tiers))
        if self.tiers:
            # An executable that cannot be serialized still serves this process.
            with contextlib.suppress(DeviceError):
                payload = building.serialize(compiled)
                for tier in self.tiers:
                    tier.put(build.key, payload)
        return compiled
