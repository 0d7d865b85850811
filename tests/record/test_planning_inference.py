"""A large call's results are inferred as the CPU would make them, without running it."""

import gc
import itertools
import weakref

import pytest
import torch
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

from deferfuse.record.operators import map_tensors, operator_of
from deferfuse.record.planning import inference, trials
from deferfuse.record.planning.trials import Geometry
from tests.support import assert_matches_cpu, run_python


def essentials(part):
    if isinstance(part, list):
        return [essentials(each) for each in part]
    if not isinstance(part, Geometry):
        return part
    strides = [stride for size, stride in zip(part.shape, part.strides, strict=True) if size > 1]
    return part.dtype, part.shape, strides if 0 not in part.shape else None


class InferenceChecker(TorchDispatchMode):
    """Runs ops on the CPU, and compares each one's results with what was inferred for it."""

    def __init__(self):
        super().__init__()
        self.full_size = set()
        self.checked = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        operator = operator_of(func)
        if operator.metadata_only or operator.data_dependent:
            return func(*args, **(kwargs or {}))
        trial = trials.Trial(operator, operator.bind(args, kwargs or {}), [])
        outcome = inference._infer_large(trial)
        result = func(*args, **(kwargs or {}))
        self.checked.add(operator.name)
        if outcome is None:
            self.full_size.add(operator.name)
        else:
            expected = map_tensors(Geometry.of, operator.as_list(result))
            assert essentials(outcome.results) == essentials(expected), (func, operator.names)
        return result


def check_both_passes(function, *tensors):
    with InferenceChecker() as checker:
        output = function(*(each.requires_grad_() for each in tensors))
        torch.autograd.grad(output, tensors, torch.ones_like(output))
    return checker


def channels_last(tensor):
    return tensor.movedim(1, -1).contiguous().movedim(-1, 1)


LAYOUTS = (torch.clone, channels_last)


