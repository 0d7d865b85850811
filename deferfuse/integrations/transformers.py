"""A default callback for Hugging Face's Trainer, which finds the device by itself."""

from types import ModuleType
from typing import Any

import torch
from transformers.trainer_callback import TrainerCallback

from deferfuse.compat import patches
from deferfuse.config import DEVICE_NAME

# Users store this key, in trainer_state.json. A Trainer without the callback ignores it.
_KEY = "TpuCallback"


class TpuCallback(TrainerCallback):
    """Keeps the device's random state in checkpoints, and evaluation's results off the device.

    The Trainer saves the generators of a fixed list of other devices, so dropout would draw other
    masks after a resume.
    """

    _resumed: dict[str, int] | None = None

    def on_init_end(self, args: Any, *_: Any, **__: Any) -> None:
        # Joined on the device, the predictions would give each batch a new shape to compile for.
        if args.device.type == DEVICE_NAME and args.eval_accumulation_steps is None:
            args.eval_accumulation_steps = 1

    def on_train_begin(self, args: Any, state: Any, *_: Any, **__: Any) -> None:
        saved = state.stateful_callbacks.get(_KEY) if state.global_step else None
        self._resumed = saved if args.device.type == DEVICE_NAME else None

    def on_step_begin(self, args: Any, state: Any, *_: Any, **__: Any) -> None:
        """By now the Trainer has skipped the batches that it had seen, and evaluated if asked."""
        saved, self._resumed = self._resumed, None
        if saved is not None:
            (generator,) = torch.get_device_module(DEVICE_NAME).default_generators
            # Only rank 0 writes the file. The ranks draw in step, but may have their own seeds.
            if args.process_index == 0:
                generator.manual_seed(saved["seed"])
            generator.set_offset(saved["draws"])

    def _note(self, args: Any, state: Any, *_: Any, **__: Any) -> None:
        """One of these events comes last before each checkpoint."""
        if args.device.type == DEVICE_NAME and self._resumed is None:
            (generator,) = torch.get_device_module(DEVICE_NAME).default_generators
            noted = {"seed": generator.initial_seed(), "draws": generator.get_offset()}
            state.stateful_callbacks[_KEY] = noted

    on_step_end = on_epoch_end = on_evaluate = _note


def adapt(trainer: ModuleType) -> None:
    patches.TRAINER_CALLBACKS.current(trainer).append(TpuCallback)
