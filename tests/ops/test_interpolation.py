from functools import partial

import pytest
import torch
from torch.nn import functional

from tests.ops.layers import assert_layer_matches_cpu, whole_numbers
from tests.support import assert_matches_cpu

pytestmark = pytest.mark.usefixtures("fused")


@pytest.mark.parametrize(
    "options",
    [
        {"mode": "nearest", "scale_factor": 2},
        {"mode": "nearest", "scale_factor": (1.01, 0.7)},
        {"mode": "nearest-exact", "size": (23, 130)},
        {"mode": "bilinear", "size": (50, 131)},
        {"mode": "bicubic", "scale_factor": (0.6, 1.3)},
        {"mode": "bicubic", "size": (9, 100), "antialias": True},
    ],
    ids=str,
)
def test_large_image(options):
    assert_layer_matches_cpu(partial(functional.interpolate, **options), torch.rand(1, 2, 37, 90))


@pytest.mark.parametrize(("method", "antialias"), [("bilinear", True), ("bicubic", False)])
def test_bytes_round_as_on_the_cpu(method, antialias):
    image = torch.randint(256, (1, 3, 20, 17), dtype=torch.uint8)
    resize = partial(functional.interpolate, size=(9, 30), mode=method, antialias=antialias)
    assert_matches_cpu(lambda device: resize(image.to(device)))


@pytest.mark.parametrize("padding", ["zeros", "reflection"])
def test_grid_points_on_and_beyond_the_edges(padding):
    sample = partial(functional.grid_sample, padding_mode=padding, align_corners=True)
    assert_layer_matches_cpu(sample, whole_numbers(2, 3, 5, 9), whole_numbers(2, 4, 6, 2) / 2)


def test_affine_grid():
    grid = partial(functional.affine_grid, size=[2, 1, 3, 5], align_corners=False)
    assert_layer_matches_cpu(grid, torch.randn(2, 2, 3))
