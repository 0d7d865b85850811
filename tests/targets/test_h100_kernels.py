"""What XLA's GPU compiler makes of the GPU's kernels and options."""

import re
from collections import Counter
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import deferfuse
from deferfuse.backends.offline import targets
from deferfuse.backends.pjrt import client, compiler
from deferfuse.diagnostics import target_reports
from deferfuse.diagnostics.survey import surveying
from deferfuse.record.frontend import pending_programs
from deferfuse.runtime.compiling import building
from tests.support import declare, on_device

pytestmark = pytest.mark.usefixtures("fused", "gpu_compiler")
long = partial(pytest.param, marks=pytest.mark.long)
TRITON = "__gpu$xla.gpu.triton"


def zeros(*shape, dtype=torch.bfloat16):
    return torch.zeros(shape, dtype=dtype).to("tpu")


def both_ways(function, *inputs):
    leaves = [each.detach().requires_grad_() for each in inputs]
    output = function(*leaves)
    gradients = torch.autograd.grad(output, leaves, zeros(*output.shape, dtype=output.dtype))
    return deferfuse.compile_for("h100", output, *gradients)


def calls(report):
    return Counter(re.findall(r'custom_call_target="([^"]+)"', report.hlo))


def machine_code(folder, *tensors):
    dumps = {"xla_dump_to": str(folder), "xla_dump_emitter_re": ".*"}
    with torch.tpu.compiler.custom_compiler_options(dumps):
        deferfuse.compile_for("h100", *tensors)
    return "".join(each.read_text() for each in folder.rglob("*.ptx"))


def test_quotients_and_square_roots_are_correctly_rounded(tmp_path):
    x, rows = on_device(1000), on_device(256, 1024)
    results = x / x, x / 255, x.reciprocal(), x.sqrt(), x.half() / 3, rows.softmax(1) / rows
    found = set(re.findall(r"\b(?:div|sqrt|rcp)\.[\w.]*f32", machine_code(tmp_path, *results)))
    assert found == {"div.rn.f32", "sqrt.rn.f32", "rcp.rn.f32"}


def test_the_smallest_values_come_without_negating_a_nan(tmp_path):
    code = machine_code(tmp_path, on_device(10).topk(9, largest=False).indices)
    assert re.search(r"selp\.[bf]32\s.*(0fFFFFFFFF|-1\b)", code)


def test_narrow_products_and_convolutions_stay_narrow():
    def layer(image, filters, weight, bias):
        features = functional.conv2d(image, filters, None, 2, 1)
        return functional.linear(features.flatten(2), weight, bias)

    report = both_ways(layer, zeros(8, 64, 32, 32), zeros(64, 64, 3, 3), zeros(96, 256), zeros(96))
    results = re.findall(r"= \((\w+)\[.* custom-call\(", report.hlo)
    assert results == ["bf16"] * 6 and '"epilogue":"BIAS"' in report.hlo


@pytest.mark.parametrize(("dropout", "kernel"), [(0, "__cudnn$fmhaSoftmaxBackward"), (0.1, TRITON)])
def test_a_models_attention_copies_neither_its_heads_nor_its_weights(dropout, kernel):
    def layer(tokens, *weights):
        heads = [functional.linear(tokens, each).unflatten(2, (4, 64)) for each in weights[:3]]
        heads = [each.transpose(1, 2) for each in heads]
        found = functional.scaled_dot_product_attention(*heads, dropout_p=dropout)
        return functional.linear(found.transpose(1, 2).flatten(2), weights[3])

    report = both_ways(layer, zeros(2, 512, 256), *(zeros(256, 256) for _ in range(4)))
    assert kernel in calls(report)
    assert not re.findall(r"bf16\S* (transpose|concatenate)\(", report.hlo)


