"""When sizes are padded, and when they get their exact executables."""

import random
from itertools import islice, repeat, tee
from unittest import mock

import pytest
import torch

import deferfuse
from deferfuse.backends.pjrt import buffers, client
from deferfuse.backends.pjrt.compiler import Executable
from deferfuse.runtime.journal import journal
from deferfuse.runtime.runtime import runtime
from deferfuse.shapes import refitting
from deferfuse.shapes.padded import tracing
from tests.support import assert_matches_cpu, declare, on_device, run_python, this_line


@pytest.fixture(autouse=True)
def fixed_rates(monkeypatch):
    """The counts here follow from estimated seconds."""
    rates = {"compile_seconds": (0.05, 0.004, 0), "byte_rate": 2e10, "op_seconds": 2e-7}
    for name, rate in rates.items():
        monkeypatch.setattr(client.planning_backend(), name, rate)


def compiles(function, sizes):
    """How many compiles each size needed."""
    counts = []
    for size in sizes:
        before = deferfuse.stats().compiles
        x = torch.randn(size)
        torch.testing.assert_close(function(x.to("tpu")).cpu(), function(x))
        counts.append(deferfuse.stats().compiles - before)
    return counts


def test_bounds_grow_geometrically(fused):
    counts = compiles(lambda x: (x.cos() * 2).mean(), range(9, 300, 2))
    assert [*map(bool, counts[:4])] == [True, True, True, False]
    # An accelerator also compiles a helper, unless an earlier test has.
    bounds = [each.program.bounds and each.program.bounds.highest for each in journal.builds]
    assert bounds == [None, None, (32,), (64,), (128,), (256,), (512,)]


def test_strict_mode_pads_too_and_later_ops_follow():
    with torch.tpu.set_eager_mode(torch.tpu.EagerMode.DEFER_NEVER):
        counts = compiles(lambda x: x.erf().cumsum(0).amax(), range(33, 63))
    assert sum(counts[:6]) <= 18 and not any(counts[6:])


def test_the_layers_of_a_fixed_model_stay_exact():
    with torch.tpu.set_eager_mode(torch.tpu.EagerMode.DEFER_NEVER):
        compiles(torch.erfc, [16, 32, 64, 128, 256, 512, 1000, 10])
    assert "padded" not in str(deferfuse.explain())


def test_a_shape_that_settles_gets_its_exact_executable(fused):
    def function(x):
        return x.sinh() - x.mean()

    compiles(function, [9, 11, 13])
    with deferfuse.no_recompile():
        compiles(function, [17] * 20)
    deferfuse.reset_stats()
    assert sum(compiles(function, [15] * 40)) == 1
    assert "padded" not in str(deferfuse.explain())
    assert compiles(function, [19, 15]) == [0, 0]


def test_a_long_compile_waits_until_the_padding_has_cost_as_much(fused, monkeypatch):
    monkeypatch.setattr(client.planning_backend(), "compile_seconds", (10.5, 0, 0))
    monkeypatch.setattr(client.planning_backend(), "op_seconds", 0.1)
    # At 16 of a bound of 32, a launch of two ops wastes a little over 0.2 s.
    counts = compiles(lambda x: x.log1p().isnan(), [21] + [16] * 60)
    assert [at for at, count in enumerate(counts) if count] == [0, 1, 46]


def test_a_tighter_bound_comes_once_it_would_have_paid_for_its_compile(fused):
    def function(x):
        return (x[:, None] * torch.ones(2**17, device=x.device)).relu().amax(1)

    compiles(function, [101, 99, 97])
    assert compiles(function, [47, 41, 43, 45] * 9) == [0] * 31 + [1] + [0] * 4
    assert "up to 48" in str(deferfuse.explain())


def test_a_step_earns_one_too_when_most_of_its_bytes_are_fixed(fused):
    def function(x):
        wide = x[:, None] * torch.ones(2**17, device=x.device)
        return wide.amax(1) + torch.ones(2**24, device=x.device).amax()

    compiles(function, [101, 99, 97])
    assert sum(compiles(function, [*range(41, 49)] * 9)) == 1
    assert "up to 48" in str(deferfuse.explain())


@pytest.mark.parametrize(
    ("sizes", "counts"), [([21, 25, 19, 23], [1, 1, 0, 0]), ([21, 21, 13, 21], [1, 0, 1, 0])]
)
def test_a_long_compile_is_bounded_at_its_second_size_unless_the_first_came_back(
    fused, monkeypatch, sizes, counts
):
    monkeypatch.setattr(client.planning_backend(), "compile_seconds", (0.1, 1, 0))
    varies = sizes[0] != sizes[1]
    assert compiles(lambda x: (x.atan() if varies else x.exp2()).mean(), sizes) == counts
    assert ("padded" in str(deferfuse.explain())) == varies


def test_a_state_that_grows_stays_on_the_device(fused):
    state, expected = on_device(2, 5), []
    with mock.patch.object(buffers, "upload", wraps=buffers.upload) as upload:
        for step in range(60):
            if step == 10:
                deferfuse.reset_stats()
                assert upload.called or not client.backend().is_host  # the host pads by copying
                upload.reset_mock()
            state = torch.cat([state, state.mean(1, keepdim=True) + 1], 1)
            expected.append(state[0, -1].item())
    assert deferfuse.stats().compiles == 0 and not upload.called
    assert state[0, 5:].tolist() == expected


def test_an_op_that_cannot_be_bounded_is_named(fused):
    def function(x):
        return torch.fft.rfft(x * 2).abs()

    line = this_line(-2)
    assert compiles(function, [9, 11, 13, 15]) == [1, 1, 1, 1]
    assert f"_fft_r2c at {line} cannot be bounded" in str(deferfuse.explain())


