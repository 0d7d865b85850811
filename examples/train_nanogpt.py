"""A GPT in the style of modded-nanogpt: python examples/train_nanogpt.py --checkpoint state.pt

Documents are packed into one long row, and FlexAttention keeps them apart within a window that
widens. Muon trains the hidden matrices and AdamW the rest, in bfloat16. Run again with more
`--steps`, it resumes.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention

VOCABULARY, START, HEAD_WIDTH = 128, 0, 32


def norm(hidden: Tensor) -> Tensor:
    return functional.rms_norm(hidden, hidden.shape[-1:])


def rotated(heads: Tensor) -> Tensor:
    rates = 1024 ** -torch.linspace(0, 1, HEAD_WIDTH // 2, device=heads.device)
    angles = torch.arange(heads.shape[2], device=heads.device)[:, None] * rates
    first, second = heads.float().chunk(2, -1)
    cosines, sines = angles.cos(), angles.sin()
    turned = first * cosines + second * sines, second * cosines - first * sines
    return torch.cat(turned, -1).type_as(heads)


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.heads, self.out = nn.Linear(width, 3 * width, False), nn.Linear(width, width, False)
        self.up, self.down = nn.Linear(width, 4 * width, False), nn.Linear(4 * width, width, False)
        self.shares = nn.Parameter(torch.tensor([1.0, 0.0]))
        for layer in (self.out, self.down):
            nn.init.zeros_(layer.weight)

    def forward(self, hidden: Tensor, embedded: Tensor, mask: BlockMask) -> Tensor:
        hidden = self.shares[0] * hidden + self.shares[1] * embedded
        heads = self.heads(norm(hidden)).unflatten(2, (3, -1, HEAD_WIDTH))
        query, key, value = heads.permute(2, 0, 3, 1, 4)
        attended = flex_attention(rotated(norm(query)), rotated(norm(key)), value, block_mask=mask)
        hidden = hidden + self.out(attended.transpose(1, 2).flatten(2))
        return hidden + self.down(self.up(norm(hidden)).relu().square())


class Model(nn.Module):
    def __init__(self, width: int, layers: int) -> None:
        super().__init__()
        self.embedding, self.head = nn.Embedding(VOCABULARY, width), nn.Linear(width, VOCABULARY)
        self.blocks = nn.ModuleList(Block(width) for _ in range(layers))

    def forward(self, tokens: Tensor, targets: Tensor, window: Tensor) -> Tensor:
        documents = (tokens == START).cumsum(0)

        def is_seen(batch: Tensor, head: Tensor, row: Tensor, column: Tensor) -> Tensor:
            is_near = (column <= row) & (row - column < window)
            return is_near & (documents[row] == documents[column])

        mask = create_block_mask(is_seen, None, None, len(tokens), len(tokens), tokens.device)
        hidden = embedded = norm(self.embedding(tokens)[None])
        for block in self.blocks:
            hidden = block(hidden, embedded, mask)
        logits = 30 * torch.tanh(self.head(norm(hidden)).float() / 30)
        return functional.cross_entropy(logits[0], targets)


def packed(step: int, length: int) -> Tensor:
    """Documents of random lengths, each of which counts up by a stride of its own."""
    generator = torch.Generator().manual_seed(step)
    is_start = torch.rand(length + 1, generator=generator) < 0.01
    strides = torch.randint(1, 4, (length + 2,), generator=generator)[is_start.cumsum(0)]
    return (1 + strides.cumsum(0) % (VOCABULARY - 1)).masked_fill(is_start, START)


def train(options: argparse.Namespace, device: str = "tpu") -> Iterator[float]:
    torch.manual_seed(0)
    model = Model(options.width, options.layers).to(device)
    matrices = [each for each in model.blocks.parameters() if each.dim() == 2]
    others = [each for each in model.parameters() if all(each is not one for one in matrices)]
    optimizers = torch.optim.Muon(matrices, 0.02), torch.optim.AdamW(others, 0.008, (0.8, 0.95))
    parts, first = (model, *optimizers), 0
    if options.checkpoint and options.checkpoint.exists():
        first, *states = torch.load(options.checkpoint, map_location="cpu")
        for part, state in zip(parts, states, strict=True):
            part.load_state_dict(state)
    forward = torch.compile(model) if options.compile else model
    for step in range(first, options.steps):
        tokens = packed(step, options.length).to(device)
        window = torch.tensor(min(64 + 16 * step, 512)).to(device)
        with torch.autocast(device, torch.bfloat16):
            loss = forward(tokens[:-1], tokens[1:], window)
        loss.backward()
        for optimizer in optimizers:
            optimizer.step()
        model.zero_grad()
        yield loss.item()
    if options.checkpoint:
        done = max(first, options.steps)
        torch.save([done, *(part.state_dict() for part in parts)], options.checkpoint)


def command_line() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"steps": 30, "layers": 4, "width": 128, "length": 2048}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--checkpoint", type=Path)
    parser.add_argument("--compile", action="store_true")
    return parser


if __name__ == "__main__":
    torch.tpu.eager_mode = torch.tpu.EagerMode.DEFER_AND_FUSE
    for loss in train(command_line().parse_args()):
        print(f"loss {loss:.4f}", flush=True)