@pytest.mark.parametrize(
    ("allows", "chosen", "expected"),
    [(True, None, "HIGH"), (False, None, "HIGHEST"), (True, "HIGHEST", "HIGHEST")],
)
def test_float32_layers_follow_cudnns_setting(allows, chosen, expected):
    layer = nn.GRU(2, 1024).to("tpu")  # too large for the kernel, which hides its precision
    torch.backends.cudnn.allow_tf32 = allows
    with torch.tpu.precision(torch.tpu.Precision[chosen]) if chosen else nullcontext():
        image, steps, square = on_device(1, 2, 5, 5), on_device(1, 65, 2), on_device(4, 4)
        recurred = layer(steps)[0]
        results = functional.conv2d(image, image), recurred, square @ square
    with client.aiming_at("h100"):
        texts = [deferfuse.stablehlo(each) for each in results]
    found = [set(re.findall(r"\b(?:DEFAULT|HIGH|HIGHEST)\b", text)) for text in texts]
    assert found == [{expected}, {expected}, {"HIGHEST"}]


def test_only_a_module_with_a_convolution_is_tuned():
    image = on_device(1, 2, 5, 5)
    levels = []
    for result in (image @ image, functional.conv2d(image, image)):
        (program,) = pending_programs([result])
        with client.aiming_at("h100"):
            options = compiler.options_with((), building.lower(program)[0])
        levels.append(options.get("xla_gpu_autotune_level"))
    assert levels == [0, None] and "xla_gpu_enable_command_buffer" not in options


def test_a_long_chain_is_cut_into_kernels_of_a_bounded_size():
    state = on_device(8)
    for _ in range(70):
        state = state.abs() * 0.5
    hlo = deferfuse.compile_for("h100", state).hlo
    assert hlo[hlo.index("ENTRY") :].count(" fusion(") == 3


def masks(*shape):
    return {"attn_mask": (torch.rand(shape) < 0.5).to("tpu")}


@pytest.mark.parametrize(
    ("options", "kernel"),
    [
        (partial(masks, 2, 1, 2048, 2048), "cudnn"),
        (partial(masks, 2, 1, 1, 2048), "triton"),
        (lambda: {"dropout_p": 0.1, "is_causal": True}, "triton"),
        long(lambda: {"dropout_p": 0.1, **masks(2048, 2048)}, "triton"),
    ],
    ids=["mask", "padding", "dropout", "both"],
)
def test_attention_keeps_no_scores(options, kernel):
    inputs = [zeros(2, 8, 2048, 64) for _ in range(3)]
    attend = functional.scaled_dot_product_attention
    plain, report = both_ways(attend, *inputs), both_ways(partial(attend, **options()), *inputs)
    assert all("cudnn" in each for each in calls(plain)) and calls(plain).total() == 2
    assert calls(report) and all(kernel in each for each in calls(report))
    assert report.peak_hbm_bytes < 2.5 * plain.peak_hbm_bytes


@torch.no_grad()
@pytest.mark.filterwarnings("ignore:.*nested")
def test_an_encoders_fast_path_keeps_no_scores():
    layer = nn.TransformerEncoderLayer(64, 4, 64, batch_first=True).eval().to("tpu", torch.bfloat16)
    padding = (torch.arange(2048) >= torch.tensor([[9], [2000]])).to("tpu")
    report = deferfuse.compile_for("h100", layer(zeros(2, 2048, 64), src_key_padding_mask=padding))
    assert calls(report)[TRITON] == 1 and "2048,2048]" not in report.hlo


@pytest.mark.parametrize(
    ("dtype", "kernel"), [(torch.bfloat16, "cudnn"), long(torch.float32, TRITON)]
)
def test_padded_attention_is_a_kernel(dtype, kernel):
    def attend(length):
        inputs = [zeros(2, 8, length, 64, dtype=dtype) for _ in range(3)]
        return functional.scaled_dot_product_attention(*inputs, is_causal=True)

    declare(130, 2048)
    with surveying("h100") as survey:
        attend(130).cpu()
    (graph,) = survey.graphs.values()
    hlo = target_reports.judge("h100", graph.program, ("hlo",)).answer.hlo
    assert "2048" in hlo and kernel in hlo and " while(" not in hlo


