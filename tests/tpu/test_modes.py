from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import deferfuse
from tests.conftest import MODES
from tests.support import assert_matches_cpu, on_device

STRICT, DEBUG, FUSED = MODES.values()


def mode_of_another_thread():
    with ThreadPoolExecutor(1) as threads:
        return threads.submit(lambda: torch.tpu.eager_mode).result()


def test_scopes_nest_and_belong_to_their_thread():
    assert torch.tpu.eager_mode is STRICT
    with torch.tpu.set_eager_mode(FUSED):
        with pytest.raises(KeyError), torch.tpu.set_eager_mode(DEBUG):
            assert torch.tpu.eager_mode is DEBUG
            raise KeyError
        assert (torch.tpu.eager_mode, mode_of_another_thread()) == (FUSED, STRICT)
    assert torch.tpu.eager_mode is STRICT


def test_a_scope_can_decorate():
    @torch.tpu.set_eager_mode(FUSED)
    def inside():
        return torch.tpu.eager_mode

    assert [torch.tpu.eager_mode, inside(), inside(), torch.tpu.eager_mode] == [
        STRICT,
        FUSED,
        FUSED,
        STRICT,
    ]


def test_the_global_mode_reaches_every_thread(monkeypatch):
    monkeypatch.setattr(torch.tpu, "eager_mode", FUSED)
    kept = on_device(3) + 1
    assert mode_of_another_thread() is FUSED
    assert "add" in deferfuse.stablehlo(kept)


def test_a_mode_must_be_a_mode():
    with pytest.raises(TypeError, match="DEFER_AND_FUSE"):
        torch.tpu.set_eager_mode("fuse")


@pytest.mark.parametrize("on_autograds_thread", [False, True])
def test_the_mode_holds_in_backward(fused, on_autograds_thread):
    x = on_device(3).requires_grad_()
    with torch.autograd.set_multithreading_enabled(on_autograds_thread):
        x.sin().sum().backward()
    assert deferfuse.stats().launches == 0
    torch.testing.assert_close(x.grad.cpu(), x.detach().cpu().cos())


def test_threads_record_and_read_at_once(mode):
    def program(device):
        shared = torch.arange(6).to(device) * 2

        def work(start):
            with torch.tpu.set_eager_mode(mode):
                own = shared + start
                return [own.add_(shared).sum().item() for _ in range(30)]

        with ThreadPoolExecutor(3) as threads:
            return list(threads.map(work, range(3)))

    assert_matches_cpu(program)


def test_the_device_describes_itself():
    properties = torch.tpu.get_device_properties("tpu:0")
    assert properties.platform in ("tpu", "cuda", "cpu") and properties.total_memory > 0
    assert (torch.accelerator.device_count(), torch.accelerator.current_device_index()) == (1, 0)
    with pytest.raises(ValueError, match="tpu:1"):
        torch.tpu.synchronize(1)
