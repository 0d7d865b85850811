"""Tiny quantized checkpoints and adapters, as compressed-tensors and PEFT write them."""

import copy
import json
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from tests.serving import models

_FLOAT8, _DYNAMIC = {"type": "float", "num_bits": 8}, {"strategy": "token", "dynamic": True}
_BLOCKS = {"strategy": "block", "block_structure": [128, 128]}
# A scheme for each layer: its weights, and its activations.
WEIGHTS_ONLY = [
    ({"num_bits": 8, "strategy": "channel"}, None),
    ({"num_bits": 8, "strategy": "group", "group_size": 128}, None),
    ({"num_bits": 4, "strategy": "group", "group_size": 128}, None),
    ({"num_bits": 4, "strategy": "group", "group_size": 32, "symmetric": False}, None),
    ({"num_bits": 4, "strategy": "channel"}, None),
    (_FLOAT8 | {"strategy": "channel"}, None),
]
WITH_ACTIVATIONS = [
    (_FLOAT8 | {"strategy": "channel"}, _FLOAT8 | _DYNAMIC),
    (_FLOAT8 | {"strategy": "tensor"}, _FLOAT8 | {"strategy": "tensor"}),
    (_FLOAT8 | _BLOCKS, _FLOAT8 | _DYNAMIC | {"strategy": "group", "group_size": 128}),
]
_SIZES = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 128, "initializer_range": 0.05}


def _calibrated(layer):
    from compressed_tensors.quantization.utils import calculate_qparams

    scheme, (rows, columns) = (
        layer.quantization_scheme,
        layer.weight_scale.reshape(len(layer.weight_scale), -1).shape,
    )
    blocks = layer.weight.data.unflatten(1, (columns, -1)).unflatten(0, (rows, -1))
    scale, zero = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), scheme.weights)
    for name, value in (
        ("weight_scale", scale),
        ("weight_zero_point", zero),
        ("input_scale", 0.02),
    ):
        if (parameter := getattr(layer, name, None)) is not None:
            parameter.data = torch.as_tensor(value).reshape(parameter.shape).to(parameter.dtype)


def compressed(schemes, folder, kind="llama"):
    """Its reference rounds the weights and the activations, and computes in float32."""
    from compressed_tensors import ModelCompressor, quantization

    path = models.tiny(kind, folder, num_hidden_layers=len(schemes), **_SIZES)
    model = models.reference(path)
    # SGLang looks for the size of blocks only in the scheme for all the other layers.
    groups = {
        f"group_{at}": {
            "targets": ["Linear" if weights is schemes[-1][0] else rf"re:.*layers\.{at}\..*_proj"],
            "weights": weights,
            "input_activations": inputs,
        }
        for at, (weights, inputs) in enumerate(schemes)
    }
    config = quantization.QuantizationConfig(config_groups=groups, ignore=["lm_head"])
    saved = copy.deepcopy(model)
    for each in (model, saved):
        quantization.apply_quantization_config(each, config)
        for layer in filter(lambda it: hasattr(it, "weight_scale"), each.modules()):
            _calibrated(layer)
    compressor = ModelCompressor.from_pretrained_model(saved)
    compressor.compress_model(saved)
    save_file(
        {name: each.contiguous() for name, each in saved.state_dict().items()},
        Path(path, "model.safetensors"),
    )
    compressor.update_config(path)
    return path


def float8(folder):
    """In the format whose `quant_method` is fp8, with a scale for each block."""
    path = compressed(WITH_ACTIVATIONS[2:], folder, "qwen3")
    weights, config = Path(path, "model.safetensors"), Path(path, "config.json")
    save_file(
        {n.replace("_scale", "_scale_inv"): e.clone() for n, e in load_file(weights).items()},
        weights,
    )
    described = {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": [128, 128],
    }
    config.write_text(
        json.dumps(json.loads(config.read_text()) | {"quantization_config": described})
    )
    return path


def adapter(base, folder, rank, targets):
    import peft

    torch.manual_seed(rank)
    config = peft.LoraConfig(r=rank, lora_alpha=rank * 2, target_modules=targets)
    model = peft.get_peft_model(copy.deepcopy(models.reference(base)), config)
    for name, parameter in model.named_parameters():
        if "lora_" in name:
            parameter.data.normal_(std=0.1)
    model.save_pretrained(folder, save_embedding_layers=False)
    models.REFERENCES[str(folder)] = model.eval()
    return str(folder)
