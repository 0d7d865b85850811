"""SGLang imports torchvision, whose build on PyPI cannot load its ops beside torch for the CPU."""

import importlib.util
from types import ModuleType

import torch

# torchvision's import fails unless these exist. A language model calls neither.
_OPS = ("nms", "qnms")


def adapt(module: ModuleType) -> None:
    for name in _OPS if importlib.util.find_spec("sglang") else ():
        if not hasattr(torch.ops.torchvision, name):
            schema = "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor"
            torch.library.define(f"torchvision::{name}", schema)
