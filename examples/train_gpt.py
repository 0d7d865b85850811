"""Trains a small GPT on the CPU, on device "tpu" in two modes, and in `defer_and_fuse()`.

The model and the loop are ordinary PyTorch. Nothing marks the end of a step.
"""

import argparse
import os
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import nn
from torch.nn import functional

import deferfuse

STEPS_IN_A_TURN = 10
# Other work slows the CPU's eager mode most, whose threads wait for each other at every op.
BUSY_CORES = 0.25


@dataclass(frozen=True)
class Shape:
    layers: int = 4
    width: int = 128
    heads: int = 4
    length: int = 64
    batch: int = 8
    vocabulary: int = 128


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        batch, length, width = x.shape
        query, key, value = (
            part.view(batch, length, self.heads, -1).transpose(1, 2)
            for part in self.qkv(self.attention_norm(x)).split(width, dim=2)
        )
        attended = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).reshape(batch, length, width))
        return x + self.down(functional.gelu(self.up(self.mlp_norm(x))))


class GPT(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.tokens = nn.Embedding(shape.vocabulary, shape.width)
        self.positions = nn.Embedding(shape.length, shape.width)
        self.blocks = nn.Sequential(*(Block(shape.width, shape.heads) for _ in range(shape.layers)))
        self.norm = nn.LayerNorm(shape.width)
        self.head = nn.Linear(shape.width, shape.vocabulary, bias=False)
        self.head.weight = self.tokens.weight
        for embedding in (self.tokens, self.positions):
            nn.init.normal_(embedding.weight, std=0.02)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        positions = torch.arange(tokens.shape[1], device=tokens.device)
        return self.head(self.norm(self.blocks(self.tokens(tokens) + self.positions(positions))))


def make_step(device: str, shape: Shape, steps: int) -> Callable[[], float]:
    """Each call of the result trains on one batch of Python's manual, and returns the loss."""
    torch.manual_seed(0)
    text = torch.tensor(list("".join(topics.values()).encode("ascii", "ignore")[:100_000]))
    model = GPT(shape).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    generator = torch.Generator().manual_seed(0)

    def step() -> float:
        starts = torch.randint(len(text) - shape.length - 1, (shape.batch, 1), generator=generator)
        batch = text[starts + torch.arange(shape.length + 1)].to(device)
        logits = model(batch[:, :-1])
        loss = functional.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten())
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        return loss.item()

    return step


def busy_seconds() -> float:
    """For which this process's cores have been in use, by anyone."""
    own = {f"cpu{core}" for core in os.sched_getaffinity(0)}
    rows = (line.split() for line in Path("/proc/stat").read_text().splitlines())
    # The columns are user, nice, system, idle, iowait, irq, softirq and steal.
    ticks = sum(int(row[at]) for row in rows if row[0] in own for at in (1, 2, 3, 6, 7, 8))
    return ticks / os.sysconf("SC_CLK_TCK")


@dataclass
class Contender:
    step: Callable[[], float]
    losses: list[float] = field(default_factory=list)
    seconds: list[float] = field(default_factory=list)
    other_cores: list[float] = field(default_factory=list)  # that other work used, in each turn

    def train(self, steps: int) -> None:
        others = busy_seconds() - time.process_time()
        for _ in range(steps):
            start = time.perf_counter()
            self.losses.append(self.step())
            self.seconds.append(time.perf_counter() - start)
        others = busy_seconds() - time.process_time() - others
        self.other_cores.append(others / sum(self.seconds[-steps:]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--layers", type=int, default=Shape.layers)
    options = parser.parse_args()
    if options.steps < 1:
        parser.error("--steps must be at least 1")
    print(f"Device tpu is supplied by the {torch.tpu.get_device_properties().platform} platform.")

    def step_on(device: str) -> Callable[[], float]:
        return make_step(device, Shape(layers=options.layers), options.steps)

    modes, in_mode = torch.tpu.EagerMode, torch.tpu.set_eager_mode
    contenders = {
        "CPU eager": Contender(step_on("cpu")),
        "Strict": Contender(in_mode(modes.DEFER_NEVER)(step_on("tpu"))),
        "DeferAndFuse": Contender(in_mode(modes.DEFER_AND_FUSE)(step_on("tpu"))),
        "defer_and_fuse()": Contender(deferfuse.defer_and_fuse()(step_on("cpu"))),
    }

    def show(label: str, cells: list[str]) -> None:
        print(f"{label:<19}", *(f"{cell:>16}" for cell in cells), flush=True)

    show("", list(contenders))
    # They take turns, so that other work on the machine slows them alike.
    for done in range(0, options.steps, STEPS_IN_A_TURN):
        steps = min(STEPS_IN_A_TURN, options.steps - done)
        for each in contenders.values():
            each.train(steps)
        show(f"Loss at step {done + steps}", [f"{x.losses[-1]:.4f}" for x in contenders.values()])

    for each in contenders.values():
        torch.testing.assert_close(each.losses, contenders["CPU eager"].losses, rtol=1e-3, atol=0)
    medians = [statistics.median(each.seconds) for each in contenders.values()]
    show("First step", [f"{each.seconds[0]:.1f} s" for each in contenders.values()])
    show("Median step", [f"{1e3 * median:.1f} ms" for median in medians])
    if (cores := max(statistics.median(x.other_cores) for x in contenders.values())) > BUSY_CORES:
        print(
            f"Warning: other work kept {cores:.1f} cores busy, so these times cannot be compared."
        )
    else:
        show("Against CPU eager", [f"{medians[0] / median:.2f}x" for median in medians])
    print("All follow the CPU's losses.")


if __name__ == "__main__":
    main()
