"""Programs with no model."""

import random

import torch
from torch.nn import functional
from torchmetrics.functional import kendall_rank_corrcoef


def kendall(run):
    """Kendall's tau of 1,500 points, which compares each with the slice that follows it."""
    for _ in range(run.steps):
        truth = torch.randn(1500)
        guesses = truth + torch.randn(1500)
        run.report(kendall_rank_corrcoef(guesses.to(run.device), truth.to(run.device)).item())


def fields(run):
    """Two coupled fields that react and spread."""

    def spread(field):
        neighbours = field.roll(1, 0) + field.roll(-1, 0) + field.roll(1, 1) + field.roll(-1, 1)
        return neighbours - 4 * field

    u, v = torch.rand(256, 256).to(run.device), (0.2 * torch.rand(256, 256)).to(run.device)
    for _ in range(run.steps):
        for _ in range(100):
            meeting = u * v * v
            u = u + 0.16 * spread(u) - meeting + 0.035 * (1 - u)
            v = v + 0.08 * spread(v) + meeting - 0.095 * v
        run.report(u.mean().item())


def strided(run):
    """One matrix is subsampled with random starts and strides, ten times a step."""
    matrix, chance = torch.rand(224, 224).to(run.device), random.Random(0)

    def some():
        return slice(chance.randint(0, 7), None, chance.randint(1, 8))

    for _ in range(run.steps):
        run.report(sum(matrix[some(), some()].mean().item() for _ in range(10)))


def clips(run):
    """Audio of any length is filtered through its spectrum."""
    window, chance = torch.hann_window(512).to(run.device), random.Random(0)
    for _ in range(run.steps):
        clip = torch.randn(2, chance.randint(32000, 160000)).to(run.device)
        spectrum = torch.stft(clip, 512, 128, window=window, return_complex=True)
        filtered = torch.istft(spectrum * spectrum.abs().sigmoid(), 512, 128, window=window)
        run.report(filtered.square().mean().item())


def annealing(run):
    """Float arguments that change at every step."""
    for step in range(run.steps):
        number, rows = 0.11 + step / 1000, torch.rand(8, 4, 256, 64).to(run.device)
        attended = functional.scaled_dot_product_attention(rows, rows, rows, scale=number)
        normal = functional.layer_norm(attended, (64,), eps=number)
        loss = functional.huber_loss(normal, rows, delta=number) + normal.norm(p=2 + number)
        run.report(loss.item())
