"""An optimizer's small tensors share a buffer, which nothing can tell."""

import copy
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_map_only

import deferfuse
from deferfuse.backends.pjrt import buffers
from deferfuse.backends.pjrt.packs import Member
from deferfuse.frontends.device.tape import value_of
from deferfuse.runtime.runtime import runtime
from tests.support import assert_matches_cpu, run_python

pytestmark = pytest.mark.usefixtures("fused")

COUNT = 34


def trainer(device, kind=torch.optim.AdamW, **options):
    weights = [nn.Parameter(torch.randn(1 + at % 2, 3).to(device)) for at in range(COUNT)]
    optimizer = kind(weights, 0.1, **options)

    def step(count=1, rows=4):
        for _ in range(count):
            batch = torch.randn(rows, 3).to(device)
            (batch @ torch.cat(weights).T).sin().mean().backward()
            nn.utils.clip_grad_norm_(weights, 0.01)
            optimizer.step()
            optimizer.zero_grad()
            torch.tpu.synchronize()

    return optimizer, step


def is_packed(tensor):
    return type(runtime._values.buffers[value_of(tensor)]) is Member


def held(optimizer):
    return [each.detach() for each in optimizer.state], optimizer.state_dict()["state"]


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (torch.optim.AdamW, {}),
        (torch.optim.Adam, {"fused": True}),
        (torch.optim.SGD, {"momentum": 0.9}),
    ],
)
def test_a_steady_step_passes_one_buffer_for_many(kind, options):
    def program(device):
        optimizer, step = trainer(device, kind, **options)
        step()
        compiles = deferfuse.stats().compiles
        with mock.patch.object(buffers, "download", wraps=buffers.download) as download:
            step(2)
        if device == "tpu":
            states = [each for state in optimizer.state.values() for each in state.values()]
            assert all(is_packed(each) for each in states if each.ndim)
            assert deferfuse.stats().compiles == compiles and not download.called
        return held(optimizer)

    assert_matches_cpu(program, rtol=1e-4, atol=1e-5)


def test_the_state_can_be_read_written_saved_and_loaded():
    def program(device):
        optimizer, step = trainer(device)
        step(2)
        first, *_, last = optimizer.state.values()
        seen = [first["exp_avg"].cpu().clone(), (last["exp_avg_sq"] * 2).cpu()]
        saved = tree_map_only(torch.Tensor, lambda x: x.cpu().clone(), optimizer.state_dict())
        with torch.tpu.set_eager_mode(torch.tpu.EagerMode.DEFER_NEVER):
            first["exp_avg"].neg_()
        step()
        seen.append(copy.deepcopy(held(optimizer)))
        optimizer.load_state_dict(saved)
        torch.tpu.synchronize()
        compiles = deferfuse.stats().compiles
        step(2)
        assert deferfuse.stats().compiles == compiles
        return seen, held(optimizer)

    assert_matches_cpu(program, rtol=1e-4, atol=1e-5)


def test_a_padded_step_keeps_its_state_packed():
    def program(device):
        optimizer, step = trainer(device)
        for rows in (5, 7, 9, 10, 11):
            step(rows=rows)
        assert device == "cpu" or all(
            is_packed(each["exp_avg"]) for each in optimizer.state.values()
        )
        return held(optimizer)

    assert_matches_cpu(program, rtol=1e-4, atol=1e-5)
    assert "padded" in str(deferfuse.explain())


@pytest.mark.smoke
def test_a_stored_executable_packs_as_a_new_one_does(tmp_path):
    code = """
        import torch, deferfuse
        from tests.runtime.test_packs import trainer
        torch.tpu.eager_mode = torch.tpu.EagerMode.DEFER_AND_FUSE
        torch.manual_seed(0)
        optimizer, step = trainer("tpu")
        step(3)
        moments = [each["exp_avg"].tolist() for each in optimizer.state.values()]
        print(deferfuse.stats().compiles, moments)
    """
    variables = {"TORCH_TPU_TIER3_COMPILATION_CACHE_ROOT": tmp_path}
    first, second = (run_python(code, **variables).output.split(" ", 1) for _ in range(2))
    assert (first[0], second[0]) == ("1", "0") and first[1] == second[1]


@pytest.mark.parametrize("make", [torch.optim.AdamW, torch.optim.Rprop])
def test_a_large_state_is_made_on_the_device(make, monkeypatch):
    weights = [torch.ones(300, 300).t().to(device).requires_grad_() for device in ("cpu", "tpu")]
    sizes, upload = [], buffers.upload
    monkeypatch.setattr(
        buffers, "upload", lambda array, *rest: sizes.append(array.nbytes) or upload(array, *rest)
    )
    with torch.tpu.set_eager_mode(torch.tpu.EagerMode.DEFER_AND_FUSE):
        for weight in weights:
            optimizer = make([weight])
            for _ in range(2):
                weight.square().sum().backward()
                optimizer.step()
    torch.testing.assert_close(weights[1].cpu(), weights[0])
    assert 0 < sum(sizes) < 1024
