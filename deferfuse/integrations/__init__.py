"""Adapters for libraries that must be told about the `tpu` device. docs/porting.md lists them.

None of these libraries has an entry point for a device, so each adapter is applied when its
library is imported. A program that imports none of them pays nothing.
"""

import importlib
import warnings
from functools import partial
from types import ModuleType

from deferfuse import config
from deferfuse.compat.imports import when_imported
from deferfuse.frontends.device import identity

# A library's module, and the adapter whose `adapt` takes it.
_ADAPTERS = {
    "accelerate.accelerator": "accelerate",
    "fbgemm_gpu": "fbgemm",
    "helion.runtime": "helion",
    "lightning.fabric": "lightning",
    "lightning.pytorch": "lightning",
    "lightning_fabric": "lightning",
    "pytorch_lightning": "lightning",
    "ray.air._internal.device_manager.tpu": "ray",
    "safetensors": "safetensors",
    "safetensors.torch": "safetensors",
    "torch.nn.attention.flex_attention": "flex_attention",
    "torch.utils.flop_counter": "flop_counter",
    "torchao.quantization.quant_api": "torchao",
    "torchtitan.config.configs": "torchtitan",
    "torchvision.extension": "sglang",
    "transformers.generation.continuous_batching.requests": "continuous_batching",
    "transformers.generation.continuous_batching.utils": "continuous_batching",
    "transformers.trainer": "transformers",
    "transformers.utils.import_utils": "availability",
}


def _adapt(adapter: str, module: ModuleType) -> None:
    try:
        importlib.import_module(f"{__name__}.{adapter}").adapt(module)
    except Exception as error:
        # A release that the adapter does not know must still import, for use on other devices.
        warnings.warn(
            f"deferfuse could not tell {module.__name__} about the tpu device: {error!r}",
            stacklevel=2,
        )


def install() -> None:
    if identity.is_registered:
        when_imported({name: partial(_adapt, adapter) for name, adapter in _ADAPTERS.items()})
        if packages := config.cuda_packages():
            importlib.import_module(f"{__name__}.cuda").install(packages)
