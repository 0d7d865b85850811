"""Seeded random programs of views and writes must give the CPU's values and strides."""

import random

import pytest
import torch

import deferfuse
from tests.conftest import MODES
from tests.support import assert_matches_cpu, on_device

# Integers, so that any bits that a reinterpretation makes are exact and compare equal.
DTYPES = (torch.int32, torch.int16, torch.int64, torch.uint8)


def random_view(x, rng):
    axis, other = rng.randrange(x.dim()), rng.randrange(x.dim())
    size = x.size(axis)
    start = rng.randrange(max(size, 1))

    def strided():
        sizes = [rng.randint(1, 3) for _ in range(rng.randint(1, 3))]
        return x.as_strided(sizes, [rng.randint(0, 7) for _ in sizes], rng.randint(0, 5))

    return rng.choice(
        [
            lambda: x.transpose(axis, other),
            lambda: x[(slice(None),) * axis + (slice(start, None, rng.randint(1, 3)),)],
            lambda: x.narrow(axis, start, rng.randint(0, size - start)),
            lambda: x.select(axis, start),
            lambda: x.unsqueeze(axis).expand(*x.shape[:axis], 2, *x.shape[axis:]),
            lambda: x.diagonal(rng.randint(-1, 1), axis, other),
            lambda: x.unfold(axis, 2, rng.randint(1, 3)),
            lambda: x.reshape(rng.choice([(-1,), (2, -1), (-1, 3)])),
            lambda: x.view(rng.choice(DTYPES)),
            strided,
        ]
    )()


def overlaps(x):
    positions = torch.arange(4096).as_strided(x.shape, x.stride())
    return positions.unique().numel() < x.numel()


def grow(x, rng):
    """What a resize adds is undefined, so it is filled at once."""
    old_bytes = x.untyped_storage().nbytes()
    x.resize_(rng.randint(1, 9), rng.randint(1, 9))
    x.new_empty(0, dtype=torch.uint8).set_(x.untyped_storage())[old_bytes:].fill_(7)


def act(tensors, device, rng, may_switch_modes):
    x, y = rng.choice(tensors), rng.choice(tensors)
    number, action = rng.randint(1, 9), rng.random()
    if action < 0.4:
        tensors.append(torch.atleast_1d(random_view(x, rng)))
    elif action < 0.65 and not overlaps(x):
        data = torch.arange(x.numel()).reshape(x.shape)
        rng.choice(
            [
                lambda: x.add_(number),
                lambda: x.fill_(number),
                lambda: x.copy_(data),
                lambda: x.mul_(data.to(device, x.dtype)),
                lambda: torch.add(x.flip(0), y.sum().to(x.dtype), out=x),
            ]
        )()
    elif action < 0.75:
        tensors.append(rng.choice([x.clone, x.contiguous, lambda: x * number])())
    elif action < 0.79:
        grow(x, rng)
    elif action < 0.83:
        x.set_(y)
    elif action < 0.89:
        return x.tolist()
    elif action < 0.96 and len(tensors) > 2:
        del tensors[rng.randrange(len(tensors))]
    elif (mode := rng.choice([*MODES, "fused", "fused"])) and may_switch_modes:
        torch.tpu.set_eager_mode(MODES[mode])
    return None


def run_program(seed, device, may_switch_modes=True):
    rng, reads = random.Random(seed), []
    tensors = [torch.arange(48, dtype=torch.int32).reshape(2, 4, 6).to(device) + 1]
    for _ in range(40):
        try:
            reads.append(act(tensors, device, rng, may_switch_modes))
        except (RuntimeError, IndexError) as error:
            reads.append(type(error).__name__)
    return (
        tensors,
        reads,
        [(each.stride(), each.storage_offset()) for each in tensors if each.numel() > 1],
    )


@pytest.mark.parametrize("seed", range(40))
def test_on_the_device(fused, seed):
    assert_matches_cpu(lambda device: run_program(seed, device))


@pytest.mark.parametrize("seed", range(100, 120))
def test_in_a_block(seed):
    in_block = deferfuse.defer_and_fuse()(run_program)
    assert_matches_cpu(
        lambda device: (in_block if device == "tpu" else run_program)(seed, "cpu", False)
    )


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x.permute(2, 0, 1),
        lambda x: x[1:, ::2, 3],
        lambda x: x[:, 1:4].transpose(0, 2)[::3],
        lambda x: x.diagonal(1, 0, 2),
        lambda x: x.view(-1)[7:67].view(6, 10)[:, 2:9],
        lambda x: x.chunk(3, -1)[1].unflatten(-1, (1, 3)),
        lambda x: x.unfold(1, 2, 2),
        lambda x: x.view(torch.int32)[2],
    ],
)
def test_ordinary_views_need_no_gather_or_scatter(fused, view):
    x = on_device(4, 5, 7)
    view(x).mul_(2)
    text = deferfuse.stablehlo(x)
    assert "stablehlo.multiply" in text and "gather" not in text and "scatter" not in text


def test_expanded_and_overlapping_views_are_read_with_no_gather(fused):
    x = on_device(4, 9)
    text = deferfuse.stablehlo(x[:, None, 2:].expand(4, 3, 7) + 1, x.unfold(1, 4, 1) + 1)
    assert "stablehlo.add" in text and "gather" not in text


def test_floats_complex_numbers_and_bytes_share_a_storage(mode):
    def program(device):
        x = torch.randn(3, 4).to(device)
        torch.view_as_complex(x.view(3, 2, 2)).conj()[1].mul_(2j)
        x.view(torch.uint8)[2, 3::4] ^= 128
        return x, x.view(torch.int64) + 0, torch.view_as_complex(x.view(6, 2)).conj().imag + 0

    assert_matches_cpu(program)


def test_a_pending_read_sees_the_value_before_a_write(mode):
    def program(device):
        base = torch.randn(3, 4).to(device)
        wide = base[1].expand(2, 4)
        before = wide * 2
        base.t()[1:, 1].add_(5)
        return base, before, wide + 0

    assert_matches_cpu(program)


def test_a_write_never_reads_its_own_output(fused):
    def program(device):
        x = torch.arange(48).to(device) + 1
        x.view(12, 2, 2)[:4] = 2
        rows = x.view(12, 4)[:4]
        rows.copy_(rows.flip(0) + rows.sum())
        x.view(6, 2, 4)[:2, :, 1].mul_(3)
        x.view(12, 4)[1:] = x.view(12, 4)[:-1].clone()
        return x

    assert_matches_cpu(program)


def test_a_storage_can_be_freed_and_given_back(mode):
    x = on_device(2, 3)
    x.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="storage"):
        x + 1
    x.untyped_storage().resize_(24)
    assert x.fill_(2).sum().item() == 12
