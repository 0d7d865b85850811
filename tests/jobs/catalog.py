"""The jobs, and a way to run one in a process of its own."""

import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import torch


class Job(NamedTuple):
    module: str  # which has a function of the job's name
    libraries: tuple[str, ...] = ()
    tolerance: float = 1e-4  # relative, for each step's number
    fallbacks: tuple[str, ...] = ()  # the ops that have to run on the CPU
    most_compiles: int = 30

    @property
    def missing(self):
        return [name for name in self.libraries if importlib.util.find_spec(name) is None]


# bfloat16 has 8 bits, and the weights are rounded to them at each step.
_TUNING = Job("tuning", ("trl",), tolerance=3e-2)
_VISION = ("timm", "torchvision")
_TORCHVISIONS_OWN = (
    "torchvision::nms",
    "torchvision::roi_align",
    "torchvision::_roi_align_backward",
)
JOBS = {
    "sft": _TUNING,
    "dpo": _TUNING,
    "grpo": _TUNING._replace(most_compiles=45),  # it generates and trains, with masks and without
    "experts": Job("language", ("transformers",)),
    # Once a ReLU's input rounds to the other side of zero, two CPUs' kernels drift apart too.
    "augmentation": Job("vision", _VISION, tolerance=2e-3),
    "geometric": Job("graphs", ("torch_geometric",)),
    "faster_rcnn": Job("vision", _VISION, fallbacks=_TORCHVISIONS_OWN),
    "generate": Job("language", ("transformers",), tolerance=0),
    "threads": Job("serving"),
    "server": Job("serving"),
    "padded_batches": Job("language", ("transformers",)),
    "t5": Job("language", ("transformers",), tolerance=0),
    "whisper": Job("language", ("transformers",), tolerance=0),
    "encode_then_train": Job("embeddings", ("sentence_transformers",), tolerance=1e-3),
    "sampler": Job("diffusion", ("diffusers",)),
    **dict.fromkeys(
        ("kendall", "fields", "strided", "clips", "annealing"), Job("numerical", ("torchmetrics",))
    ),
}


class Step(NamedTuple):
    number: float
    seconds: float
    compiles: int  # so far, with those that a shared cache saved
    fallbacks: list[str]  # so far


def run_apart(name, device, steps, *options, seconds=None, **variables):
    """The job's steps. The CPU's process has no device."""
    process = subprocess.run(
        [sys.executable, "-m", "tests.jobs", name, device, f"--steps={steps}", *options],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"TORCH_DEVICE_BACKEND_AUTOLOAD": str(int(device == "tpu"))} | variables,
        capture_output=True,
        text=True,
        timeout=seconds,
    )
    done = [Step(**json.loads(line)) for line in process.stdout.splitlines()]
    if process.returncode or len(done) != steps:
        raise RuntimeError(
            f"{name} on {device} ended with status {process.returncode} after {len(done)} steps:\n"
            f"{process.stderr[-4000:]}"
        )
    return done


def assert_same_numbers(name, actual, expected):
    numbers = ([float(step.number) for step in steps] for steps in (actual, expected))
    torch.testing.assert_close(*map(torch.tensor, numbers), rtol=JOBS[name].tolerance, atol=0)


def last_third(steps):
    return steps[len(steps) * 2 // 3 :]


def late_compiles(steps):
    return steps[-1].compiles - steps[-len(last_third(steps)) - 1].compiles
