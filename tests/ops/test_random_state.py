"""What a seed promises: the same numbers in every mode, at every cut and in every release."""

import copy
import pickle
import struct

import numpy as np
import pytest
import torch
from jax.extend.random import threefry_2x32
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import deferfuse
from deferfuse.ops.random import random_bits
from tests.conftest import MODES


def draw(**keywords):
    return torch.rand(32, device="tpu", **keywords).tolist()


def test_the_generator_is_threefry():
    words = np.random.default_rng(0).integers(0, 2**32, (4, 8), dtype=np.uint32)
    key, counter = words[:2, 0], words[2:]
    own = random_bits.threefry(tuple(key), tuple(counter), rounds=20)
    np.testing.assert_array_equal(np.stack(own), threefry_2x32(key, counter))


def test_what_a_seed_yields(fused):
    """Users keep seeds in order to repeat experiments, so these numbers must never change."""
    torch.manual_seed(2**40 + 7)
    uniform, normal = torch.rand(3, device="tpu"), torch.randn(3, device="tpu")
    integers, order = torch.randint(1000, (3,), device="tpu"), torch.randperm(6, device="tpu")
    kept = functional.dropout(torch.ones(8, device="tpu"), 0.5)
    assert (uniform * 2**24).tolist() == [12098579, 3832107, 10875984]
    assert normal.tolist() == pytest.approx([-0.088445, -0.719708, -0.200007], abs=1e-5)
    assert integers.tolist() == [657, 170, 90]
    assert order.tolist() == [0, 5, 3, 1, 4, 2]
    assert kept.tolist() == [2, 2, 0, 0, 2, 2, 0, 2]


def test_the_state_is_the_seed_and_the_count_of_draws():
    generator = torch.Generator("tpu").manual_seed(2**63 + 5)
    for _ in range(3):
        draw(generator=generator)
    state = generator.get_state()
    assert (state.dtype, state.device.type) == (torch.uint8, "cpu")
    assert bytes(state.tolist()) == struct.pack("<QQ", 2**63 + 5, 3)


def test_every_word_of_the_state_counts():
    def draw_from(seed, count):
        state = torch.tensor(list(struct.pack("<QQ", seed, count)), dtype=torch.uint8)
        return draw(generator=torch.Generator("tpu").set_state(state))

    states = [(0, 0), (1, 0), (2**32, 0), (0, 1), (0, 2**32)]
    numbers = [number for state in states for number in draw_from(*state)]
    assert len(set(numbers)) == len(numbers)


def test_a_state_of_another_size_is_refused():
    with pytest.raises(RuntimeError, match="16"):
        torch.Generator("tpu").set_state(torch.get_rng_state())


def test_manual_seed_repeats_and_leaves_the_cpu_alone(mode):
    torch.manual_seed(3)
    cpu_state = torch.get_rng_state()
    first, second = draw(), draw()
    assert torch.equal(torch.get_rng_state(), cpu_state)
    torch.manual_seed(3)
    assert draw() == first != second


def test_a_generator_is_independent_of_the_default_one(mode):
    generator = torch.Generator("tpu").manual_seed(0)
    own = draw(generator=generator)
    assert draw() == own
    assert draw(generator=generator) == draw() != own


def test_a_cpu_generator_is_refused():
    with pytest.raises(RuntimeError, match="device type for generator"):
        draw(generator=torch.Generator())


def test_a_saved_state_replays_draws_that_are_still_pending(fused):
    state = torch.tpu.get_rng_state()
    first = torch.rand(32, device="tpu")
    torch.tpu.set_rng_state(state)
    with torch.random.fork_rng(device_type="tpu"):
        inside = torch.rand(32, device="tpu")
    assert torch.rand(32, device="tpu").tolist() == inside.tolist() == first.tolist()


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each))]
)
def test_a_copied_generator_goes_on_from_the_same_place(duplicate):
    generator = torch.Generator("tpu").manual_seed(9)
    draw(generator=generator)
    assert draw(generator=duplicate(generator)) == draw(generator=generator)


def test_the_numbers_are_the_same_in_every_mode_and_at_every_cut():
    def run(mode, cut=None):
        torch.manual_seed(5)
        ones = torch.ones(32).to("tpu")
        steps = [
            lambda: torch.rand(32, device="tpu"),
            lambda: torch.randn_like(ones),
            lambda: functional.dropout(ones, 0.3),
            lambda: torch.randint(100, (32,), device="tpu"),
        ]
        with torch.tpu.set_eager_mode(MODES[mode]):
            results = []
            for index, step in enumerate(steps):
                results.append(step())
                if index == cut:
                    results[-1].cpu()
            return [each.tolist() for each in results]

    expected = run("strict")
    assert run("debug") == expected
    for cut in (None, 0, 2):
        assert run("fused", cut) == expected


def test_a_draw_that_nobody_reads_still_counts(fused):
    draw()
    second = draw()
    torch.manual_seed(0)
    torch.rand(32, device="tpu")
    assert draw() == second


def test_a_draw_depends_on_the_shape_and_not_on_the_strides(fused):
    targets = [
        torch.empty(4, 8, device="tpu"),
        torch.empty(8, 4, device="tpu").t(),
        torch.zeros(6, 16, device="tpu")[1:5, ::2],
    ]
    for target in targets:
        torch.manual_seed(1)
        target.uniform_()
    assert targets[0].tolist() == targets[1].tolist() == targets[2].tolist()


def test_draws_neither_cut_nor_recompile(fused):
    ones = torch.ones(16).to("tpu")

    def step(number):
        total = functional.dropout(ones, number) + torch.empty_like(ones).normal_(number, number)
        total += torch.empty_like(ones).uniform_(-number, number)
        total += torch.empty_like(ones).bernoulli_(number)
        return (total + torch.randint_like(ones, int(100 * number))).tolist()

    results = [step(0.1)]
    deferfuse.reset_stats()
    for seed, number in enumerate((0.2, 0.3, 0.7)):
        torch.manual_seed(seed)
        results.append(step(number))
    assert (deferfuse.stats().launches, deferfuse.stats().compiles) == (3, 0)
    assert len(set(map(tuple, results))) == 4


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_draws_the_same_masks_again(mode, reentrant):
    block = nn.Sequential(nn.Dropout(0.3), nn.Tanh(), nn.Dropout(0.3))

    def run(call):
        torch.manual_seed(2)
        source = torch.linspace(0.1, 1, 32).to("tpu").requires_grad_()
        output = call(source)
        output.backward(torch.ones(32).to("tpu"))
        return output, source.grad, torch.rand(32, device="tpu")

    recomputed = run(lambda source: checkpoint(block, source, use_reentrant=reentrant))
    torch.testing.assert_close(recomputed, run(block))
