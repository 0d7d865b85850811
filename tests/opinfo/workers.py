"""Runs entries in worker processes, so that a crash or a hang costs one entry."""

import faulthandler
import multiprocessing
import time
from collections import deque
from contextlib import nullcontext
from multiprocessing.connection import wait
from unittest import mock

import torch

from deferfuse import ops
from deferfuse.backends.pjrt import client
from deferfuse.record.planning import inference
from tests.opinfo.checks import Result, run_entry
from tests.support import interpreting, reading_from_the_device

# A process keeps what it has compiled, so it is replaced before that adds up.
_TASKS_PER_WORKER = 150


def run_task(task, settings):
    started, small = time.perf_counter(), inference.SMALL
    inference.SMALL = 0 if settings.large else small
    try:
        with (
            reading_from_the_device(),
            torch.backends.cudnn.flags(True, allow_tf32=False),
            mock.patch.object(client.CPU, "interprets", False),
            interpreting(which) if (which := settings.interpreted) else nullcontext([]) as refusals,
        ):
            result = run_entry(*task, settings)
        # ATen rightly raises for the samples of errors.
        for error in () if "errors" in settings.checks else refusals:
            result.failures.setdefault("values", []).append(f"ATen refused: {error.__cause__!r}")
    finally:
        inference.SMALL = small
    result.seconds = round(time.perf_counter() - started, 2)
    return result


def _serve(connection, settings):
    faulthandler.enable(all_threads=False)
    torch.set_num_threads(1)
    while True:
        connection.send(run_task(connection.recv(), settings))


class _Worker:
    def __init__(self, settings):
        # A fork inherits the OpInfo database, which takes seconds to import. But importing that
        # starts CUDA's driver, which a forked child then cannot use.
        context = multiprocessing.get_context("spawn" if torch.cuda.is_available() else "fork")
        self.connection, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs, settings), daemon=True)
        self.process.start()
        theirs.close()
        self.tasks_left = _TASKS_PER_WORKER

    def begin(self, task, timeout):
        self.task, self.deadline = task, time.monotonic() + timeout
        self.tasks_left -= 1
        self.connection.send(task)

    def finish(self):
        try:
            if self.connection.poll():
                return self.connection.recv()
            reason = "the worker hung"
        except (EOFError, ConnectionError):
            self.process.join()
            reason = f"the worker crashed with status {self.process.exitcode}"
        self.tasks_left = 0
        return Result(*self.task, ran={"values": 1}, failures={"values": [reason]})

    def stop(self):
        self.process.kill()
        self.process.join()


def run_in_workers(tasks, settings, jobs, timeout):
    """Yield each task's result. This process must not have used the device."""
    ops.load()  # once, for every worker
    waiting, idle, busy = deque(tasks), [], []
    try:
        while waiting or busy:
            while waiting and len(busy) < jobs:
                busy.append(idle.pop() if idle else _Worker(settings))
                busy[-1].begin(waiting.popleft(), timeout)
            ready = wait([each.connection for each in busy], timeout=1)
            for worker in list(busy):
                if worker.connection in ready or time.monotonic() > worker.deadline:
                    yield worker.finish()
                    busy.remove(worker)
                    if worker.tasks_left:
                        idle.append(worker)
                    else:
                        worker.stop()
    finally:
        for worker in idle + busy:
            worker.stop()
