import gc

import pytest
import torch

import deferfuse
from deferfuse.runtime.recipe_cache import RecipeCache
from deferfuse.runtime.runtime import runtime
from tests.support import assert_matches_cpu, on_device


def chain(x, scale=2.0):
    return ((x * scale + 1).tanh() - x).abs()


def test_a_chain_is_one_launch_when_fused(fused):
    x = on_device(4, 4)
    y = chain(x)
    assert (deferfuse.stats().pending_ops, deferfuse.stats().launches) == (5, 0)
    torch.testing.assert_close(y.cpu(), chain(x.cpu()))
    stats = deferfuse.stats()
    assert (stats.recorded_ops, stats.pending_ops, stats.launches) == (5, 0, 1)
    assert stats.materializations == {"read": 1}


def test_strict_mode_launches_each_op():
    chain(on_device(4, 4))
    assert (deferfuse.stats().pending_ops, deferfuse.stats().launches) == (0, 5)


def test_views_are_not_recorded(mode):
    on_device(4, 6).t()[1:].unsqueeze(0).expand(2, 5, 4).diagonal().detach()
    assert deferfuse.stats().recorded_ops == 0


@pytest.mark.parametrize(
    "read",
    [torch.Tensor.cpu, torch.Tensor.item, torch.Tensor.tolist, repr, bool, float, "{:.2f}".format],
)
def test_each_kind_of_read_materializes(fused, read):
    total = (on_device(3) * 2).sum()
    read(total)
    assert (deferfuse.stats().pending_ops, deferfuse.stats().launches) == (0, 1)


def test_synchronize_materializes(fused):
    kept = on_device(3) * 2
    torch.accelerator.synchronize()
    assert deferfuse.stats().materializations == {"synchronize": 1}
    assert kept.cpu().shape == (3,)


def test_reading_a_ready_value_cuts_nothing(fused):
    ready = on_device(3)
    pending = ready * 2
    ready.cpu()
    assert deferfuse.stats().pending_ops == 1
    torch.testing.assert_close(pending.cpu(), ready.cpu() * 2)


def test_a_discarded_result_is_never_compiled(fused):
    x = on_device(5, 3)
    (x + 1).cpu()
    deferfuse.reset_stats()
    x.sin().cos()
    y = x + 1
    assert "sine" not in deferfuse.stablehlo()
    y.cpu()
    assert (deferfuse.stats().eliminated_ops, deferfuse.stats().compiles) == (2, 0)


@pytest.mark.parametrize("size", [3, 70])
def test_planning_keeps_no_tensor_alive(fused, size):
    gc.disable()
    try:
        x = on_device(size, size + 17).double()
        # Lowered, with a retried trial, foreach, and decomposed.
        torch._foreach_add([x.sin() @ x.T, x.long() % 99], 1)
        torch.heaviside(x.cos(), x).diag_embed()
        del x
        torch.tpu.synchronize()
    finally:
        gc.enable()
    assert deferfuse.stats().launches == 0


def test_a_region_with_nothing_live_launches_nothing(fused):
    on_device(3).sin()
    torch.tpu.synchronize()
    assert (deferfuse.stats().eliminated_ops, deferfuse.stats().launches) == (1, 0)


def test_no_op_is_computed_twice(fused):
    shared = on_device(3).sin()
    first, second = shared + 1, shared + 2
    first.cpu()
    assert deferfuse.stablehlo(second, shared) == ""
    assert "sine" not in deferfuse.stablehlo(shared * 3)


def test_stablehlo_runs_nothing_and_shows_only_what_is_asked_for(fused):
    x = on_device(3)
    wanted, other = x.tanh(), x.exp()
    text = deferfuse.stablehlo(wanted)
    assert "stablehlo.tanh" in text and "exponential" not in text
    assert (deferfuse.stats().pending_ops, deferfuse.stats().compiles) == (2, 0)
    torch.testing.assert_close(other.cpu(), x.cpu().exp())


def test_changing_a_number_compiles_nothing(mode):
    x = on_device(4, 4)
    chain(x).cpu()
    deferfuse.reset_stats()
    for scale in (3.0, 1.0, 0.0, -1e30, 7, True, torch.tensor(0.25)):
        torch.testing.assert_close(chain(x, scale).cpu(), chain(x.cpu(), scale))
    assert deferfuse.stats().compiles == 0


