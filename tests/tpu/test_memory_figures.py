"""The memory functions count what the device holds."""

import gc

import pytest
import torch
from torch import accelerator

import deferfuse
from deferfuse.runtime.runtime import runtime
from tests.support import on_device

MEBIBYTE = 2**20


@pytest.fixture
def before():
    gc.collect()
    torch.tpu.synchronize()
    accelerator.reset_peak_memory_stats()
    accelerator.reset_accumulated_memory_stats()
    return accelerator.memory_allocated()


def test_the_figures_follow_tensors(mode, before):
    first = on_device(MEBIBYTE // 4)
    for _ in range(3):
        second = first + 1
        view = second[5:]
        torch.tpu.synchronize()
        assert runtime._values.meter.used == before + 2 * MEBIBYTE == accelerator.memory_allocated()
        del second, view
    assert torch.tpu.memory_allocated() == before + MEBIBYTE
    assert torch.tpu.max_memory_allocated() == before + 2 * MEBIBYTE
    figures = accelerator.memory_stats()
    assert figures["allocated_bytes.all.allocated"] == 4 * MEBIBYTE
    assert figures["allocated_bytes.all.freed"] == 3 * MEBIBYTE
    assert torch.tpu.memory_reserved() >= before + MEBIBYTE
    torch.tpu.reset_peak_memory_stats()
    assert accelerator.max_memory_allocated() == before + MEBIBYTE


def test_an_update_in_place_takes_nothing(mode, before):
    x = on_device(MEBIBYTE // 4)
    for _ in range(3):
        x.add_(1)
    torch.tpu.synchronize()
    assert MEBIBYTE <= accelerator.max_memory_allocated() - before < MEBIBYTE + 4096


def test_values_that_never_get_a_buffer_are_not_memory(fused, before):
    total = (torch.ones(64 * MEBIBYTE, device="tpu") * 2)[:4].sum()
    assert accelerator.memory_allocated() == before and deferfuse.stats().pending_ops == 3
    assert total.item() == 8
    assert accelerator.max_memory_allocated() < before + MEBIBYTE


def test_the_peak_has_a_launchs_temporaries(fused, before):
    x = on_device(512, 8)
    largest = (x @ x.T).sort().values[:, 7].max()
    largest.item()
    assert accelerator.memory_allocated() < before + MEBIBYTE // 8
    assert accelerator.max_memory_allocated() >= before + MEBIBYTE


def test_a_block_holds_copies_until_it_ends(before):
    x = torch.ones(MEBIBYTE // 4)
    with deferfuse.defer_and_fuse():
        x.add_(1)
    assert accelerator.memory_allocated() == before
    assert accelerator.max_memory_allocated() >= before + MEBIBYTE


def test_empty_cache_frees_at_once(before):
    on_device(MEBIBYTE // 4)
    assert runtime._values.meter.used == before + MEBIBYTE
    torch.tpu.empty_cache()
    assert runtime._values.meter.used == before
    if hasattr(accelerator, "empty_host_cache"):
        accelerator.empty_host_cache()


def test_free_and_total():
    held = torch.ones(1024).to("tpu")
    free, total = torch.tpu.mem_get_info()
    assert 0 < free <= total - held.nbytes
    assert total == torch.tpu.get_device_properties().total_memory
    with pytest.raises(RuntimeError, match="tpu:1"):
        accelerator.memory_allocated(1)


def test_the_states_of_all_generators():
    states = torch.tpu.get_rng_state_all()
    torch.tpu.seed()
    assert not torch.tpu.get_rng_state().equal(states[0])
    torch.tpu.set_rng_state_all(states)
    assert torch.tpu.get_rng_state().equal(states[0])
