"""Draws a random training job that skips its bad batches, and runs it as a user would write it."""

import contextlib
import random
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import nn, optim
from torch.nn import functional
from torch.optim import lr_scheduler
from torch.utils._pytree import tree_map_only

ROWS, WIDTH, CLASSES, LENGTH = 12, 6, 5, 3

# The large eps keeps these from scaling up a gradient that is only rounding.
_OPTIMIZERS = {
    "SGD": lambda each: optim.SGD(each, 0.1, momentum=0.9, dampening=0.1),
    "AdamW": lambda each: optim.AdamW(each, 0.05, eps=1e-2, weight_decay=0.5),
    "foreach Adam": lambda each: optim.Adam(each, 0.05, eps=1e-2, amsgrad=True, foreach=True),
    "fused Adam": lambda each: optim.Adam(each, 0.05, eps=1e-2, fused=True),
    "NAdam": lambda each: optim.NAdam(each, 0.05, eps=1e-2),
    "RMSprop": lambda each: optim.RMSprop(each, 0.01, eps=1e-1, momentum=0.5),
    "Adagrad": lambda each: optim.Adagrad(each, 0.05, lr_decay=0.1, eps=1e-1),
}
_SCHEDULES = {
    "step": lambda optimizer: lr_scheduler.StepLR(optimizer, 1, 0.7),
    "cosine": lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 9),
    "warm-up": lambda optimizer: lr_scheduler.LinearLR(optimizer, 0.2),
}
_NORMS = {
    "none": nn.Identity,
    "batch": lambda: nn.BatchNorm1d(WIDTH),
    "cumulative": lambda: nn.BatchNorm1d(WIDTH, momentum=None),
    "spectral": lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(WIDTH, WIDTH)),
}
_LOOKUPS = {
    "embedding": lambda table, ids: functional.embedding(ids, table).mean(1),
    "index": lambda table, ids: table[ids[:, 0]] + table[ids[:, -1]],
    "select": lambda table, ids: table.index_select(0, ids.flatten())[::LENGTH],
    "gather": lambda table, ids: table.gather(0, ids.repeat(1, WIDTH // LENGTH)),
    "bag": lambda table, ids: functional.embedding_bag(ids, table),
    "one-hot": lambda table, ids: functional.one_hot(ids, ROWS).to(table.dtype).mean(1) @ table,
}
_LOSSES = {
    "cross entropy": functional.cross_entropy,
    "smoothed": lambda scores, ids: functional.cross_entropy(scores, ids, label_smoothing=0.1),
    "gathered": lambda scores, ids: -scores.log_softmax(1).gather(1, ids[:, None]).mean(),
    "indexed": lambda scores, ids: (
        -scores.log_softmax(1)[torch.arange(len(ids), device=ids.device), ids].mean()
    ),
}
# How indices reach the device. Only the device knows those that it makes from floats.
_ROUTES = {
    "uploaded": lambda ids, device: ids.to(device),
    "a list": lambda ids, device: torch.tensor(ids.tolist(), device=device),
    "shifted": lambda ids, device: (ids.int() + 3).to(device).long() - 3,
    "joined": lambda ids, device: torch.cat([half.to(device) for half in ids.chunk(2)]),
    "copied": lambda ids, device: torch.empty_like(ids, device=device).copy_(ids),
    "masked": lambda ids, device: (on := ids.to(device)).masked_fill(on == -100, 0),
    "floats": lambda ids, device: (ids / 2).to(device).mul(2).long(),
    "the model's": lambda ids, device: (
        ids.to(device) + torch.ones(1, 4, device=device).softmax(1).mul(2).floor().amax().long()
    ),
}


class Job(NamedTuple):
    optimizer: str
    schedule: str
    norm: str
    lookup: str
    loss: str
    route: str
    is_scaled: bool
    is_clipped: bool
    keeps_gradients: bool  # as zeros, between steps
    reads_loss: bool
    accumulated: int  # batches for each update
    sizes: list[int]
    faults: list[str | None]  # of each batch


def draw(seed):
    generator = random.Random(seed)
    tables = _OPTIMIZERS, _SCHEDULES, _NORMS, _LOOKUPS, _LOSSES, _ROUTES
    names = [generator.choice(list(table)) for table in tables]
    switches = [generator.random() < 0.5 for _ in range(4)]
    sizes = [generator.randint(6, 30) for _ in range(9)] if seed % 4 == 0 else [8] * 6
    faults = [generator.choice((None, None, None, "token", "label", "overflow")) for _ in sizes]
    return Job(*names, *switches, generator.choice((1, 1, 2)), sizes, faults)


class _Model(nn.Module):
    def __init__(self, job):
        super().__init__()
        self.job, self.table = job, nn.Parameter(torch.randn(ROWS, WIDTH))
        self.before, self.after = _NORMS[job.norm](), _NORMS[job.norm]()
        self.classes, self.other = nn.Linear(WIDTH, CLASSES), nn.Linear(WIDTH, 1)

    def forward(self, features, tokens, labels):
        hidden = self.before(features) + _LOOKUPS[self.job.lookup](self.table, tokens)
        loss = _LOSSES[self.job.loss](self.classes(hidden.tanh()), labels)
        return loss + self.other(self.after(hidden)).square().mean()


def _batch(size, fault):
    tokens, labels = torch.randint(ROWS, (size, LENGTH)), torch.randint(CLASSES, (size,))
    tokens[-1, 0] += ROWS * (fault == "token")
    labels[0] += CLASSES * (fault == "label")
    return torch.randn(size, WIDTH), tokens, labels


@contextlib.contextmanager
def _must_raise():
    try:
        yield
    except (IndexError, RuntimeError):
        return
    raise AssertionError("A bad batch raised nothing in its own step.")


def train(job, seed, device, scope):
    """The losses, and all that the job holds at its end."""
    torch.manual_seed(seed)
    model = forward = _Model(job).to(device)
    if dist.is_initialized():
        forward = nn.parallel.DistributedDataParallel(model)
        torch.manual_seed(seed + dist.get_rank())
    optimizer = _OPTIMIZERS[job.optimizer](model.parameters())
    schedule = _SCHEDULES[job.schedule](optimizer)
    scaler = torch.amp.GradScaler(device, growth_interval=2, enabled=job.is_scaled)
    send, losses = _ROUTES[job.route], []

    def step(features, tokens, labels, weight):
        loss = forward(features.to(device), send(tokens, device), send(labels, device))
        scaler.scale(loss * weight).backward()
        losses.append(loss.item() if job.reads_loss else loss.detach())
        if len(losses) % job.accumulated == 0:
            if job.is_clipped:
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            scaler.step(optimizer)
            scaler.update()
            schedule.step()
            optimizer.zero_grad(set_to_none=not job.keeps_gradients)

    for size, fault in zip(job.sizes, job.faults, strict=True):
        batch, weight = _batch(size, fault), 1e38 if job.is_scaled and fault == "overflow" else 1
        is_bad = fault in ("token", "label")
        with _must_raise() if is_bad else contextlib.nullcontext(), scope():
            step(*batch, weight)
    held = {
        "losses": losses,
        "weights and buffers": dict(model.state_dict()),
        "gradients": [each.grad for each in model.parameters()],
        "optimizer": optimizer.state_dict()["state"],
        "scaler": scaler.state_dict(),
        "schedule": (schedule.last_epoch, schedule.get_last_lr()),
    }
    return tree_map_only(torch.Tensor, torch.Tensor.cpu, held)
