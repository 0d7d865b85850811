"""Ops without a lowering: traced through a decomposition, or else run on the CPU."""

import itertools

import pytest
import torch

import deferfuse
from deferfuse.errors import FallbackWarning
from deferfuse.ops import registry
from deferfuse.ops.schemas import find_op
from tests.support import assert_matches_cpu

_library = torch.library.Library("planning_test", "FRAGMENT")
_numbers = itertools.count()


def custom_op(signature, kernel, tags=()):
    name = _library.define(f"op{next(_numbers)}{signature}", tags=tags)
    _library.impl(name, kernel, "CPU")
    return find_op(f"planning_test::{name}")


@pytest.fixture
def decomposed(monkeypatch):
    """Makes an op whose CPU kernel is also its decomposition."""

    def make(signature, function):
        op = custom_op(signature, function)
        monkeypatch.setitem(registry.DECOMPOSITIONS, op, function)
        return op

    return make


def ramp(device):
    return torch.arange(12.0).reshape(3, 4).to(device)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.t().reshape(-1).to(torch.float64).contiguous() + 1,
        lambda x: x * torch.tensor([1.0, 2.0, 3.0]) + torch.tensor(2).item(),
        lambda x: torch.ops.prims.add(x, torch.ops.prims.broadcast_in_dim(x[0], x.shape, [1])),
        lambda x: torch.add(x, 1, out=x.new_empty(0)),
        lambda x: x.new_empty(0).resize_(x.shape).copy_(x),
        lambda x: x.clone().t_().mul_(2).diagonal().clone(),
        lambda x: torch.nn.functional.linear(x, x, x[:, 0]),
        lambda x: torch.rot90(x) + torch.diag_embed(x[0]).sum(),
    ],
)
def test_what_a_decomposition_may_do(fused, decomposed, function):
    op = decomposed("(Tensor x) -> Tensor", function)
    assert_matches_cpu(lambda device: op(ramp(device)[:, 1:]))


def test_lists_and_writes(fused, decomposed):
    def function(target, sources):
        target[1:].add_(sources[0][0])
        return [target * 2, sources[1].sum(0)], target.max()

    op = decomposed("(Tensor(a!) target, Tensor[] sources) -> (Tensor[], Tensor)", function)

    def program(device):
        base, other = ramp(device), ramp(device)
        return [op(base[:, column], [other[row], other]) for row, column in ((0, 1), (2, 3))], base

    assert_matches_cpu(program)


def test_a_write_that_the_schema_hides_is_kept(fused, decomposed):
    op = decomposed("(Tensor x, Tensor count) -> Tensor", lambda x, count: x * count.add_(1))

    def program(device):
        count = torch.zeros(4).to(device)
        return op(ramp(device), count), count

    assert_matches_cpu(program)


def test_a_decompositions_numbers_are_never_stale(fused, decomposed):
    op = decomposed("(Tensor x, Scalar a, Tensor b) -> Tensor", lambda x, a, b: x * a + b)
    pairs = (4.5, 7.0), (5.5, 7.0), (5.5, 8.0)
    assert_matches_cpu(lambda device: [op(ramp(device), a, torch.tensor(b)) for a, b in pairs])


def test_a_decomposition_that_reads_a_value_falls_back(fused, decomposed):
    op = decomposed("(Tensor x) -> Tensor", lambda x: x + 1 if x.max() > 5 else x - 1)
    with pytest.warns(FallbackWarning, match="_local_scalar_dense"):
        assert torch.equal(op(ramp("tpu")).cpu(), ramp("cpu") + 1)


def test_a_fallback_is_counted_and_warned_of_once(mode):
    op = custom_op("(Tensor x) -> (Tensor, int)", lambda x: (x.t() * 2, x.stride(0)))
    with pytest.warns(FallbackWarning, match="test_planning_decompositions.py") as caught:
        for _ in range(2):
            result, stride = op(ramp("tpu")[1:, ::2])
    assert len(caught) == 1
    assert deferfuse.stats().fallbacks == {op._schema.name: 2}
    expected, _ = op(ramp("cpu")[1:, ::2])
    assert (result.device.type, result.stride(), stride) == ("tpu", expected.stride(), 4)
    assert torch.equal(result.cpu(), expected)


@pytest.mark.filterwarnings("ignore::deferfuse.errors.FallbackWarning")
def test_a_fallback_writes_through_views_and_resizes_out(fused):
    def kernel(target, alias, *, out):
        target.add_(100)
        return out.resize_(alias.shape).copy_(alias)

    op = custom_op("(Tensor(a!) target, Tensor alias, *, Tensor(b!) out) -> Tensor(b!)", kernel)

    def program(device):
        base, out = ramp(device), torch.empty(0, device=device)
        earlier = base + 1
        assert op(base[:, 1], base[1], out=out) is out
        return [each.cpu() for each in (base, out, earlier)]

    torch.testing.assert_close(program("tpu"), program("cpu"))


@pytest.mark.filterwarnings("ignore::deferfuse.errors.FallbackWarning")
def test_a_random_fallback_draws_from_the_devices_generator(fused):
    op = custom_op("(Tensor x) -> Tensor", torch.rand_like, [torch.Tag.nondeterministic_seeded])
    state = torch.get_rng_state()
    first, second = op(ramp("tpu")).cpu(), op(ramp("tpu")).cpu()
    assert torch.equal(torch.get_rng_state(), state)
    torch.manual_seed(0)
    assert torch.equal(op(ramp("tpu")).cpu(), first)
    assert not torch.equal(first, second)
