"""Linear layers whose weights stay narrow: FP8, and int8 and int4 beside wide activations.

Both engines load such a checkpoint into tensors of the same names, and then rearrange them for
CUDA's kernels. `prepare` and `multiply` take the place of that, and of the kernels.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from deferfuse.compat.engine_layers import forbid_updates
from deferfuse.numerics.floats import SCALED_BLOCK
from deferfuse.ops.registry import aten
from deferfuse.record.modes import EagerMode, set_eager_mode
from deferfuse.serving.refusals import refuse

Product = Callable[[Tensor], Tensor]
_FLOAT8 = torch.float8_e4m3fn
_MOST, _UNLOADED = torch.finfo(_FLOAT8).max, torch.finfo(torch.float32).min
_INT4_GROUPS, _INT4_ROWS, _INT4_TILES = (256, 128, 64, 32), 8, 2


def check_checkpoint(
    method: str | None, config: Mapping[str, Any] | None, has_experts: bool
) -> None:
    """`config` is the checkpoint's `quantization_config`."""
    if method is None:
        return
    config = config or {}
    sparsity = config.get("sparsity_config") or {}
    lacking = {
        f"the quantization {method}": method not in ("fp8", "compressed-tensors"),
        "quantizing a model while it loads": not config,
        "quantized experts": has_experts,
        "transform_config": config.get("transform_config"),
        "sparsity_config": sparsity.get("targets") or sparsity.get("format", "dense") != "dense",
    }
    for group in config.get("config_groups", {}).values():
        weights, inputs = group.get("weights") or {}, group.get("input_activations")
        kind = f"{weights.get('type')}{weights.get('num_bits')}"
        for name, is_used in {
            f"weights of {kind}": weights and kind not in ("float8", "int8", "int4"),
            "groups of float8": kind == "float8" and "group" in weights["strategy"],
            f"quantized activations with {kind}": inputs and kind != "float8",
            "quantized outputs": group.get("output_activations"),
            "quantized embeddings": "Embedding" in group["targets"],
            "actorder=group": str(weights.get("actorder")).lower() in ("true", "group", "dynamic"),
        }.items():
            lacking[name] = lacking.get(name) or is_used
    refuse(lacking)


def _widened_product(
    levels: Tensor, scales: Tensor, zeros: Tensor | None, block: tuple[int, int], rows: Tensor
) -> Tensor:
    """For any weights that have a scale for each `block`."""

    def spread(array: Tensor) -> Tensor:
        whole = array.repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)
        return whole[: levels.shape[0], : levels.shape[1]].float()

    values = levels.float() if zeros is None else levels.float() - spread(zeros)
    return functional.linear(rows, (values * spread(scales)).to(rows.dtype))


def _float8_product(
    weight: Tensor, scales: Tensor, fixed: Tensor | None, width: int, rows: Tensor
) -> Tensor:
    """Without a `fixed` scale, each token has one for every `width` of its features."""
    blocks = functional.pad(rows.float(), (0, -rows.shape[1] % width)).unflatten(1, (-1, width))
    own = blocks.abs().amax(2).clamp(min=1e-10) / _MOST
    own = own if fixed is None else fixed.expand_as(own)
    narrow = (blocks / own[:, :, None]).clamp(-_MOST, _MOST).to(_FLOAT8).flatten(1)
    factors = narrow[:, : rows.shape[1]], weight.T, own, scales.T
    product: Tensor = aten._scaled_mm(*factors, out_dtype=rows.dtype)
    return product


def _of_float8(layer: Any, quantizes_inputs: bool, block: tuple[int, int] | None) -> Product:
    weight = layer.weight.data
    scales = getattr(
        layer, "weight_scale_inv" if hasattr(layer, "weight_scale_inv") else "weight_scale"
    ).data
    if scales.max().item() == _UNLOADED:
        raise ValueError("The engine's code for this model has not loaded the weights' scales.")
    if scales.dim() < 2:
        # Where the checkpoint has the layers fused too, only the first scale was loaded.
        scales = torch.where(scales == _UNLOADED, scales[0], scales)
        widths = layer.logical_widths
        scales = torch.cat([scales[at].expand(each, 1) for at, each in enumerate(widths)])
    if not quantizes_inputs or block not in (None, (SCALED_BLOCK, SCALED_BLOCK)):
        return partial(_widened_product, weight, scales, None, block or (1, weight.shape[1]))
    fixed = getattr(layer, "input_scale", None)
    fixed = None if fixed is None else fixed.data.max()
    return partial(_float8_product, weight, scales, fixed, block[1] if block else weight.shape[1])


def _unpacked(words: Tensor, bits: int) -> Tensor:
    """A word has the lowest bits first, and half the range has been added to each level."""
    shifts = torch.arange(0, 32, bits, dtype=torch.int32, device=words.device)
    return (words[:, :, None] >> shifts & 2**bits - 1).flatten(1) - 2 ** (bits - 1)


def _of_integers(layer: Any, bits: int, dtype: torch.dtype) -> Product:
    depth = getattr(layer, "input_size_per_partition", layer.input_size)
    levels = _unpacked(layer.weight_packed.data, bits)[:, :depth]
    layer.weight_packed.data = layer.weight_packed.data.new_empty(0)
    scales, zeros = layer.weight_scale.data, getattr(layer, "weight_zero_point", None)
    zeros = None if zeros is None else _unpacked(zeros.data.T, bits).T[: len(levels)]
    group = levels.shape[1] // scales.shape[1]
    if bits == 8 and zeros is None and scales.shape[1] == 1:
        weight, by_row = levels.to(torch.int8), scales[:, 0].clone()
        return lambda rows: aten._weight_int8pack_mm(rows, weight, by_row)
    size = next((each for each in _INT4_GROUPS if group % each == 0), None)
    if bits == 8 or size is None or len(levels) % _INT4_ROWS:
        return partial(_widened_product, levels.to(torch.int8), scales, zeros, (1, group))
    pairs = (levels[:, ::2] + 8) << 4 | levels[:, 1::2] + 8
    packed = aten._convert_weight_to_int4pack(pairs.to(torch.uint8), _INT4_TILES)
    offsets = torch.zeros_like(scales) if zeros is None else -zeros * scales
    both = torch.stack([scales.T, offsets.T], 2).repeat_interleave(group // size, 0).to(dtype)
    return lambda rows: aten._weight_int4pack_mm(rows, packed, size, both)


def prepare(method: Any, layer: Any) -> None:
    """`method` is the engine's for this layer. Only compressed-tensors has a scheme."""
    scheme = getattr(layer, "scheme", None) or method
    forbid_updates(layer, "Serving on the tpu device does not support updating quantized weights.")
    with set_eager_mode(EagerMode.DEFER_AND_FUSE):
        if hasattr(layer, "weight_packed"):
            bits = int(32 / scheme.pack_factor)
            layer.narrow_product = _of_integers(layer, bits, layer.weight_scale.dtype)
        else:
            block = getattr(scheme, "weight_block_size", None)
            quantizes_inputs = "A16" not in type(scheme).__name__
            layer.narrow_product = _of_float8(layer, quantizes_inputs, block and tuple(block))
    torch.accelerator.synchronize()


def multiply(method: Any, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
    product: Tensor = layer.narrow_product(x.flatten(0, -2)).unflatten(0, x.shape[:-1])
    return product if bias is None else product + bias
