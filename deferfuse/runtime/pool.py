"""The compile pool: finds or builds the executable for a key, off the recording thread."""

import os
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor

from deferfuse.cache.key import CacheKey
from deferfuse.cache.memory import RecentlyUsed
from deferfuse.counters import counters
from deferfuse.graph.program import Program
from deferfuse.runtime import building
from deferfuse.runtime.building import Compiled


class Pool:
    """Every method is called under the runtime's lock."""

    def __init__(self) -> None:
        self.tier1: RecentlyUsed[CacheKey, Compiled] = RecentlyUsed(2048)
        self._jobs: dict[CacheKey, Future[Compiled]] = {}
        self._threads = ThreadPoolExecutor(min(os.cpu_count() or 1, 8), "deferfuse-compile")

    def request(self, key: CacheKey, program: Program) -> Future[Compiled]:
        job = self._jobs.get(key)
        compiled = self.tier1.get(key)
        counters.tier1_hits += job is not None or compiled is not None
        if compiled is not None or not program.nodes:
            job = Future()
            job.set_result(compiled)
        elif job is None:
            job = self._jobs[key] = self._threads.submit(self._obtain, program)
        return job

    def owns_this_thread(self) -> bool:
        return threading.current_thread().name.startswith("deferfuse-compile")

    def finish(self, key: CacheKey, job: Future[Compiled]) -> Compiled:
        """Wait for a job, and keep what it made."""
        job.exception()
        self._jobs.pop(key, None)
        self.tier1.put(key, job.result())
        return job.result()

    def _obtain(self, program: Program) -> Compiled:
        start = time.perf_counter()
        compiled = building.build(program)
        counters.compiles += 1
        counters.compile_seconds += time.perf_counter() - start
        return compiled
