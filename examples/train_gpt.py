"""Trains a small GPT on the CPU, then on device "tpu" in Strict and in DeferAndFuse.

The model and the loop are ordinary PyTorch. Nothing marks the end of a step.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from pydoc_data.topics import topics

import torch
from torch import nn
from torch.nn import functional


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

    def step() -> float:
        starts = torch.randint(len(text) - shape.length - 1, (shape.batch, 1))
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


def train(name: str, device: str, shape: Shape, steps: int) -> tuple[list[float], float]:
    """Return the losses, and the median seconds of a step."""
    step = make_step(device, shape, steps)
    losses, seconds = [], []
    print(f"{name:>13}  loss", end="", flush=True)
    for index in range(steps):
        start = time.perf_counter()
        losses.append(step())
        seconds.append(time.perf_counter() - start)
        if index % 10 == 0 or index == steps - 1:
            print(f" {losses[-1]:.4f}", end="", flush=True)
    median = statistics.median(seconds)
    print(f"  {1e3 * median:6.1f} ms a step, after a first step of {seconds[0]:.1f} s")
    return losses, median


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--layers", type=int, default=Shape.layers)
    options = parser.parse_args()
    shape = Shape(layers=options.layers)
    print(f"Device tpu is supplied by the {torch.tpu.get_device_properties().platform} platform.")

    expected, native = train("CPU eager", "cpu", shape, options.steps)
    modes = torch.tpu.EagerMode
    medians = []
    for name, mode in (("Strict", modes.DEFER_NEVER), ("DeferAndFuse", modes.DEFER_AND_FUSE)):
        with torch.tpu.set_eager_mode(mode):
            losses, median = train(name, "tpu", shape, options.steps)
        torch.testing.assert_close(losses, expected, rtol=1e-3, atol=0)
        medians.append(median)

    strict, fused = medians
    print("Both modes follow the CPU's losses.")
    print(f"DeferAndFuse speed-up: {strict / fused:.2f}x Strict, {native / fused:.2f}x CPU eager.")


if __name__ == "__main__":
    main()
