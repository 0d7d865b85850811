"""What fusing and donation save, counted in the bytes that XLA plans for."""

import pytest
import torch
from torch.nn import functional

from bench.workloads import thirteen_ops
from deferfuse.runtime.journal import journal
from deferfuse.runtime.runtime import runtime
from tests.support import on_device

pytestmark = pytest.mark.usefixtures("fused")


def memory_of_last_compile():
    torch.tpu.synchronize()
    compiled = runtime._pool.tier1.get(journal.builds[-1].key)
    return compiled.executable.loaded.get_compiled_memory_stats()


def test_an_elementwise_chain_stores_no_temporary():
    result = thirteen_ops(on_device(100_003), on_device(100_003))
    memory = memory_of_last_compile()
    assert memory.temp_size_in_bytes < result.nbytes // 8
    assert memory.output_size_in_bytes < result.nbytes * 9 // 8


def test_an_optimizer_step_copies_neither_parameters_nor_state():
    parameters = [torch.nn.Parameter(on_device(301, 257)) for _ in range(3)]
    for parameter in parameters:
        parameter.grad = on_device(301, 257)
    optimizer = torch.optim.AdamW(parameters)
    for _ in range(2):
        optimizer.step()
    memory, size = memory_of_last_compile(), parameters[0].nbytes
    assert memory.alias_size_in_bytes >= 3 * len(parameters) * size
    assert memory.temp_size_in_bytes < size // 8


def test_long_attention_never_holds_all_its_scores():
    query = on_device(4, 8, 4096, 8)
    attended = functional.scaled_dot_product_attention(query, query, query)
    all_scores = 4 * 8 * 4096 * 4096 * attended.itemsize
    assert memory_of_last_compile().temp_size_in_bytes < all_scores * 3 // 4
