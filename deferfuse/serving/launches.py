"""A function that serving launches again and again, always on the same sizes."""

import logging
import warnings
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from deferfuse.config import DEVICE_NAME
from deferfuse.diagnostics.scopes import exact_shapes
from deferfuse.errors import RecompileWarning
from deferfuse.frontends.device.scopes import spmd_safe
from deferfuse.frontends.device.threads import own_cuts
from deferfuse.frontends.dynamo.frozen import Frozen
from deferfuse.frontends.dynamo.segments import Refused
from deferfuse.record.modes import EagerMode, set_eager_mode

Function = Callable[..., Sequence[Tensor]]
_logger = logging.getLogger(__name__)


def warn_of_stalls() -> None:
    message = "A serving step compiled, or was not one launch. deferfuse.explain() says why."
    warnings.warn(message, RecompileWarning, stacklevel=1)


@spmd_safe
def _recorded(function: Callable[[], Sequence[Tensor]]) -> Sequence[Tensor]:
    cuts = own_cuts()
    cuts.keep_whole()
    # The engines have checked the tokens, and a check here would wait for the step before.
    recorded, cuts.trusts_indices = cuts.tape.counts()[0], True
    try:
        results = function()
    finally:
        cuts.trusts_indices = False
    now, pending = cuts.tape.counts()
    if now - pending != recorded:
        warn_of_stalls()
    return results


def launch(function: Function, *arguments: np.ndarray | Tensor) -> Sequence[Tensor]:
    """It does not wait."""
    with torch.no_grad(), set_eager_mode(EagerMode.DEFER_AND_FUSE), exact_shapes():
        tensors = [torch.as_tensor(each).to(DEVICE_NAME) for each in arguments]
        return _recorded(lambda: function(*tensors))


class Repeated:
    """Its Python runs only once, if all that it does is to call ops."""

    def __init__(self, function: Function) -> None:
        self._function = function
        # The process group must see each collective.
        is_alone = not torch.distributed.is_initialized() or torch.distributed.get_world_size() == 1
        self._may_freeze = is_alone

    def __call__(self, *tensors: Tensor) -> Sequence[Tensor]:
        if self._may_freeze:
            self._may_freeze = False
            try:
                results = (frozen := Frozen(self._function, *tensors))(*tensors)
            except Refused as reason:
                _logger.warning("The model's Python will run at every step, since %s.", reason)
            else:
                self._function = frozen
                return results
        return self._function(*tensors)
