"""A whole training step as one launch. Nothing is traced: the step is recorded, as any code is."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from deferfuse.compat.torch_internals import tree_leaves
from deferfuse.frontends.device import identity
from deferfuse.graph.cuts import Reason
from deferfuse.record import modes


def _loss_in(output: Any, targets: Any) -> Tensor:
    if targets is not None:
        return torch.nn.functional.mse_loss(output, targets)
    loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    if isinstance(loss, Tensor):
        return loss
    named = (getattr(output, name, None) for name in ("logits", "sample"))
    for candidate in (*named, *tree_leaves(output)):
        if isinstance(candidate, Tensor):
            return candidate.mean()
    raise TypeError(f"The model gave a {type(output).__name__}, in which there is no loss.")


class SingleTraceTrainer:
    """With no optimizer, a step leaves its gradients in each parameter's `grad`.

    `compile_fn` is never called, since a step needs no compiler of the user's.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        optimizer: Any = None,
        compile_fn: Callable[..., Any] | None = None,
        compute_loss_fn: Callable[..., Tensor] | None = None,
    ) -> None:
        if isinstance(optimizer, torch.optim.Optimizer):
            raise TypeError(
                "The optimizer must be one of torch.tpu.optimizers, not of torch.optim."
            )
        self.model, self.optimizer, self._compute_loss = model, optimizer, compute_loss_fn
        self._group = None if optimizer is None else optimizer.init_param_group(self.params)

    @property
    def params(self) -> dict[str, Tensor]:
        return dict(self.model.named_parameters())

    @property
    def param_group(self) -> Any:
        return self.params if self._group is None else self._group

    def _loss(self, inputs: Any, targets: Any) -> Tensor:
        keywords = dict(inputs) if isinstance(inputs, Mapping) else {}
        arguments = (
            tuple(inputs) if isinstance(inputs, list | tuple) else (inputs,) * (not keywords)
        )
        if self._compute_loss is not None:
            return self._compute_loss(self.model, arguments, keywords)
        return _loss_in(self.model(*arguments, **keywords), targets)

    def _record(self, inputs: Any, targets: Any) -> Tensor:
        parameters = self.params
        trained = {name: each for name, each in parameters.items() if each.requires_grad}
        with torch.enable_grad():
            loss = self._loss(inputs, targets)
        found = torch.autograd.grad(loss, list(trained.values()), materialize_grads=True)
        if self._group is None:
            for parameter, gradient in zip(trained.values(), found, strict=True):
                parameter.grad = gradient
            return loss.detach()
        with torch.no_grad():
            group = self.optimizer(self._group, dict(zip(trained, found, strict=True)))
            for name, parameter in trained.items():
                parameter.copy_(group.params[name])
        self._group = dataclasses.replace(group, params=parameters)
        return loss.detach()

    def make_compiled_train_step(
        self,
        example_inputs: Any,
        example_targets: Any = None,
        compile_fn: Callable[..., Any] | None = None,
    ) -> Callable[..., Tensor]:
        """The step takes inputs and targets of any size, and gives the loss."""

        def train_step(inputs: Any, targets: Any = None) -> Tensor:
            with modes.set_eager_mode(modes.EagerMode.DEFER_AND_FUSE):
                loss = self._record(inputs, targets)
            if identity.is_active():
                from deferfuse.frontends.device.threads import own_cuts

                own_cuts().cut(Reason.OPTIMIZER_STEP)
            return loss

        return train_step
