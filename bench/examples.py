"""Each example's steady-state speed in DeferAndFuse, beside native CPU eager.

The models have the examples' architectures, at a smaller size and with random weights.
"""

import argparse
import logging
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch

import deferfuse

# An example at some size: it takes a device, a folder, a count of steps and whom to tell of each.
Example = Callable[[str, Path, int, Callable[[Any], None]], Any]


@dataclass
class Steps:
    """What each step gave, when it ended, and how many compiles there had been by then."""

    results: list[Any] = field(default_factory=list)
    times: list[float] = field(default_factory=list)
    compiles: list[int] = field(default_factory=list)

    def __call__(self, result: Any) -> None:
        self.results.append(result)
        self.times.append(time.perf_counter())
        self.compiles.append(deferfuse.stats().compiles)

    def seconds(self) -> float:
        """The median, which leaves out the steps that also save or validate."""
        return statistics.median(end - start for start, end in pairwise(self.times[2:]))


def trainer(device, folder, steps, report, *, width, layers, dropout=0.0, **options):
    from bench import checkpoints
    from examples import finetune_distilbert

    name = checkpoints.distilbert(folder / "model", width, layers, dropout)
    finetune_distilbert.run(device, name, steps, report, folder, **options)


def lora(device, folder, steps, report, *, width, layers, **options):
    from accelerate.state import AcceleratorState

    from bench import checkpoints
    from examples import finetune_lora

    # Accelerate chooses a device once in a process.
    AcceleratorState._reset_state(reset_partial_state=True)
    name = checkpoints.gpt2(folder / "model", width, layers)
    finetune_lora.run(device, name, steps, report, folder / "adapter", **options)


def pipeline(kind, device, folder, steps, report, *, width, layers):
    from bench import checkpoints
    from examples import pipelines

    make = {
        "text": checkpoints.distilbert,
        "image": checkpoints.vit,
        "speech": checkpoints.wav2vec2,
    }
    loaded = pipelines.load(device, kind, make[kind](folder, width, layers))
    for sample in [pipelines.made_up_input(kind, seed) for seed in range(steps)]:
        report(loaded(sample))


def lightning(device, folder, steps, report, **options):
    from examples import train_lightning

    return train_lightning.run(device, steps, report, folder, **options)


def dlrm(device, folder, steps, report, **options):
    from examples import train_dlrm

    train_dlrm.run(device, steps, report, **options)


_SIZE = {"width": 256, "layers": 4}
EXAMPLES: dict[str, Example] = {
    "DistilBERT, Trainer": partial(trainer, **_SIZE),
    "LoRA, PEFT and Accelerate": partial(lora, **_SIZE),
    "Text pipeline": partial(pipeline, "text", **_SIZE),
    "Image pipeline": partial(pipeline, "image", **_SIZE),
    "Speech pipeline": partial(pipeline, "speech", **_SIZE),
    "Lightning": lightning,
    "TorchRec DLRM": dlrm,
}


def assert_same_results(actual: Any, expected: Any, tolerance: float) -> None:
    """Losses and scores within `tolerance`, and labels and transcripts exactly."""
    leaves = torch.utils._pytree.tree_leaves
    for got, wanted in zip(leaves(actual), leaves(expected), strict=True):
        if isinstance(wanted, float):
            torch.testing.assert_close(got, wanted, rtol=tolerance, atol=1e-5)
        elif got != wanted:
            raise AssertionError(f"The device gave {got!r}, and the CPU {wanted!r}.")


def measure(example: Example, device: str, steps: int) -> Steps:
    record = Steps()
    fused = torch.tpu.set_eager_mode(torch.tpu.EagerMode.DEFER_AND_FUSE)
    with fused, tempfile.TemporaryDirectory() as folder:
        example(device, Path(folder), steps, record)
    return record


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--only", default="", help="a part of an example's name")
    options = parser.parse_args()
    if options.steps < 6:
        parser.error("--steps must be at least 6")
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")

    print(
        "| Example | CPU eager, ms | DeferAndFuse, ms | Speed (target 0.9x) | Compiles | "
        "Compiles in the second half (target 0) | Fallbacks (target 0) |"
    )
    print("| --- " * 7 + "|")
    for name, example in EXAMPLES.items():
        if options.only.lower() not in name.lower():
            continue
        try:
            native = measure(example, "cpu", options.steps)
        except ModuleNotFoundError as error:
            print(f"| {name} | needs {error.name} | | | | | |")
            continue
        deferfuse.reset_stats()
        fused = measure(example, "tpu", options.steps)
        # Rounding grows as training goes on.
        assert_same_results(fused.results[:6], native.results[:6], 1e-3)
        cells = [
            name,
            f"{1e3 * native.seconds():.1f}",
            f"{1e3 * fused.seconds():.1f}",
            f"{native.seconds() / fused.seconds():.2f}x",
            fused.compiles[-1],
            fused.compiles[-1] - fused.compiles[options.steps // 2],
            sum(deferfuse.stats().fallbacks.values()),
        ]
        print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    main()