@pytest.mark.parametrize("axes", [1, 2, 3])
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_convolutions(axes, transposed, dtype):
    convolve = getattr(functional, f"conv{'_transpose' * transposed}{axes}d")
    cases = itertools.product((1, 2), (1, 4), (1, 3), LAYOUTS, LAYOUTS)
    for batch, groups, kernel, lay_out_input, lay_out_weight in cases:
        source = lay_out_input(torch.ones(batch, 4, *(7, 5, 6)[:axes], dtype=dtype))
        weight = lay_out_weight(torch.ones(4, 4 // groups, *[kernel] * axes, dtype=dtype))
        checker = check_both_passes(
            lambda *tensors, groups=groups: convolve(*tensors, stride=2, padding=1, groups=groups),
            *(source, weight, torch.ones(4, dtype=dtype)),
        )
        assert "convolution_backward" in checker.checked
        assert not checker.full_size


@pytest.mark.parametrize("key_heads", [12, 4])
def test_attention_on_transposed_heads(key_heads):
    def attend(*tensors):
        heads = [each.transpose(1, 2) for each in tensors]
        return functional.scaled_dot_product_attention(*heads, is_causal=True, enable_gqa=True)

    tensors = [torch.ones(2, 20, heads, 16) for heads in (12, key_heads, key_heads)]
    assert not check_both_passes(attend, *tensors).full_size


@pytest.mark.parametrize("lay_out", [*LAYOUTS, lambda x: x.mT, lambda x: x[:, :, ::2, 1:]])
@pytest.mark.parametrize("shape", [(2, 8, 10, 12), (1, 8, 10, 10), (5, 1, 10, 12)])
def test_layers_in_every_layout(lay_out, shape):
    def layers(x):
        channels = x.shape[1]
        results = [
            functional.batch_norm(x, torch.zeros(channels), torch.ones(channels), training=True),
            functional.batch_norm(x, torch.zeros(channels), torch.ones(channels)),
            functional.layer_norm(x, x.shape[-1:]),
            functional.group_norm(x, 1),
            functional.max_pool2d(x, 3, 2, 1),
            functional.adaptive_avg_pool2d(x, (4, 4)),
            functional.interpolate(x, scale_factor=2, mode="bilinear"),
            functional.pad(x, (1, 2), value=1),
            functional.gelu(x) * x[:1, :, :1],
            torch.cat([x, x], 1),
            x.softmax(1),
            x.sort(2).values,
            x.to(torch.bfloat16),
            x @ x.mT,
        ]
        return sum(each.sum(1).mean() for each in results)

    checker = check_both_passes(layers, lay_out(torch.ones(shape)))
    assert not checker.full_size & {"bmm", "mul", "native_layer_norm", "native_batch_norm"}


@pytest.mark.parametrize(
    "call",
    [
        lambda make: make(300, 200) @ make(201, 100),
        lambda make: make(300, 200) @ make(200, 100).double(),
        lambda make: make(300, 200) + make(300, 201),
        lambda make: make(300, 200).long().softmax(1),
        lambda make: make(300, 200).to(torch.int8).fill_(300),
        lambda make: make(300, 200).long().add_(0.5),
        lambda make: make(1, 200).expand(300, 200).add_(1),
        lambda make: (x := make(60000))[1:].add_(x[:-1]),
        lambda make: make(300, 200).sum(2),
        lambda make: make(300, 200).topk(201),
        lambda make: functional.conv2d(make(2, 8, 40, 40), make(4, 7, 3, 3)),
        lambda make: functional.conv2d(make(2, 8, 40, 40), make(4, 8, 3, 3).double()),
        lambda make: functional.conv2d(make(2, 8, 40, 40), make(4, 8, 3, 3), make(5)),
        lambda make: functional.conv2d(make(2, 8, 40, 40), make(4, 8, 41, 3)),
        lambda make: torch._foreach_add([make(5000), make(6000)], [make(5000), make(6001)]),
    ],
)
def test_a_large_call_raises_the_cpus_error(fused, call):
    with pytest.raises((RuntimeError, IndexError)) as expected:
        call(torch.ones)
    with pytest.raises(expected.type) as actual:
        call(lambda *shape: torch.ones(shape, device="tpu"))
    assert str(actual.value) == str(expected.value)


def test_a_miniature_keeps_whole_groups_of_heads():
    scale = trials.Scale([2, 12, 4, 20, 16])
    scale.keep_multiple(12, 4)
    assert scale.shrink(12) % scale.shrink(4) == 0
    assert [scale.restore(scale.shrink(size)) for size in (2, 12, 4, 20)] == [2, 12, 4, 20]


def test_results_larger_than_the_host_are_planned(fused):
    line = torch.empty(4000, device="tpu")
    cube = torch.addcmul(line, line[:, None], line[:, None, None])
    assert (cube @ cube).shape == (4000, 4000, 4000)


@pytest.mark.filterwarnings("ignore::deferfuse.errors.FallbackWarning")
@pytest.mark.parametrize(
    "call",
    [
        lambda x: x[:3, :3].exp(),
        lambda x: x @ x,
        lambda x: x.repeat(2, 2),
        lambda x: torch.rot90(x),
        lambda x: torch.div(x.long(), x.long() + 1, rounding_mode="floor"),
        lambda x: torch._foreach_mul([x], 2),
        lambda x: functional.conv1d(x[None], x[..., None]),
    ],
)
def test_planning_keeps_no_tensor_alive(fused, call):
    """Or else what a region computes, and so its key, would depend on the garbage collector."""
    gc.disable()
    try:
        tensor = torch.empty(101, 101, device="tpu")
        reference = weakref.ref(tensor)
        call(tensor)
        del tensor
        assert reference() is None
    finally:
        gc.enable()


def test_planning_leaves_the_cpus_generator_alone(fused):
    state = torch.get_rng_state()
    for size in (7, 70001):
        functional.dropout(torch.randn(size, device="tpu")).uniform_()
        torch.randperm(size, device="tpu")
    assert torch.equal(torch.get_rng_state(), state)


def test_planning_common_layers_imports_neither_dynamo_nor_sympy():
    run_python("""
        import sys, torch, deferfuse
        from torch import nn

        torch.tpu.set_eager_mode(torch.tpu.EagerMode.DEFER_AND_FUSE)
        stem = nn.Sequential(nn.Conv2d(3, 64, 7, 2, 3), nn.BatchNorm2d(64), nn.MaxPool2d(3, 2, 1))
        block = nn.TransformerEncoderLayer(64, 4, 256, activation="gelu", batch_first=True)
        tokens = stem.to("tpu")(torch.empty(4, 3, 64, 64, device="tpu")).flatten(2).mT
        hidden = block.to("tpu")(torch.cat([tokens, tokens], 1))
        labels = torch.zeros(4, dtype=torch.int64, device="tpu")
        nn.functional.cross_entropy(hidden[:, 1:][:, -1], labels).backward()
        assert not {"torch._dynamo", "sympy"} & set(sys.modules)
    """)


def test_a_miniatures_out_tensor_causes_no_warning(recwarn):
    def program(device):
        parts = [torch.randn(2048, 2048).to(device) for _ in range(3)]
        out = torch.empty(8, sum(map(torch.numel, parts)) // 8, device=device)
        return torch._chunk_cat(parts, 0, 8, out=out)

    assert_matches_cpu(program)
    assert not [each for each in recwarn if "resized" in str(each.message)]
