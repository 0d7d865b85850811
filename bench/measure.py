"""Measures one workload: the contenders start one after another, then take turns."""

import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from bench import machine
from bench.contenders import CONTENDERS, SIMULATED
from bench.setting import Workload
from bench.workloads import WORKLOADS

# One of these that cannot run a workload does not end the run.
_RIVALS = ("compile", "graphs", "xla")
_PROGRESS_TOLERANCE = 0.1


@dataclass(frozen=True)
class Conditions:
    platform: str
    rounds: int
    seconds: float
    warm_start: bool
    xla_python: str | None


@dataclass
class Result:
    """Times are in seconds. `low` and `high` are the first and the third quartile."""

    median: float
    low: float
    high: float
    host: float  # until the program returns. The rest of a step is a wait for the device
    cold_start: float
    warm_start: float | None
    compile_seconds: float | None
    launches: float | None
    peak_bytes: int


class Process:
    def __init__(self, workload: str, contender: str, conditions: Conditions, caches: Path) -> None:
        self.name = f"{contender} on {workload}"
        platform = "cpu" if conditions.platform == SIMULATED else conditions.platform
        variables = {
            "TORCH_DEVICE_BACKEND_AUTOLOAD": str(int(CONTENDERS[contender].is_deferfuse)),
            "DEFERFUSE_PLATFORM": platform,
            "JAX_PLATFORMS": platform,
            "PJRT_DEVICE": platform.upper(),
            "HF_HUB_OFFLINE": "1",
            "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
            "TORCH_TPU_TIER2_COMPILATION_CACHE": "disabled",
            "TORCH_TPU_TIER3_COMPILATION_CACHE_ROOT": str(caches / contender),
            "TORCHINDUCTOR_CACHE_DIR": str(caches / contender),
        }
        python = contender == "xla" and conditions.xla_python
        self._log = caches / f"{contender}.log"
        with open(self._log, "w") as log:
            self._process = subprocess.Popen(
                [
                    python or sys.executable,
                    "-m",
                    "bench.worker",
                    workload,
                    contender,
                    conditions.platform,
                ],
                cwd=Path(__file__).parent.parent,
                env=os.environ | machine.MALLOC | variables,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
            )

    def ask(self, *command: Any) -> dict[str, Any]:
        assert self._process.stdin is not None and self._process.stdout is not None
        with contextlib.suppress(BrokenPipeError):
            print(json.dumps(command), file=self._process.stdin, flush=True)
        answer = self._process.stdout.readline()
        if not answer:
            raise RuntimeError(f"{self.name} failed:\n{self._log.read_text()[-3000:]}")
        return json.loads(answer)

    def close(self, patience: float = 30) -> None:
        if patience:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.communicate(timeout=patience)
        self._process.kill()
        self._process.wait()


def check(samples: dict[str, list[list[float]]], workload: Workload) -> None:
    """Each contender has a sample of each of its first steps. The first contender is the truth."""

    def compare(what: str, found: np.ndarray, expected: np.ndarray, tolerance: float) -> None:
        error = np.linalg.norm(found - expected) / np.linalg.norm(expected)
        if not error <= tolerance:
            raise RuntimeError(
                f"{what} differs from {reference}'s by {error:.1e}, over {tolerance:.0e}"
            )

    (reference, truth), *others = ((name, np.array(each)) for name, each in samples.items())
    for name, steps in others:
        compare(f"{name}'s result", steps, truth, workload.tolerance)
        if workload.evolves:
            changes = steps[-1] - steps[0], truth[-1] - truth[0]
            compare(f"{name}'s progress", *changes, _PROGRESS_TOLERANCE)


def take_turns(
    processes: dict[str, Process], workload: str, conditions: Conditions
) -> dict[str, list[dict[str, Any]]]:
    """What each contender answered in each of its turns."""
    rounds: dict[str, list[dict[str, Any]]] = {name: [] for name in processes}
    busy = []
    for _ in range(conditions.rounds):
        for name, process in processes.items():
            busy.append(machine.cores_in_use())
            rounds[name].append(process.ask("round", conditions.seconds))
    machine.warn_if_busy(busy, workload)
    return rounds


def measure(workload: str, contenders: list[str], conditions: Conditions) -> dict[str, Result]:
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:

        def start(name: str) -> Process:
            return stack.enter_context(
                contextlib.closing(Process(workload, name, conditions, Path(folder)))
            )

        processes, cold, samples = {}, {}, {}
        for name in contenders:
            process = start(name)
            try:
                cold[name] = process.ask("first")["seconds"]
                samples[name] = process.ask("warm_up")["samples"]
                processes[name] = process
            except RuntimeError as error:
                if name not in _RIVALS:
                    raise
                print(f"Left out, since {error}", file=sys.stderr)
        check(samples, WORKLOADS[workload])

        rounds = take_turns(processes, workload, conditions)
        results = {}
        for name, process in processes.items():
            host, total = zip(
                *(step for each in rounds[name] for step in each["steps"]), strict=True
            )
            low, median, high = np.percentile(total, [25, 50, 75]).tolist()
            peak, last = process.ask("memory")["bytes"], rounds[name][-1]
            warm = (
                start(name).ask("first")["seconds"]
                if conditions.warm_start and CONTENDERS[name].has_cache
                else None
            )
            counts = last.get("compile_seconds"), last.get("launches")
            results[name] = Result(
                median, low, high, statistics.median(host), cold[name], warm, *counts, peak
            )
        return results