@pytest.mark.long
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("features", [8, 64, 128, 256])
def test_the_kernels_fit_the_core_of_a_small_gpu(dtype, features, monkeypatch):
    small = targets._H100.replace(str(227 * 2**10), str(99 * 2**10)).replace(
        "major: 9 minor: 0", "major: 8 minor: 9"
    )
    monkeypatch.setattr(targets, "_H100", small)
    attend = partial(functional.scaled_dot_product_attention, dropout_p=0.1, **masks(256, 256))
    assert calls(both_ways(attend, *[zeros(1, 2, 256, features, dtype=dtype)] * 3))[TRITON] == 3
    ends = torch.tensor([100, 512]).int().to("tpu")
    product = partial(functional.grouped_mm, offs=ends)
    operands = zeros(512, 256, dtype=dtype), zeros(2, 256, features, dtype=dtype)
    assert calls(both_ways(product, *operands))[TRITON] == 3


def test_flex_attention_reads_captured_tensors_in_its_kernel():
    bias, allowed = zeros(4, 511), zeros(256, 256, dtype=torch.bool)

    def score_mod(score, batch, head, row, column):
        far = torch.where((row - column) // 3 % 2 == 0, 1.5, -torch.inf)
        return 20 * torch.tanh(score / 20) + bias[head][row - column + 255] + far

    def attend(*inputs):
        mask = create_block_mask(lambda b, h, r, c: allowed[r, c] | (r == c), 1, 1, 256, 256, "tpu")
        for _ in range(2):  # tracing a gradient for the first time ends the region
            output = flex_attention(*inputs, score_mod, mask)
        return output

    report = both_ways(attend, *[zeros(1, 4, 256, 64)] * 3)
    assert calls(report) == {TRITON: 3} and " while(" not in report.hlo


def test_a_captured_tensor_beyond_32_bit_offsets_is_left_to_the_loop():
    query = zeros(1, 1, 256, 16)
    bias = torch.empty(2**16, 2**15, dtype=torch.bool, device="tpu")
    output = flex_attention(query, query, query, lambda s, b, h, r, c: s + bias[r, c])
    with client.aiming_at("h100"):
        assert TRITON not in (text := deferfuse.stablehlo(output)) and "while" in text


def test_a_grouped_products_memory_follows_its_rows():
    rows, matrices = zeros(2048, 256), zeros(64, 256, 256)
    ends = (torch.arange(1, 65) * 32).int().to("tpu")
    report = both_ways(
        lambda *pair: functional.grouped_mm(pair[0], pair[1].mT, offs=ends), rows, matrices
    )
    assert calls(report) == {TRITON: 3}
    assert report.peak_hbm_bytes < 1.1 * (4 * rows.nbytes + 2 * matrices.nbytes)


@pytest.mark.parametrize(
    "kind", [nn.LSTM, long(nn.GRU), long(partial(nn.RNN, nonlinearity="relu"))]
)
@pytest.mark.parametrize("dtype", [torch.float32, long(torch.bfloat16)])
def test_a_recurrent_step_is_one_kernel(kind, dtype):
    layer = kind(32, 96).to("tpu", dtype)
    hlo = both_ways(lambda steps: layer(steps)[0], zeros(64, 20, 32, dtype=dtype)).hlo
    bodies = [each for each in hlo[: hlo.index("ENTRY")].split("\n\n") if TRITON in each]
    # For 16 steps there are two kernels more, to count. No array is copied.
    launched = [Counter(re.findall(r" (custom-call|fusion|copy)\(", each)) for each in bodies]
    assert [(each["custom-call"], each.total() <= 18) for each in launched] == [(16, True)] * 2


@pytest.mark.parametrize("is_bag", [False, long(True)])
def test_a_narrow_embeddings_gradient_has_no_float32_table(is_bag):
    table, tokens = zeros(32768, 64), torch.randint(32768, (8, 64)).to("tpu")
    look_up = functional.embedding_bag if is_bag else functional.embedding
    report = both_ways(partial(look_up, tokens), table)
    assert "f32[32768,64]" not in report.hlo and report.peak_hbm_bytes < 2.2 * table.nbytes
