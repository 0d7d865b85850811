"""A sampler from diffusers."""

import random

import diffusers
import torch


@torch.no_grad()
def sampler(run):
    """Each image takes another count of steps."""
    blocks = {
        "down_block_types": ("DownBlock2D", "AttnDownBlock2D"),
        "up_block_types": ("AttnUpBlock2D", "UpBlock2D"),
    }
    model = diffusers.UNet2DModel(16, block_out_channels=(32, 64), layers_per_block=1, **blocks)
    # At full size its random output makes sampling chaotic, and two CPU kernels part ways too.
    model.conv_out.weight.mul_(0.1)
    model.to(run.device).eval()
    scheduler, chance = diffusers.DDIMScheduler(), random.Random(0)
    for _ in range(run.steps):
        image = torch.randn(2, 3, 16, 16).to(run.device)
        scheduler.set_timesteps(chance.randint(6, 24))
        for time in scheduler.timesteps:
            image = scheduler.step(model(image, time).sample, time, image).prev_sample
        run.report(image.abs().mean().item())
