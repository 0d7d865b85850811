import pytest
import torch
from torch.nn import functional

from tests.support import assert_matches_cpu

pytestmark = pytest.mark.usefixtures("fused")


def test_joins_promote_and_pass_over_empty_vectors():
    def program(device):
        floats, integers = torch.randn(2, 3).to(device), torch.arange(6).view(2, 3).to(device)
        nothing = torch.empty(0, dtype=torch.float64).to(device)
        return torch.cat([nothing, floats, integers], 1), torch.stack([integers, floats > 0], -1)

    assert_matches_cpu(program)


@pytest.mark.parametrize("size", [4, 40])
def test_channels_last_gets_the_strides_that_the_cpu_gives(size):
    def program(device):
        images = torch.randn(2, 8, size, size).to(device, memory_format=torch.channels_last)
        return (
            torch.cat([images, images], 1),
            images.flip(1, 3),
            images.roll((1, -2), (2, 3)),
            images.mean((2, 3), keepdim=True),
            functional.pixel_shuffle(images, 2),
            functional.pixel_unshuffle(images, 2),
            functional.channel_shuffle(images, 4),
            [functional.pad(images, (1, 2, 0, 1), mode) for mode in ("constant", "reflect")],
        )

    assert_matches_cpu(program)


@pytest.mark.parametrize("kind", ["constant", "reflect", "replicate"])
def test_padding_that_crops_one_side(kind):
    def program(device):
        images = torch.randn(1, 2, 5, 5).to(device).requires_grad_()
        padded = functional.pad(images, (-3, 4, 2, -1), kind)
        return padded, torch.autograd.grad(padded, images, torch.randn(padded.shape).to(device))

    assert_matches_cpu(program)


def test_gradients_of_windows_that_overlap_or_leave_gaps():
    def program(device):
        signal = torch.randn(2, 11, 3).to(device).requires_grad_()
        windows = [signal.unfold(1, size, step) for size, step in ((4, 1), (3, 3), (2, 4), (1, 20))]
        return [
            torch.autograd.grad(each, signal, torch.randn(each.shape).to(device))
            for each in windows
        ]

    assert_matches_cpu(program)


def test_triangles_beyond_the_matrix():
    def program(device):
        matrices = torch.randn(2, 3, 4).to(device)
        return [(matrices.tril(each), matrices.triu(each)) for each in (-(2**40), -3, 4, 2**40)]

    assert_matches_cpu(program)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.complex64])
def test_gradients_of_single_steps_of_a_long_sequence(dtype):
    def program(device):
        sequence = torch.randn(4, 400, 3, dtype=dtype).to(device).requires_grad_()
        steps = [sequence[:, step] for step in (0, 301, 302, -7, 301)]
        return torch.autograd.grad(steps, sequence, [each.detach() for each in steps])

    assert_matches_cpu(program)
