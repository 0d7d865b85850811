"""The ways to run a workload. Each is set up in a process of its own."""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from bench.setting import Setting
from bench.workloads import TINY_OPS, WORKLOADS, tiny_input

SIMULATED = "simulated"  # in place of a platform


def _read_tensor(result: torch.Tensor) -> np.ndarray:
    return result.cpu().float().numpy()


@dataclass
class Runner:
    make_step: Callable[[], Callable[[], Any]]
    wait: Callable[[Any], object] = lambda result: None
    read: Callable[[Any], np.ndarray] = _read_tensor
    # Launches so far, and seconds spent compiling.
    counts: Callable[[], tuple[int, float]] | None = None
    peak_device_bytes: Callable[[], int] | None = None
    # The seconds for which the device's kernels run, in what it is given to call.
    kernel_seconds: Callable[[Callable[[], object]], float] | None = None


def _counts() -> tuple[int, float]:
    import deferfuse

    stats = deferfuse.stats()
    return stats.launches, stats.compile_seconds


def _peak_of_pjrt(platform: str) -> Callable[[], int] | None:
    import jax

    device = jax.local_devices(backend=platform)[0]
    return None if platform == "cpu" else lambda: device.memory_stats()["peak_bytes_in_use"]


def kernels_of_xla(run: Callable[[], object]) -> float:
    import jax

    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0  # it would take seconds
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            run()
            torch.tpu.synchronize()
        (path,) = Path(folder).rglob("*.xplane.pb")
        planes = jax.profiler.ProfileData.from_file(str(path)).planes
        lines = (line for each in planes if each.name.startswith("/device:") for line in each.lines)
        streams = (line for line in lines if line.name.startswith("Stream"))
        return sum(event.duration_ns for line in streams for event in line.events) / 1e9


def _kernels_of_torch(run: Callable[[], object]) -> float:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        run()
        torch.cuda.synchronize()
    on_device = (each for each in profile.events() if each.device_type.name == "CUDA")
    return sum(each.device_time for each in on_device) / 1e6


def _on_device(mode: str, workload: str, platform: str, **setting: Any) -> Runner:
    import deferfuse  # noqa: F401  (beside a GPU, only this registers the device)

    torch.tpu.eager_mode = torch.tpu.EagerMode[mode]
    make_step = partial(WORKLOADS[workload].make, Setting("tpu", **setting))
    runner = Runner(make_step, lambda _: torch.tpu.synchronize(), counts=_counts)
    if platform == SIMULATED:
        from bench import simulation

        simulation.start()
        runner.make_step = partial(simulation.without_random_weights, make_step)
        runner.kernel_seconds = simulation.kernel_seconds
    else:
        torch.tpu.synchronize()
        runner.peak_device_bytes = _peak_of_pjrt(platform)
        runner.kernel_seconds = kernels_of_xla
    return runner


def _with_excess_precision(workload: str, platform: str) -> Runner:
    torch.tpu.allow_excess_precision = True
    return _on_device("DEFER_AND_FUSE", workload, platform)


def _in_block(workload: str, platform: str) -> Runner:
    import deferfuse

    with deferfuse.defer_and_fuse():
        pass
    return Runner(
        lambda: deferfuse.defer_and_fuse()(WORKLOADS[workload].make(Setting("cpu"))), counts=_counts
    )


def _native(workload: str, platform: str, **setting: Any) -> Runner:
    make_step = partial(WORKLOADS[workload].make, Setting(platform, **setting))
    if platform == "cpu":
        return Runner(make_step)
    return Runner(
        make_step,
        lambda _: torch.cuda.synchronize(),
        peak_device_bytes=torch.cuda.max_memory_allocated,
        kernel_seconds=_kernels_of_torch,
    )


def _torch_xla(workload: str, platform: str) -> Runner:
    import torch_xla

    torch_xla.device()
    make_step = partial(WORKLOADS[workload].make, Setting("xla", mark_step=torch_xla.sync))
    return Runner(make_step, lambda _: torch_xla.sync(wait=True))


def _bare_launches(workload: str, platform: str) -> Runner:
    """The tiny chain as one bare PjRt launch for each op: the floor of Strict mode."""
    import jax

    def make_step() -> Callable[[], Any]:
        x = jax.numpy.array(tiny_input().numpy())
        multiply, add = (
            jax.jit(op).lower(x, x).compile().runtime_executable()
            for op in (jax.lax.mul, jax.lax.add)
        )

        def step() -> Any:
            y = x
            for _ in range(TINY_OPS // 2):
                (y,) = add.execute([*multiply.execute([y, x]), x])
            return y

        return step

    read = partial(np.asarray, dtype=np.float32)
    return Runner(make_step, jax.block_until_ready, read, peak_device_bytes=_peak_of_pjrt(platform))


@dataclass(frozen=True)
class Contender:
    title: str
    set_up: Callable[[str, str], Runner]
    # Only these have the tpu device in their process.
    is_deferfuse: bool = False
    # A second process starts sooner, from the first one's cache.
    has_cache: bool = False
    only: tuple[str, ...] = tuple(WORKLOADS)


_REDUCE_OVERHEAD = {"wrap": partial(torch.compile, mode="reduce-overhead"), "fused_optimizer": True}
_BACKEND = {"wrap": partial(torch.compile, backend="tpu")}
_IN_BLOCKS = ("deep", "llama", "vit", "encoder", "chain", "mlp", "gpt", "bert")
# Dynamo gives up on an LSTM, and `generate` compiles for minutes.
_COMPILED = tuple(name for name in WORKLOADS if name not in ("lstm", "lstm-512", "generate"))
_TRAINING = tuple(name for name, workload in WORKLOADS.items() if workload.trains)

CONTENDERS = {
    "native": Contender("Native eager", _native),
    "best": Contender(
        "Native eager, fused=True",
        partial(_native, fused_optimizer=True),
        only=(*_TRAINING, "adamw"),
    ),
    "strict": Contender("Strict", partial(_on_device, "DEFER_NEVER"), is_deferfuse=True),
    "fused": Contender(
        "DeferAndFuse", partial(_on_device, "DEFER_AND_FUSE"), is_deferfuse=True, has_cache=True
    ),
    "excess": Contender("With excess precision", _with_excess_precision, is_deferfuse=True),
    "backend": Contender(
        'torch.compile(backend="tpu")',
        partial(_on_device, "DEFER_AND_FUSE", **_BACKEND),
        is_deferfuse=True,
        has_cache=True,
        only=_COMPILED,
    ),
    "block": Contender("defer_and_fuse()", _in_block, is_deferfuse=True, only=_IN_BLOCKS),
    "bare": Contender("Bare launches", _bare_launches, only=("tiny",)),
    "compile": Contender(
        "torch.compile", partial(_native, wrap=torch.compile), has_cache=True, only=_COMPILED
    ),
    "graphs": Contender(
        "torch.compile, reduce-overhead",
        partial(_native, **_REDUCE_OVERHEAD),
        has_cache=True,
        only=_COMPILED,
    ),
    "xla": Contender("PyTorch/XLA", _torch_xla, only=_TRAINING),
}
