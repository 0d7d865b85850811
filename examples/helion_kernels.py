"""Helion kernels on `tpu` tensors. It needs the `helion` extra.

python examples/helion_kernels.py
deferfuse check --target v6e examples/helion_kernels.py
"""

import helion
import helion.language as hl
import torch
from torch.testing import assert_close


@helion.kernel(backend="pallas", config=helion.Config(block_sizes=[128, 128, 128]))
def matmul_relu(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    rows, depth = left.size()
    columns = right.size(1)
    result = torch.empty([rows, columns], dtype=left.dtype, device=left.device)
    for row, column in hl.tile([rows, columns]):
        total = hl.zeros([row, column], dtype=torch.float32)
        for inner in hl.tile(depth):
            total = torch.addmm(total, left[row, inner], right[inner, column])
        result[row, column] = torch.relu(total).to(result.dtype)
    return result


@helion.kernel(backend="pallas", config=helion.Config(block_sizes=[128, 128]))
def add_scaled_(target: torch.Tensor, other: torch.Tensor, scale: float) -> None:
    for tile in hl.tile(target.size()):
        target[tile] = target[tile] + other[tile] * scale


def main():
    # Small whole numbers are exact at any precision.
    left, right, target = torch.randint(-3, 4, (3, 256, 256)).float()
    with torch.tpu.set_eager_mode(torch.tpu.EagerMode.DEFER_AND_FUSE):
        result = target.to("tpu")
        add_scaled_(result, matmul_relu(left.to("tpu"), right.to("tpu")), 0.5)
    assert_close(result.cpu(), target + (left @ right).relu() * 0.5)
    print("Helion's kernels match PyTorch.")


if __name__ == "__main__":
    main()
