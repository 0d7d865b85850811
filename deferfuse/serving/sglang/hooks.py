"""What the plugin replaces, through SGLang's own registry of hooks."""

from typing import Any

from sglang.srt.plugins.hook_registry import HookRegistry, HookType
from sglang.srt.runtime_context import get_device
from torch import Tensor

from deferfuse.compat import patches
from deferfuse.serving import processes
from deferfuse.serving.sglang import experts, refusals, worker


def _take_chip(*_: Any, **__: Any) -> None:
    processes.take_chip(get_device().gpu_id)


def _soft_cap(logits: Tensor, cap: float) -> Tensor:
    return logits.div_(cap).tanh_().mul_(cap)


def register() -> None:
    for patch, hook, kind in (
        (patches.SGLANG_WORKER, worker.Worker, HookType.REPLACE),
        (patches.SGLANG_RUNNER, worker.Runner, HookType.REPLACE),
        (patches.SGLANG_MEMORY, worker.cache_bytes, HookType.REPLACE),
        (patches.SGLANG_EXPERTS, experts.mixed, HookType.REPLACE),
        (patches.SGLANG_SOFT_CAP, _soft_cap, HookType.REPLACE),
        (patches.SGLANG_REQUESTS, refusals.check_request, HookType.BEFORE),
        (patches.SGLANG_PROCESS, _take_chip, HookType.BEFORE),
    ):
        HookRegistry.register(patch.target.replace(":", "."), hook, kind)
