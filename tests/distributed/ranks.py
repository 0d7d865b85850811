"""Starts ranks on this machine. Each costs seconds, so one launch should make many checks.

A *program* is a module whose `check_*` functions every rank runs in order, and which ends with
`if __name__ == "__main__": ranks.run_checks(globals())`. A test module then has

    outcome = ranks.outcome_fixture(program, size=2)

    @pytest.mark.parametrize("name", ranks.names_in(program))
    def test_two_ranks(outcome, name):
        outcome.require(name)
"""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import textwrap
import traceback
import uuid
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import deferfuse
from deferfuse.cache.tiers import tier2_root

ROOT = Path(__file__).parent.parent.parent
OWN_NETWORK = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


@cache
def can_isolate():
    try:
        return subprocess.run([*OWN_NETWORK, "true"], capture_output=True).returncode == 0
    except OSError:
        return False


@dataclass
class Ended:
    code: int
    output: str  # stdout and stderr together


def _start(command, variables):
    log = tempfile.TemporaryFile("w+")  # noqa: SIM115
    environment = {
        **os.environ,
        "PYTHONPATH": str(ROOT),
        "OMP_NUM_THREADS": "1",
        **{name: str(value) for name, value in variables.items()},
    }
    process = subprocess.Popen(
        command, env=environment, cwd=ROOT, stdout=log, stderr=log, start_new_session=True
    )
    return process, log


def _finish(started, seconds):
    try:
        for process, _ in started:
            process.wait(seconds)
    except subprocess.TimeoutExpired:
        pass
    finally:
        # torchrun stops its workers only if it is asked nicely.
        for stop in (signal.SIGTERM, signal.SIGKILL):
            for process, _ in started:
                if process.poll() is None:
                    os.killpg(process.pid, stop)
                    with contextlib.suppress(subprocess.TimeoutExpired):
                        process.wait(10)
    ended = []
    for process, log in started:
        with log:
            log.seek(0)
            ended.append(Ended(process.wait(), log.read()))
    return ended


def torchrun(size, *arguments, seconds=1800, **variables):
    """Run real torchrun with these arguments: a script, or `-m` and a module.

    PyTorch's own store listens on every interface, so it runs in a network of its own.
    """
    if not can_isolate():
        import pytest

        pytest.skip("torchrun needs a network namespace, so that it listens on loopback alone")
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc_per_node={size}"]
    command += ["--master_addr=127.0.0.1", *map(str, arguments)]
    [ended] = _finish([_start([*OWN_NETWORK, *command], variables)], seconds)
    return ended


def spawn(size, *arguments, seconds=1800, **variables):
    """Start `python *arguments` for each rank, with no launcher to end the others when one fails.

    The ranks meet through a file: they call `ranks.init()`.
    """
    with tempfile.TemporaryDirectory() as folder:
        shared = {"WORLD_SIZE": size, "TEST_STORE": f"file://{folder}/store", **variables}
        command = [sys.executable, *map(str, arguments)]
        started = [
            _start(command, {**shared, "RANK": rank, "LOCAL_RANK": rank}) for rank in range(size)
        ]
        return _finish(started, seconds)


def spawn_code(size, code, **options):
    """`code` may use torch, dist, deferfuse, init and rank."""
    prelude = "from tests.distributed.ranks import *\nrank = int(os.environ['RANK'])\n"
    return spawn(size, "-c", prelude + textwrap.dedent(code), **options)


def init(backend="tpu_dist", seconds=900, store_suffix=""):
    """`init_process_group`, under either `torchrun` or `spawn`."""
    options = {"timeout": timedelta(seconds=seconds)}
    if "TEST_STORE" in os.environ:
        options["init_method"] = os.environ["TEST_STORE"] + store_suffix
        options.update(rank=int(os.environ["RANK"]), world_size=int(os.environ["WORLD_SIZE"]))
    dist.init_process_group(backend, **options)


def names_in(program):
    return [name for name in vars(program) if name.startswith("check_")]


def _lacks_a_compiler(name):
    return name.endswith("compile_for_a_slice") and find_spec("libtpu") is None


def run_checks(namespace, start=init):
    """Run the checks, or those that TEST_ONLY names.

    The ranks may be out of step after a failure, so it ends them unless TEST_KEEP_GOING is set.
    """
    from tests.support import forget_history  # it imports JAX, which some ranks must not

    start()
    only = os.environ.get("TEST_ONLY", "").split()
    for name in [name for name in namespace if name.startswith("check_")]:
        if (only and name not in only) or _lacks_a_compiler(name):
            continue
        torch.manual_seed(0)
        deferfuse.reset_stats()
        forget_history()
        try:
            namespace[name]()
            assert not deferfuse.stats().fallbacks
        except Exception:
            print(
                f"FAILED {name} on rank {os.environ['RANK']}\n{traceback.format_exc()}", flush=True
            )
            if "TEST_KEEP_GOING" in os.environ:
                continue
            raise SystemExit(1) from None
        os.write(1, f"\npassed {json.dumps([name, int(os.environ['RANK'])])}\n".encode())
    dist.destroy_process_group()


@dataclass
class Outcome:
    size: int
    ended: list

    def require(self, name):
        if _lacks_a_compiler(name):
            pytest.skip("libtpu is not installed")
        output = "\n".join(each.output for each in self.ended)
        report = "\n".join(line for line in output.splitlines() if line[:7] not in ("passed ", ""))
        for rank in range(self.size):
            assert f"passed {json.dumps([name, rank])}" in output, report
        assert "FAILED" in output or not any(each.code for each in self.ended), report


def run_program(program, size, launcher=spawn, only=(), **variables):
    # What an earlier run left in the shared cache would hide a compile that comes too late.
    name = f"test-{uuid.uuid4().hex}"
    own = {"TEST_ONLY": " ".join(only), "TORCH_TPU_TIER2_COMPILATION_CACHE": name}
    try:
        ended = launcher(size, "-m", program.__name__, **own | variables)
    finally:
        shutil.rmtree(tier2_root() / name, ignore_errors=True)
    return Outcome(size, ended if isinstance(ended, list) else [ended])


def outcome_fixture(program, size, launcher=spawn, **variables):
    import pytest

    return pytest.fixture(scope="module")(lambda: run_program(program, size, launcher, **variables))
