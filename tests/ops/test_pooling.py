import math
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional

from tests.ops.layers import assert_layer_matches_cpu, whole_numbers

pytestmark = pytest.mark.usefixtures("fused")

POOLS = {
    "overlapping": nn.MaxPool2d(3, 2, 1, return_indices=True),
    "tiled": nn.MaxPool2d(2, return_indices=True),
    "dilated": nn.MaxPool2d(2, 3, 1, 2, return_indices=True, ceil_mode=True),
    "wide": nn.MaxPool2d(7, 1, 3, return_indices=True),
    "adaptive max": nn.AdaptiveMaxPool2d((4, 30), return_indices=True),
    "average": nn.AvgPool2d(3, 2, 1, ceil_mode=True, count_include_pad=False),
    "adaptive average": nn.AdaptiveAvgPool2d((2, 7)),
}


@pytest.mark.parametrize("name", POOLS)
def test_large_image_with_ties_nans_and_infinities(name):
    image = whole_numbers(2, 5, 22, 21)
    image[0, 0, 3:5, 3:5], image[0, 1], image[1, 0, 5, 5] = math.nan, -math.inf, math.inf
    assert_layer_matches_cpu(POOLS[name], image)


def test_channels_last_is_kept():
    image = whole_numbers(2, 5, 22, 21).to(memory_format=torch.channels_last)
    assert_layer_matches_cpu(nn.Sequential(nn.MaxPool2d(2), nn.AvgPool2d(2)), image)


def test_fractional_windows_follow_the_samples():
    samples = torch.rand(2, 3, 2)

    def pool(image):
        given = samples.to(image.device)
        return functional.fractional_max_pool2d(image, 2, (5, 7), None, True, given)

    assert_layer_matches_cpu(pool, whole_numbers(2, 3, 12, 13))


def test_unpooling_to_an_index_out_of_range_raises():
    unpool = partial(functional.max_unpool2d, kernel_size=2)
    with pytest.raises(RuntimeError, match="max_unpool2d"):
        unpool(torch.ones(1, 1, 1).to("tpu"), torch.tensor([[[4]]]).to("tpu")).cpu()
