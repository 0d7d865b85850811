"""Calls that reach the lowerings that no OpInfo sample does. Each takes a dtype."""

from functools import partial

import torch
from torch import nn
from torch.nn import functional
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.attention.varlen import varlen_attn

import deferfuse
from deferfuse.ops.assertions import ASSERTION, PROVIDED
from deferfuse.ops.serving.paged_attention import PAGED_ATTENTION
from deferfuse.ops.serving.sampling import SAMPLE, SCORE, Setting

aten = torch.ops.aten


def _new(dtype, *shape, gradient=False):
    tensor = torch.ones(shape, dtype=dtype).to("tpu")
    return tensor.requires_grad_(gradient and dtype.is_floating_point)


def _both_ways(function, *shapes):
    def call(dtype):
        result = function(*(_new(dtype, *shape, gradient=True) for shape in shapes))
        if result.requires_grad:
            result.backward(torch.empty_like(result))

    return call


def _forward(function, *shapes):
    return lambda dtype: function(*(_new(dtype, *shape) for shape in shapes))


def _layer(kind, *shape):
    def call(dtype):
        result = kind(8, 8).to("tpu", dtype)(_new(dtype, *shape))
        (result[0] if isinstance(result, tuple) else result).sum().backward()

    return call


def _optimizer(name, lists, **options):
    def call(dtype):
        tensors = [[_new(dtype, 6, 8)] for _ in range(lists)]
        steps = [] if name == "sgd" else [[_new(torch.float32)]]
        update = getattr(torch, f"_fused_{name}_")
        update(*tensors, *steps, lr=0.1, weight_decay=0.1, maximize=False, **options)

    return call


def _indices(*shape):
    return torch.zeros(shape, dtype=torch.int64).to("tpu")


def _bag_gradient(gradient):
    bags = [_indices(size) for size in (5, 5, 4, 4)]
    return aten._embedding_bag_dense_backward(gradient, *bags, 9, False, 0, None)


def _flex(query, key, value):
    def is_causal(batch, head, row, column):
        return row >= column

    mask = create_block_mask(is_causal, None, None, 256, 256, "tpu")
    return flex_attention(query, key, value, lambda score, *at: score.tanh(), mask)


def _dropped(*tensors):
    return nn.functional.scaled_dot_product_attention(*tensors, dropout_p=0.1)


def _penalty(query):
    query = query.requires_grad_()
    return torch.autograd.grad(_dropped(query, query, query).sum(), query, create_graph=True)


def _paged(*heads_and_cache):
    layout = (_new(torch.int32, *shape) for shape in ((2, 4), (2,), (3,)))
    return PAGED_ATTENTION(*heads_and_cache, *layout, 0.1, None, None)


def _sample(logits):
    settings, words = _new(torch.float32, 6, len(Setting)), _new(torch.int32, 6, 1)
    tables = (_new(each, 3, logits.shape[1]) for each in (torch.int32, torch.float32))
    return SAMPLE(logits, settings, words, words, *tables, 2, 0)


def _float8_product(dtype):
    left, right = (_new(torch.float8_e4m3fn, 16, 16) for _ in range(2))
    scale = _new(torch.float32)
    return torch._scaled_mm(left, right.T, scale, scale, out_dtype=dtype)


def _float8_by_recipes(dtype):
    left, right = (_new(torch.float8_e4m3fn, 128, 256) for _ in range(2))
    scale = _new(torch.float32, 128, 2), functional.ScalingType.BlockWise1x128
    return functional.scaled_mm(left, right.T, *scale, *scale, output_dtype=dtype)


def _int4_product(array, scales):
    weight = aten._convert_weight_to_int4pack(_new(torch.uint8, 8, 32), 2)
    return aten._weight_int4pack_mm(array, weight, 32, scales)


def _varlen(*tensors):
    offsets = torch.tensor([0, 9, 256], dtype=torch.int32).to("tpu")
    return varlen_attn(*tensors, offsets, offsets, 247, 247)


def _padded_and_back(values):
    padded = aten._jagged_to_padded_dense_forward(values, [_indices(3)], [4])
    return aten._padded_dense_to_jagged_forward(padded, [_indices(3)], 6)


