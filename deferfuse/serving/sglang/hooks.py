"""What the plugin replaces, through SGLang's own registry of hooks."""

from typing import Any

import torch
from sglang.srt.lora.backend.lora_registry import register_lora_backend
from sglang.srt.plugins.hook_registry import HookRegistry, HookType
from sglang.srt.runtime_context import get_device
from torch import Tensor

from deferfuse.compat import patches
from deferfuse.serving import processes, quantized
from deferfuse.serving.sglang import adapters, drafts, experts, refusals, worker


def _take_chip(*_: Any, **__: Any) -> None:
    processes.take_chip(get_device().gpu_id)


def _soft_cap(logits: Tensor, cap: float) -> Tensor:
    return logits.div_(cap).tanh_().mul_(cap)


def register() -> None:
    register_lora_backend("torch_native")(lambda: adapters.Products)
    for patch, hook, kind in (
        (patches.SGLANG_WORKER, worker.Worker, HookType.REPLACE),
        (patches.SGLANG_RUNNER, worker.Runner, HookType.REPLACE),
        (patches.SGLANG_MEMORY, worker.cache_bytes, HookType.REPLACE),
        (patches.SGLANG_EXPERTS, experts.mixed, HookType.REPLACE),
        (patches.SGLANG_SOFT_CAP, _soft_cap, HookType.REPLACE),
        (patches.SGLANG_REQUESTS, refusals.check_request, HookType.BEFORE),
        (patches.SGLANG_OPTIONS, refusals.check_arguments, HookType.BEFORE),
        (patches.SGLANG_PROCESS, _take_chip, HookType.BEFORE),
        (patches.SGLANG_GRAMMARS, lambda batch: batch.has_grammar, HookType.REPLACE),
        (patches.SGLANG_NGRAM_OPTIONS, drafts.resolve_options, HookType.REPLACE),
        (patches.SGLANG_NGRAM_WORKER, lambda *_: drafts.Worker, HookType.REPLACE),
        (patches.SGLANG_DRAFT_PLACES, drafts.assign_places, HookType.REPLACE),
        (patches.SGLANG_ACTIVATIONS, lambda usual, *_: [*usual, torch.float32], HookType.AFTER),
        (patches.SGLANG_CAPABILITY, lambda *_, **__: True, HookType.REPLACE),
        *((each, quantized.prepare, HookType.REPLACE) for each, _ in patches.SGLANG_QUANTIZED),
        *((each, quantized.multiply, HookType.REPLACE) for _, each in patches.SGLANG_QUANTIZED),
    ):
        HookRegistry.register(patch.target.replace(":", "."), hook, kind)