def test_a_host_number_is_copied_when_the_op_is_called(fused):
    scale = torch.tensor(2.0)
    y = torch.ones(2).to("tpu") * scale
    scale.fill_(5.0)
    assert y.tolist() == [2.0, 2.0]


def buffer_address(tensor):
    from deferfuse.frontends.device.tape import value_of

    torch.tpu.synchronize()
    return runtime._values.buffers[value_of(tensor)].unsafe_buffer_pointer()


def test_an_update_in_place_reuses_its_own_buffer(mode):
    first, second = on_device(64, 64), on_device(64, 64)
    addresses = buffer_address(first), buffer_address(second)
    second.view(-1).mul_(2)
    first[3:].add_(second[3:])
    assert (buffer_address(first), buffer_address(second)) == addresses


def test_an_input_that_is_still_reachable_is_not_donated(fused):
    x = on_device(8)
    expected = x.cpu()
    y = x + 1
    assert y.cpu().shape == (8,)
    torch.testing.assert_close(x.cpu(), expected)


def test_buffers_are_freed_with_their_tensors(mode):
    gc.collect()
    torch.tpu.synchronize()
    before = len(runtime._values.buffers)
    for _ in range(20):
        chain(on_device(4, 4)).cpu()
    torch.tpu.synchronize()
    assert len(runtime._values.buffers) == before


def test_a_cache_hit_analyzes_nothing(fused, monkeypatch):
    x = on_device(4, 4)
    chain(x).cpu()
    monkeypatch.delattr("deferfuse.runtime.recipe_cache.decode")
    monkeypatch.delattr("deferfuse.record.route.Call")
    torch.testing.assert_close(chain(x).cpu(), chain(x.cpu()))


def test_flickering_liveness_stops_compiling(fused, monkeypatch):
    monkeypatch.setattr(runtime._scheduler, "recipes", RecipeCache())
    x = on_device(7)
    for pattern in range(1, 64):
        results = [x * index for index in range(6)]
        kept = {index: each for index, each in enumerate(results) if pattern >> index & 1}
        del results
        for index in kept:
            torch.testing.assert_close(kept[index].cpu(), x.cpu() * index)
    assert deferfuse.stats().compiles <= 10


@pytest.mark.long
def test_thousands_of_dependent_ops_need_no_recursion(fused):
    def program(device):
        state = torch.arange(3).to(device)
        for step in range(1500):
            state = (state * 7 + step) & 1023
        return state

    assert_matches_cpu(program)


def test_programs_that_differ_only_in_wiring_stay_apart(mode):
    def program(device):
        inputs = [torch.randn(4).to(device) for _ in range(3)]
        orders = [(0, 1, 2), (1, 2, 0), (2, 2, 0), (0, 1, 1)]
        return [(inputs[a] * inputs[b] - inputs[c]).cpu() for a, b, c in orders]

    assert_matches_cpu(program)


def test_tensors_made_from_one_number_are_independent(mode):
    def program(device):
        pairs = [[torch.tensor(5, device=device) for _ in range(2)] for _ in range(2)]
        return [(first.add_(1).item(), second.item()) for first, second in pairs]

    assert_matches_cpu(program)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_fusing_rounds_as_op_by_op_does(mode, dtype):
    def program(device):
        x = (1 + torch.arange(6) / 2**13).to(device)
        narrow = x.to(dtype)
        return x - narrow.float(), (narrow + 256) - 256, narrow * torch.tensor(0.5).to(device)

    assert_matches_cpu(program, rtol=0, atol=0)


@pytest.mark.parametrize("drops", [True, False])
def test_gradients_that_are_dropped_after_the_step_are_no_results(fused, drops):
    weight = torch.nn.Parameter(torch.ones(2**18).to("tpu"))
    optimizer = torch.optim.SGD([weight], lr=0.25)
    torch.tpu.synchronize()
    torch.tpu.reset_peak_memory_stats()
    others = torch.tpu.memory_allocated() - weight.nbytes
    weight.square().sum().backward()
    optimizer.step()
    if drops:
        optimizer.zero_grad()
    assert weight[0].item() == 0.5
    assert (torch.tpu.max_memory_allocated() - others < 1.5 * weight.nbytes) == drops
