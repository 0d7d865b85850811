"""Attention's peak HBM at length 4,096, with and without the Pallas kernel.

The figures are the TPU compiler's estimates, and need no chip: `python -m bench.attention_memory`.
"""

import argparse
import contextlib
from unittest import mock

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import deferfuse
from bench import report
from bench.targets import Verdict

SHAPE = (1, 16, 4096, 128)  # batch, heads, length, features

WAYS = {
    "Pallas kernel": contextlib.nullcontext,
    "Plain lowering": lambda: mock.patch(
        "deferfuse.ops.nn.attention._suits_kernel", lambda *_: False
    ),
    "PyTorch's `SDPBackend.MATH`": lambda: sdpa_kernel(SDPBackend.MATH),
}


def peak_bytes(target: str, way: str, causal: bool) -> int:
    """Of the forward and the backward pass together, with their arguments and results."""
    *leaves, slope = (torch.zeros(SHAPE, dtype=torch.bfloat16).to("tpu") for _ in range(4))
    padding = None if causal else torch.ones(SHAPE[0], 1, 1, SHAPE[2], dtype=torch.bool).to("tpu")
    with WAYS[way](), torch.tpu.set_eager_mode(torch.tpu.EagerMode.DEFER_AND_FUSE):
        leaves = [each.requires_grad_() for each in leaves]
        output = scaled_dot_product_attention(*leaves, padding, is_causal=causal)
        gradients = torch.autograd.grad(output, leaves, slope)
        return deferfuse.compile_for(target, output, *gradients).peak_hbm_bytes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", default="v6e")
    parser.add_argument("--all", action="store_true", help="add a causal mask and the MATH backend")
    arguments = parser.parse_args()
    target, ways = arguments.target, list(WAYS) if arguments.all else list(WAYS)[:2]
    # The plain lowering of the causal call alone takes over a minute to compile.
    masks = {"Padding mask": False, **({"Causal": True} if arguments.all else {})}
    peaks = {way: [peak_bytes(target, way, causal) for causal in masks.values()] for way in ways}
    print(f"Estimated peak HBM on {target}, forward and backward, for bfloat16 {SHAPE}\n")
    print(report.heading(("Attention", *masks)))
    for way, sizes in peaks.items():
        print(report.row([way, *(f"{size / 2**20:,.0f} MiB" for size in sizes)]))
    pairs = zip(masks, peaks["Plain lowering"], peaks["Pallas kernel"], strict=True)
    verdicts = [
        Verdict(
            f"{mask}: the plain lowering's peak against the kernel's", plain / kernel, at_least=2
        )
        for mask, plain, kernel in pairs
    ]
    print("\n" + report.verdict_table(verdicts))


if __name__ == "__main__":
    main()