def _compressed_and_back(dtype):
    offsets = aten._convert_indices_from_coo_to_csr(_new(dtype, 5), 4, out_int32=True)
    return aten._convert_indices_from_csr_to_coo(offsets, _new(torch.int32, 5), out_int32=True)


def _filled_in_a_block(dtype):
    prototype = torch.ones(8, dtype=dtype)
    with deferfuse.defer_and_fuse():
        prototype.new_full(_MATRIX, 1)


def _moving_offsets(dtype):
    """Views that are read and written through a gather and a scatter."""
    tensor = _new(dtype, 40)
    tensor.as_strided((4, 3), (2, 3), 1).add_(tensor.as_strided((4, 3), (3, 2), 20).clone())


_MATRIX, _IMAGES, _INT8 = (6, 8), (2, 3, 8, 8), partial(_new, torch.int8)
_ADAM = {"beta1": 0.9, "beta2": 0.99, "eps": 1e-8, "amsgrad": True}
_SGD = {"momentum": 0.9, "dampening": 0.0, "nesterov": True, "is_first_step": False}

EXTRAS = {
    "add_relu": _forward(torch._add_relu, _MATRIX, _MATRIX),
    "addmm_activation": _forward(torch._addmm_activation, (6,), _MATRIX, (8, 6)),
    "assertion": _forward(lambda x: PROVIDED(x, [ASSERTION(x.any(), "it holds")]), _MATRIX),
    "attention_dropout": _both_ways(_dropped, *[(1, 2, 256, 64)] * 3),
    "attention_dropout_twice": _forward(_penalty, (1, 2, 8, 8)),
    "batch_norm_inference": _forward(
        lambda x, y: aten._native_batch_norm_legit_no_training(x, y, y, y, y, 0.1, 1e-5),
        *(_IMAGES, (3,)),
    ),
    "batch_norm_update_stats": _forward(
        lambda x, y, z: torch.batch_norm_update_stats(x, y, z, 0.1), _IMAGES, (3,), (3,)
    ),
    "bernoulli_each": _forward(lambda x: x.bernoulli_(_new(torch.float32, 8)), _MATRIX),
    "binomial": _forward(torch.binomial, _MATRIX, _MATRIX),
    "conv_tbc": _both_ways(torch.conv_tbc, (7, 2, 3), (3, 3, 4), (4,)),
    "dirichlet": _forward(torch._sample_dirichlet, _MATRIX),
    "dirichlet_grad": _forward(torch._dirichlet_grad, _MATRIX, _MATRIX, _MATRIX),
    "embedding_bag_backward": _forward(_bag_gradient, (4, 8)),
    "embedding_renorm": _forward(lambda x: torch.embedding_renorm_(x, _indices(3), 1, 2), _MATRIX),
    "fake_quantize": _both_ways(
        lambda x: torch.fake_quantize_per_tensor_affine(x, 0.1, 0, 0, 255), _MATRIX
    ),
    "fake_quantize_tensors": _forward(
        lambda x: torch.fake_quantize_per_tensor_affine(
            x, _new(torch.float32, 1), _new(torch.int32, 1), 0, 255
        ),
        _MATRIX,
    ),
    "fake_quantize_channels": _forward(
        lambda x: torch.fake_quantize_per_channel_affine(
            x, _new(torch.float32, 6), _new(torch.int32, 6), 0, 0, 255
        ),
        _MATRIX,
    ),
    "float8_product": _float8_product,
    "float8_by_recipes": _float8_by_recipes,
    "int4_weights": _forward(_int4_product, (6, 64), (2, 8, 2)),
    "jagged": _forward(_padded_and_back, _MATRIX),
    "sparse_indices": _compressed_and_back,
    "varlen_attention": _both_ways(_varlen, *[(256, 2, 64)] * 3),
    "widened_product": _forward(lambda x: torch.mm(x, x.T, torch.float32), _MATRIX),
    "widened_sum": _forward(lambda x: torch.addmm(x, x, x, torch.float32), (8, 8)),
    "foreach_norm": _forward(lambda x: torch._foreach_norm([x]), _MATRIX),
    "foreach_powsum": _forward(lambda x: torch._foreach_powsum([x]), _MATRIX),
    "fused_adagrad": _optimizer("adagrad", 3, lr_decay=0.1, eps=1e-8),
    "fused_adam": _optimizer("adam", 5, **_ADAM),
    "fused_adamw": _optimizer("adamw", 5, **_ADAM),
    "fused_sgd": _optimizer("sgd", 3, **_SGD),
    "gamma": _both_ways(torch._standard_gamma, _MATRIX),
    "glu_jvp": _forward(lambda x, y: aten.glu_jvp(x, y, y, 1), (6, 4), _MATRIX),
    "grouped_product": _both_ways(
        lambda x, y: torch._grouped_mm(x, y, _new(torch.int32, 2)), (16, 8), (2, 8, 8)
    ),
    "gru": _layer(nn.GRU, 5, 2, 8),
    "gru_cell": _layer(nn.GRUCell, 2, 8),
    "int8_product": lambda dtype: torch._int_mm(_INT8(32, 8), _INT8(8, 8)),
    "int8_weights": _forward(
        lambda x, scales: torch._weight_int8pack_mm(x, _INT8(8, 16), scales), (6, 16), (8,)
    ),
    "interleaved_views": _moving_offsets,
    "loss_scale": _forward(
        lambda x, y: torch._amp_update_scale_(x, _new(torch.int32, 1), y, 2.0, 0.5, 9), (1,), (1,)
    ),
    "flex_attention": _both_ways(_flex, *[(1, 2, 256, 64)] * 3),
    "optimization_barrier": _forward(lambda x: torch.tpu.ops.optimization_barrier([x]), _MATRIX),
    "ragged_dot": _both_ways(
        lambda x, y: torch.tpu.ops.ragged_dot(x, y, _indices(2)), (6, 8), (2, 8, 4)
    ),
    "lstm": _layer(nn.LSTM, 5, 2, 8),
    "lstm_cell": _layer(nn.LSTMCell, 2, 8),
    "masked_softmax": _both_ways(
        lambda x: torch._masked_softmax(x, _new(torch.bool, *_MATRIX), 1, 2), _MATRIX
    ),
    "multinomial_with_replacement": _forward(lambda x: x.multinomial(3, True), _MATRIX),
    "new_full": _filled_in_a_block,
    "observed_quantize": _forward(
        lambda x: torch.ao.quantization.FusedMovingAvgObsFakeQuantize().to("tpu")(x), _MATRIX
    ),
    "paged_attention_flat": _forward(_paged, (8, 6, 64), (8, 3, 64), (8, 3, 64), (9, 32, 384)),
    "paged_attention": _forward(_paged, (8, 4, 128), (8, 2, 128), (8, 2, 128), (9, 16, 4, 128)),
    "poisson": _forward(torch.poisson, _MATRIX),
    "polygamma_": _forward(lambda x: x.polygamma_(2), _MATRIX),
    "powsum": _forward(lambda x: aten.linalg__powsum(x, 3), _MATRIX),
    "random": _forward(lambda x: x.random_(), _MATRIX),
    "random_below": _forward(lambda x: x.random_(2), _MATRIX),
    "randperm": lambda dtype: torch.randperm(50, dtype=dtype, device="tpu"),
    "sample": _forward(_sample, _MATRIX),
    "score": _forward(lambda x: SCORE(x, _new(torch.int32, 6), 2), _MATRIX),
    "unscale": _forward(
        lambda x, y, z: torch._amp_foreach_non_finite_check_and_unscale_([x], y, z),
        *(_MATRIX, (1,), (1,)),
    ),
    "weight_norm": _both_ways(torch._weight_norm, _MATRIX, (6, 1)),
    **{
        f"antialiased_{mode}": _both_ways(
            partial(functional.interpolate, size=5, mode=mode, antialias=True), _IMAGES
        )
        for mode in ("bicubic", "lanczos")
    },
}
