"""What is read at many places is stored, so that fusing does not multiply the work."""

import pytest
import torch

import deferfuse
from bench.fusion import STEPS, advance
from deferfuse.backends.pjrt import client
from tests.support import assert_matches_cpu

pytestmark = pytest.mark.usefixtures("fused")


def fields(device):
    return torch.rand(16, 16).to(device), (0.2 * torch.rand(16, 16)).to(device)


def stored_in(program, monkeypatch):
    stored = []
    monkeypatch.setattr(
        type(client.backend()), "computed_once", lambda _, each: stored.append(each) or each
    )
    deferfuse.stablehlo(program())
    return len(stored)


@pytest.mark.parametrize("name", STEPS)
def test_the_values_are_the_cpus(name):
    assert_matches_cpu(lambda device: advance(name, fields(device), 3))


@pytest.mark.parametrize("name", ["roll", "pad", "cat", "pools", "resizes"])
def test_both_fields_of_a_stencil_are_stored_at_each_step(name, monkeypatch):
    assert stored_in(lambda: advance(name, fields("tpu"), 3), monkeypatch) >= 4


@pytest.mark.parametrize("cell", [torch.nn.GRUCell(8, 8), lambda x, h: h * 0.5 + x])
def test_a_recurrence_is_not_computed_again_from_its_start(cell, monkeypatch):
    def states(rounds):
        state, xs = torch.zeros(4, 8, device="tpu"), torch.randn(rounds, 4, 8).to("tpu")
        step = cell.to("tpu") if isinstance(cell, torch.nn.Module) else cell
        with torch.no_grad():
            return torch.stack([(state := step(x, state)) @ state.T for x in xs])

    assert stored_in(lambda: states(40), monkeypatch) >= 8


def test_a_chain_that_stays_in_place_is_one_kernel(monkeypatch):
    def chain():
        u, v = fields("tpu")
        for _ in range(6):
            u, v = u * v + u, (v - u).tanh()
        return torch.cat(u.chunk(2)[::-1]) + v

    assert stored_in(chain, monkeypatch) == 0
