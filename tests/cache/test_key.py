import re

import pytest
import torch
from torch.nn import functional

from deferfuse.cache.key import key_of
from deferfuse.graph.fingerprint import fingerprint
from deferfuse.record import frontend
from tests.support import finish, on_device, start_python

pytestmark = pytest.mark.usefixtures("fused")


def key(*tensors):
    (program,) = frontend.pending_programs(tensors)
    return key_of(program, 0)


def test_numbers_that_python_equates_hash_apart():
    values = [1, 1.0, True, -1, -2, 0.0, -0.0, "1"]
    assert len({fingerprint([value]) for value in values}) == len(values)


def test_wiring_dtype_and_static_arguments_change_the_shapeless_key():
    a, b = on_device(3, 3), on_device(3, 3)
    wide = torch.randn(3, 3, dtype=torch.float64).to("tpu")
    results = [(a * b - a).sum(0), (a * b - b).sum(0), (a * b - a).sum(1), (wide * b - wide).sum(0)]
    assert len({key(result).shapeless for result in results}) == 4


def test_numbers_and_dead_ops_change_no_key():
    x = on_device(3)
    plain = x * 2 + 1
    scaled = x * 3.5
    x.sin()
    assert key(plain) == key(scaled + 7)


def test_lengths_change_only_the_dimensions_key():
    def attention(length):
        x, weight = on_device(2, length, 128), on_device(384, 128)
        parts = functional.linear(x, weight).split(128, dim=-1)
        query, keys, values = (part.view(2, length, 2, 64).transpose(1, 2) for part in parts)
        by_hand = (query @ keys.mT / 8).softmax(-1) @ values
        fused = functional.scaled_dot_product_attention(query, keys, values, is_causal=True)
        return key((by_hand + fused).transpose(1, 2).reshape(2, length, 128) + x)

    keys = [attention(length) for length in (17, 64, 65)]
    assert len({each.shapeless for each in keys}) == 1
    assert len({each.dimensions for each in keys}) == 3


TRAIN = """
    import sys, torch
    from deferfuse.runtime.journal import journal
    from examples.train_gpt import Shape, make_step

    # Plans that only one process has must not show in the keys.
    for size in range(int(sys.argv[1])):
        torch.ones(size + 2, device="tpu")
    torch.tpu.synchronize()
    step = make_step("tpu", Shape(layers=1, width=16, heads=2, length=8, batch=2), 4)
    print([step() for _ in range(4)], [str(build.key) for build in journal.builds])
"""


@pytest.mark.smoke
def test_keys_and_values_are_equal_across_processes_and_without_the_fast_path():
    fast = start_python(TRAIN, 0, TORCH_TPU_DEFER_AND_FUSE=1, PYTHONHASHSEED=1)
    slow = start_python(
        TRAIN, 5, TORCH_TPU_DEFER_AND_FUSE=1, PYTHONHASHSEED=2, DEFERFUSE_FAST_PATH=0
    )
    assert finish(fast).output == finish(slow).output
    assert re.search(r"(\w{16}-){2}\w{16}", fast.output)
