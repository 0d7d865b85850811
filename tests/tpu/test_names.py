"""Each of CUDA's and TorchTPU's names works, or says what to use."""

import pytest
import torch

from deferfuse.tpu.devices import DeviceProperties
from tests.support import on_device

tpu = torch.tpu


@pytest.mark.parametrize("name", sorted({*torch.cuda.__all__} - {*tpu.__all__, *dir(tpu)}))
def test_a_name_that_is_absent_gives_advice(name):
    assert not hasattr(tpu, name)
    with pytest.raises(NotImplementedError, match=rf"{name} at test_names.py:\d+ .*device\. \w+"):
        getattr(tpu, name)


def test_graphs_and_the_verifier_give_advice():
    with pytest.raises(ImportError, match="compile_for"):
        from torch.tpu.pallas import verifier  # noqa: F401
    if hasattr(torch.accelerator, "Graph"):
        with pytest.raises(NotImplementedError, match="already one launch"):
            torch.accelerator.Graph()


def test_amp(fused):
    class Product(torch.autograd.Function):
        @staticmethod
        @tpu.amp.custom_fwd(cast_inputs=torch.float32)
        def forward(context, x):
            return x @ x

    x = on_device(2, 2)
    with tpu.amp.autocast(dtype=torch.float16):
        assert (x @ x).dtype == torch.float16 and Product.apply(x @ x).dtype == torch.float32
    assert tpu.amp.GradScaler(4.0).scale(x).tolist() == (x * 4).tolist()


def test_figures_of_memory():
    tpu.synchronize()
    held = on_device(2**20)
    assert f"{tpu.memory_allocated() / 2**20:.1f}" in tpu.memory_summary().splitlines()[1]
    assert tpu.memory_stats_as_nested_dict()["allocated_bytes"]["all"]["current"] >= held.nbytes
    assert 0 < tpu.device_memory_used() <= tpu.get_device_properties().hbm_bytes_per_device


def test_the_chips_version_and_capability():
    names = "TPU v5 lite", "TPU v5", "TPU v6 lite", "TPU7x", "cpu"
    versions = [DeviceProperties(name, "tpu", 1, 8, 9).version for name in names]
    assert [each and each.name for each in versions] == ["V5E", "V5P", "V6E", "V7", None]
    assert tpu.get_device_capability() >= (7, 0)


def test_layouts(fused):
    with tpu.LayoutContext(tpu.TpuLayout([1, 0], [[8, 128]])):
        pending = on_device(3, 4) + 1
    assert tpu.get_device_layout_if_materialized(pending) is None
    tpu.synchronize()
    assert sorted(tpu.get_device_layout_if_materialized(pending).minor_to_major) == [0, 1]
    with (
        pytest.raises(ValueError, match="each axis once"),
        tpu.LayoutContext(tpu.TpuLayout([1, 1])),
    ):
        pass


def test_ranges_appear_in_a_profile():
    with torch.profiler.profile() as profile, tpu.nvtx.range("step {}", 1):
        assert (tpu.nvtx.range_push("inner"), tpu.nvtx.range_pop(), tpu.nvtx.range_pop()) == (
            0,
            0,
            -1,
        )
    assert {"step 1", "inner"} <= {each.name for each in profile.events()}
