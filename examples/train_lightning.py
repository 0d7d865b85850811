"""Trains a convolutional classifier with `lightning.Trainer(accelerator="tpu")`.

The task is to name the direction of noisy stripes. Needs `pip install ".[lightning]"`.
"""

import argparse
import tempfile
from collections.abc import Callable
from pathlib import Path

import lightning
import torch
from torch import nn
from torch.nn import functional

CLASSES = 4


class Classifier(lightning.LightningModule):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.layers = nn.Sequential(
            *(nn.Conv2d(1, width, 3, padding=1, bias=False), nn.BatchNorm2d(width), nn.GELU()),
            *(nn.Conv2d(width, 2 * width, 3, stride=2), nn.GELU()),
            *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(2 * width, CLASSES)),
        )

    def training_step(self, batch, index):
        images, labels = batch
        loss = functional.cross_entropy(self.layers(images), labels)
        self.log("loss", loss)
        return loss

    def validation_step(self, batch, index):
        images, labels = batch
        self.log("accuracy", (self.layers(images).argmax(1) == labels).float().mean())

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=1e-2)


def stripes(count: int, size: int) -> torch.utils.data.Dataset:
    labels = torch.randint(CLASSES, (count,))
    angles = (labels * torch.pi / CLASSES).view(-1, 1, 1, 1)
    across = torch.arange(size) * angles.cos() + torch.arange(size)[:, None] * angles.sin()
    return torch.utils.data.TensorDataset(across.sin() + torch.randn_like(across), labels)


def run(
    device: str,
    steps: int,
    report: Callable[[float], None],
    folder: Path,
    width: int = 32,
    batch: int = 64,
    size: int = 28,
) -> float:
    """Train for two epochs, with checkpoints in `folder`, and return the accuracy."""
    torch.manual_seed(0)
    training, validation = (
        torch.utils.data.DataLoader(stripes(count * batch, size), batch)
        for count in (steps // 2, 2)
    )
    reporter = lightning.pytorch.callbacks.LambdaCallback(
        on_train_batch_end=lambda trainer, model, output, *_: report(output["loss"].item())
    )
    trainer = lightning.Trainer(
        accelerator=device,
        max_epochs=2,
        gradient_clip_val=1.0,
        default_root_dir=folder,
        callbacks=[reporter],
        log_every_n_steps=2,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(Classifier(width), training, validation)
    return trainer.callback_metrics["accuracy"].item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["tpu", "cpu"], default="tpu")
    parser.add_argument("--steps", type=int, default=60)
    options = parser.parse_args()
    torch.tpu.eager_mode = torch.tpu.EagerMode.DEFER_AND_FUSE

    losses = []
    with tempfile.TemporaryDirectory() as folder:
        accuracy = run(options.device, options.steps, losses.append, Path(folder))
    print("Losses:", *(f"{loss:.4f}" for loss in losses[::5]))
    print(f"Accuracy: {accuracy:.0%}")


if __name__ == "__main__":
    main()
