"""Trains a small TorchRec DLRM on made-up clicks.

Needs `pip install ".[torchrec]"`, then `pip install --no-deps torchrec`.
"""

import argparse
from collections.abc import Callable

import torch
import torchrec
from torch.nn import functional
from torchrec.models.dlrm import DLRM

DENSE_FEATURES = 13
# How many ids a sample has of each feature. Fixed counts give every batch one shape.
IDS = {"user": 1, "item": 1, "history": 8, "tags": 3}


def clicks(batch: int, rows: int) -> tuple[torch.Tensor, torchrec.KeyedJaggedTensor, torch.Tensor]:
    dense = torch.randn(batch, DENSE_FEATURES)
    lengths = torch.tensor(list(IDS.values())).repeat_interleave(batch)
    ids = torch.randint(rows, (batch * sum(IDS.values()),))
    labels = (dense[:, 0] + ids[batch : 2 * batch] % 2 > 0.5).float()
    # With the lengths summed on the host, the model need not read them from the device.
    return dense, torchrec.KeyedJaggedTensor(list(IDS), ids, lengths=lengths).sync(), labels


def run(
    device: str,
    steps: int,
    report: Callable[[float], None],
    width: int = 32,
    batch: int = 512,
    rows: int = 10_000,
) -> None:
    torch.manual_seed(0)
    tables = [
        torchrec.EmbeddingBagConfig(rows, width, name=name, feature_names=[name]) for name in IDS
    ]
    model = DLRM(
        torchrec.EmbeddingBagCollection(tables),
        dense_in_features=DENSE_FEATURES,
        dense_arch_layer_sizes=[4 * width, width],
        over_arch_layer_sizes=[8 * width, 4 * width, 1],
    ).to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    for _ in range(steps):
        dense, sparse, labels = (each.to(torch.device(device)) for each in clicks(batch, rows))
        loss = functional.binary_cross_entropy_with_logits(model(dense, sparse)[:, 0], labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        report(loss.item())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["tpu", "cpu"], default="tpu")
    parser.add_argument("--steps", type=int, default=100)
    options = parser.parse_args()
    torch.tpu.eager_mode = torch.tpu.EagerMode.DEFER_AND_FUSE

    losses = []
    run(options.device, options.steps, losses.append)
    print("Losses:", *(f"{loss:.4f}" for loss in losses[::10]))


if __name__ == "__main__":
    main()
