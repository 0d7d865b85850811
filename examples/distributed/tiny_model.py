"""The model, the data and the loop that these examples share."""

import argparse
from collections.abc import Callable, Iterable, Iterator

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.nn import functional

# Neither 2 nor 4 divides the first two, so their shards are uneven.
VOCABULARY, HIDDEN = 29, 67
WIDTH, HEAD_WIDTH, LENGTH, BATCH = 32, 4, 8, 16


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.query, self.key, self.value, self.out = (
            nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4)
        )
        self.up, self.down = nn.Linear(WIDTH, HIDDEN), nn.Linear(HIDDEN, WIDTH)
        self.attention_norm, self.feed_norm = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        normed = self.attention_norm(hidden)
        # Under tensor parallelism a rank has only some of the heads.
        heads = [
            layer(normed).unflatten(2, (-1, HEAD_WIDTH)).transpose(1, 2)
            for layer in (self.query, self.key, self.value)
        ]
        attended = functional.scaled_dot_product_attention(*heads, is_causal=True)
        hidden = hidden + self.out(attended.transpose(1, 2).flatten(2))
        return hidden + self.down(functional.gelu(self.up(self.feed_norm(hidden))))


def build(layers: int, device: str = "tpu") -> nn.Sequential:
    """Every rank gets the same weights."""
    torch.manual_seed(0)
    blocks = [Block() for _ in range(layers)]
    head = nn.Sequential(nn.Flatten(0, 1), nn.Linear(WIDTH, VOCABULARY))
    return nn.Sequential(nn.Embedding(VOCABULARY, WIDTH), *blocks, head).to(device)


def optimizer_for(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), lr=1e-2)


def batch(step: int) -> torch.Tensor:
    """Rows that count upward from random starts."""
    starts = torch.randint(VOCABULARY, (BATCH, 1), generator=torch.Generator().manual_seed(step))
    return (starts + torch.arange(LENGTH + 1)) % VOCABULARY


def train(
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    steps: Iterable[int],
    data_mesh: DeviceMesh | None = None,
    device: str = "tpu",
) -> Iterator[float]:
    """Yield each step's loss. The ranks of `data_mesh` share a batch between them."""
    if data_mesh is not None and BATCH % data_mesh.size():
        raise ValueError(f"{data_mesh.size()} ranks cannot share a batch of {BATCH} equally.")
    for step in steps:
        tokens = batch(step)
        if data_mesh is not None:
            tokens = tokens.chunk(data_mesh.size())[data_mesh.get_local_rank()]
        tokens = tokens.to(device)
        loss = functional.cross_entropy(model(tokens[:, :-1]), tokens[:, 1:].flatten())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        loss = loss.detach()
        if data_mesh is not None:
            dist.all_reduce(loss, dist.ReduceOp.AVG, data_mesh.get_group())
        yield loss.item()


def command_line(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--layers", type=int, default=2)
    return parser


def main(run: Callable[..., Iterator[float]], parser: argparse.ArgumentParser) -> None:
    options = parser.parse_args()
    torch.tpu.eager_mode = torch.tpu.EagerMode.DEFER_AND_FUSE
    dist.init_process_group("tpu_dist")
    for loss in run(**vars(options)):
        if dist.get_rank() == 0:
            print(f"loss {loss:.6f}", flush=True)
    dist.destroy_process_group()
