"""Gives torchao's int4 weights the format whose product the device has."""

from collections.abc import Callable
from dataclasses import replace
from types import ModuleType
from typing import Any
from unittest import mock

import torch

from deferfuse.compat import patches
from deferfuse.config import DEVICE_NAME
from deferfuse.tpu.devices import get_device_capability


def _quantize(original: Callable[..., Any], weight: torch.Tensor, config: Any) -> Any:
    if weight.device.type != DEVICE_NAME or weight.size(-1) % config.group_size:
        return original(weight, config)
    formats = type(config.int4_packing_format)
    packed = "tile_packed_to_4d" if formats is str else formats.TILE_PACKED_TO_4D
    with mock.patch.object(torch.cuda, "get_device_capability", get_device_capability):
        return original(weight.bfloat16(), replace(config, int4_packing_format=packed))


def adapt(module: ModuleType) -> None:
    patches.TORCHAO_INT4.wrap(_quantize, module)