def test_an_op_that_pads_elsewhere_is_not_blamed_for_sizes_without_a_rule(fused, monkeypatch):
    def unrelated(*arguments):
        raise TypeError("add got incompatible shapes for broadcasting: (n,), (m,)")

    monkeypatch.setattr(tracing, "evaluate", unrelated)
    assert compiles(lambda x: x.add(x.flip(0)).digamma(), [9, 11, 13, 15]) == [1, 1, 1, 1]
    assert f"no rule was found for how the sizes change at {this_line(-1)}" in str(
        deferfuse.explain()
    )


def test_the_top_five_of_any_length(fused):
    counts = compiles(lambda x: (x * 3).topk(5)[0], [13, 15, 17, 9, 6])
    assert counts == [1, 1, 1, 0, 0]


def test_padded_values_serve_exact_programs_views_and_the_host(fused):
    for length in (9, 11, 13, 15):
        x = torch.randn(3, length)
        y = x.to("tpu").tan().add(1)
        torch.tpu.synchronize()
    assert "padded" in str(deferfuse.explain())
    expected = x.tan() + 1
    torch.testing.assert_close(y[2, 3].item(), expected[2, 3].item())
    torch.testing.assert_close(y.t()[1:].cpu(), expected.t()[1:])
    torch.testing.assert_close(torch.fft.fft(y).cpu(), torch.fft.fft(expected))


def test_the_block_pads_too():
    for length in range(9, 21):
        x = torch.randn(length, 3)
        with deferfuse.defer_and_fuse():
            y = x.atan().softmax(0)
        torch.testing.assert_close(y, x.atan().softmax(0))
    # An accelerator resizes the first upload, and from then on keeps each to send it again.
    assert 3 <= deferfuse.stats().compiles <= 3 + (not client.backend().is_host)


def test_it_can_be_switched_off(fused):
    def function(x):
        return x.expm1().sum()

    assert compiles(function, [9, 11, 13, 15]) == [1, 1, 1, 0]
    with deferfuse.exact_shapes():
        assert compiles(function, [15, 17, 19]) == [1, 1, 1]


@pytest.mark.long
def test_the_variable_switches_it_off():
    code = """
        import torch, deferfuse
        for length in range(9, 19):
            torch.ones(length).to("tpu").sum().item()
        print(deferfuse.stats().compiles)
    """
    assert run_python(code, DEFERFUSE_DYNAMIC_SHAPES="off").output == "10\n"


def test_many_sizes_may_vary_and_share_their_bounds(fused):
    choice = random.Random(0)
    for step in range(40):
        if step == 12:
            deferfuse.reset_stats()
        parts = [torch.randn(choice.randrange(9, 70)) for _ in range(7)]
        expected = sum(part.sin().sum() for part in parts)
        total = sum(part.to("tpu").sin().sum() for part in parts)
        torch.testing.assert_close(total.cpu(), expected)
    assert (deferfuse.stats().compiles, deferfuse.stats().launches) == (0, 28)


@pytest.mark.parametrize("is_late", [False, True])
def test_the_exact_executable_runs_if_the_padded_one_fails_at_launch(fused, monkeypatch, is_late):
    launch, failed = Executable.launch, []

    def fail_once(self, arguments, ids, table):
        if failed:
            return launch(self, arguments, ids, table)
        failed.append(error := buffers.DeviceError("INTERNAL: no such kernel"))
        if not is_late:
            raise error
        ids, same_ids = tee(ids)
        launch(self, arguments, ids, table)
        assert any(each.is_deleted() for each in arguments)
        broken = {"block_until_ready.side_effect": error, "on_device_size_in_bytes.return_value": 0}
        table.update(zip(islice(same_ids, len(self._handlers[0])), repeat(mock.Mock(**broken))))

    total, x = torch.ones(3 + is_late).to("tpu"), torch.randn(13, 3 + is_late)
    monkeypatch.setattr(Executable, "launch", fail_once)
    declare(13, 20)
    total += x.to("tpu").cosh().sum(0) * 2
    torch.testing.assert_close(total.cpu(), 1 + x.cosh().sum(0) * 2)
    assert failed and "failed at launch: INTERNAL: no such kernel" in str(deferfuse.explain())


def test_nothing_comes_back_from_an_accelerator_to_be_padded(fused, monkeypatch):
    monkeypatch.setattr(refitting, "client", mock.Mock(**{"backend.return_value.is_host": False}))
    monkeypatch.setattr(runtime._values, "refitter", refitting.Refitter())
    with mock.patch.object(buffers, "download", wraps=buffers.download) as download:
        for length in range(9, 31):
            if length == 14:
                deferfuse.reset_stats()
                download.reset_mock()
            x = torch.randn(2, length)
            declare(length, 32)
            y = x.to("tpu").asinh()
            torch.tpu.synchronize()
            declare(length, 40)
            torch.testing.assert_close((y * y).sum(1).cpu(), x.asinh().square().sum(1))
    assert deferfuse.stats().compiles == 0 and deferfuse.stats().launches == 3 * 17
    assert download.call_count == 17


def test_a_size_that_six_axes_share_is_not_padded_to_a_vast_array(fused):
    def program(device):
        x = torch.randn(7).to(device)
        return sum(x.view(-1, *[1] * axes) for axes in range(6))

    declare(7, None)
    torch.tpu.reset_peak_memory_stats()
    assert_matches_cpu(program)
    assert torch.tpu.max_memory_allocated() < 2**26
