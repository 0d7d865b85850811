"""Tells Accelerate, and so Hugging Face's Trainer, that the device can be distributed and sharded.

Accelerate has a fixed list of such devices. On any other, each process would silently train alone.
Its kind for CPU clusters is the one that assumes nothing about the device.
"""

from collections.abc import Callable
from types import ModuleType
from typing import Any
from unittest import mock

import torch

from deferfuse import config
from deferfuse.compat import patches
from deferfuse.config import DEVICE_NAME
from deferfuse.frontends.device.request import is_default


def _is_ours(state: Any) -> bool:
    return bool(state.device.type == DEVICE_NAME)


def adapt(module: ModuleType) -> None:
    kinds = module.DistributedType

    def prepare_backend(
        original: Callable[..., Any], state: Any, cpu: bool = False, *arguments: Any, **options: Any
    ) -> Any:
        backend, kind = original(state, cpu, *arguments, **options)
        is_settled = cpu or kind != kinds.NO or state.device is not None or not is_default()
        if is_settled or config.local_rank() is None or config.world_size() <= 1:
            return backend, kind
        state.device = torch.device(DEVICE_NAME, 0)
        return backend or config.BACKEND_NAME, kinds.MULTI_CPU

    def shard(original: Callable[..., None], state: Any, *arguments: Any, **options: Any) -> None:
        original(state, *arguments, **options)
        plugin = options.get("fsdp_plugin")
        if plugin is None or state.distributed_type != kinds.MULTI_CPU or not _is_ours(state):
            return
        if plugin.fsdp_version != 2:
            raise NotImplementedError("The tpu device shards with FSDP2. Set fsdp_version to 2.")
        if state.mixed_precision != "no":
            plugin.set_mixed_precision(state.mixed_precision)
        state.fsdp_plugin = plugin
        state.distributed_type = module.PartialState().distributed_type = kinds.FSDP

    def allow_float16(
        original: Callable[..., None], self: Any, *arguments: Any, **options: Any
    ) -> None:
        chosen = module.AcceleratorState.mixed_precision.fget

        def is_hidden(state: Any) -> bool:
            # The state itself must see it, and has no Accelerator while it is being made.
            return "state" in vars(self) and chosen(state) == "fp16" and _is_ours(state)

        hiding = property(lambda state: "no" if is_hidden(state) else chosen(state))
        with mock.patch.object(module.AcceleratorState, "mixed_precision", hiding):
            original(self, *arguments, **options)
        if is_hidden(self.state):
            settings = {} if self.scaler_handler is None else self.scaler_handler.to_kwargs()
            self.native_amp, self.scaler = True, torch.amp.GradScaler(DEVICE_NAME, **settings)

    patches.ACCELERATE.wrap(prepare_backend, module)
    patches.ACCELERATE_STATE.wrap(shard, module)
    patches.ACCELERATE_START.wrap(allow_float16, module)
