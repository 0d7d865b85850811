"""Optimizers that keep no state: a step takes a group of tensors, and gives a new one.

The arithmetic is that of `torch.optim`, on copies. A copy costs nothing once its source is dead.
"""

import abc
import dataclasses
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim.adamw import adamw
from torch.optim.sgd import sgd

from deferfuse.compat import torch_internals

Tensors = dict[str, Tensor]


@dataclasses.dataclass
class _Group:
    """Each table is by a parameter's name."""

    params: Tensors
    opt_state_m: Tensors = dataclasses.field(default_factory=dict)
    opt_steps: Tensors = dataclasses.field(default_factory=dict)


@dataclasses.dataclass
class _AdamGroup:
    params: Tensors
    opt_state_m: Tensors = dataclasses.field(default_factory=dict)
    opt_state_v: Tensors = dataclasses.field(default_factory=dict)
    opt_steps: Tensors = dataclasses.field(default_factory=dict)
    opt_state_v_max: Tensors = dataclasses.field(default_factory=dict)


for _kind in (_Group, _AdamGroup):
    torch_internals.register_dataclass(_kind)


class Optimizer(abc.ABC):
    """A subclass has a `ParamGroup`, whose `params` are the parameters by name."""

    ParamGroup: ClassVar[Any]

    def __init__(self, lr: float = 0.001, weight_decay: float = 0.0) -> None:
        self.lr, self.weight_decay = lr, weight_decay
        self._settings: dict[str, Any] = {"lr": lr, "weight_decay": weight_decay}

    @property
    def defaults(self) -> Mapping[str, Any]:
        return MappingProxyType(self._settings)

    @abc.abstractmethod
    def init_param_group(self, params: Tensors | torch.nn.Module) -> Any: ...

    @abc.abstractmethod
    def step(self, param_group: Any, grads: Tensors) -> Any: ...

    def __call__(self, param_group: Any, grads: Tensors) -> Any:
        return self.step(param_group, grads)


class _OfTorch(Optimizer):
    def _settle(self, arguments: dict[str, Any], like: Any, **checked: Any) -> None:
        """`arguments` are the constructor's. `like`, PyTorch's own class, raises at bad ones."""
        settings = {name: each for name, each in arguments.items() if name != "self"}
        Optimizer.__init__(self, settings["lr"], settings["weight_decay"])
        like([torch.zeros(1, 1, device="cpu")], self.lr, weight_decay=self.weight_decay, **checked)
        self._settings = settings

    def _states(self) -> tuple[str, ...]:
        return ("opt_state_m",)

    @abc.abstractmethod
    def _update(self, gradient: Tensor, parameter: Tensor, steps: Tensor, *states: Tensor) -> None:
        """In place. `steps` has not yet counted this one, and must."""

    def init_param_group(self, params: Tensors | torch.nn.Module) -> Any:
        given = dict(params.named_parameters() if isinstance(params, torch.nn.Module) else params)
        dtype = torch.bfloat16 if self._settings.get("use_bfloat16_moments") else None
        tables = {
            state: {name: torch.zeros_like(each, dtype=dtype) for name, each in given.items()}
            for state in self._states()
        }
        steps = {name: each.new_zeros((), dtype=torch.float32) for name, each in given.items()}
        return self.ParamGroup(params=given, opt_steps=steps, **tables)

    @torch.no_grad()
    def step(self, param_group: Any, grads: Tensors) -> Any:
        """A parameter that has no gradient stays as it is."""
        if unknown := [name for name in grads if name not in param_group.params]:
            raise KeyError(f"There is a gradient for {unknown[0]!r}, but no such parameter.")
        names = "params", "opt_steps", *self._states()
        tables = [dict(getattr(param_group, name)) for name in names]
        scale, found_inf = map(self._settings.get, ("grad_scale", "found_inf"))
        for name, gradient in grads.items():
            if gradient is None:
                continue
            old = [table[name] for table in tables]
            new = [each.clone() for each in old[:2]]
            new += [each.to(old[0].dtype, copy=True) for each in old[2:]]
            gradient = gradient.to_dense().to(old[0].dtype)
            self._update(gradient if scale is None else gradient / scale, *new)
            for table, before, after in zip(tables, old, new, strict=True):
                after = after.to(before.dtype)
                table[name] = after if found_inf is None else after.where(found_inf == 0, before)
        return dataclasses.replace(param_group, **dict(zip(names, tables, strict=True)))

    def _pick(self, *names: str) -> dict[str, Any]:
        return {name: self._settings[name] for name in ("lr", "weight_decay", *names)}


class AdamW(_OfTorch):
    ParamGroup = _AdamGroup

    def __init__(
        self,
        lr: float = 0.001,
        weight_decay: float = 0.01,
        beta1: float = 0.9,
        beta2: float = 0.999,
        eps: float = 1e-08,
        use_bfloat16_moments: bool = True,
        amsgrad: bool = False,
        maximize: bool = False,
        foreach: bool | None = False,
        capturable: bool = True,
        differentiable: bool = False,
        fused: bool | None = False,
        grad_scale: Tensor | None = None,
        found_inf: Tensor | None = None,
    ) -> None:
        if differentiable:
            raise NotImplementedError("torch.tpu.optimizers.AdamW cannot be differentiable.")
        self._settle(locals(), torch.optim.AdamW, betas=(beta1, beta2), eps=eps)

    def _states(self) -> tuple[str, ...]:
        return "opt_state_m", "opt_state_v", *["opt_state_v_max"] * self._settings["amsgrad"]

    def _update(self, gradient: Tensor, parameter: Tensor, steps: Tensor, *states: Tensor) -> None:
        lists = [parameter], [gradient], [states[0]], [states[1]], list(states[2:]), [steps]
        settings = self._pick("beta1", "beta2", "eps", "amsgrad", "maximize")
        adamw(*lists, foreach=False, capturable=not parameter.is_cpu, **settings)


class Sgd(_OfTorch):
    ParamGroup = _Group

    def __init__(
        self,
        lr: float = 0.001,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        maximize: bool = False,
        foreach: bool | None = False,
        fused: bool | None = True,
        grad_scale: Tensor | None = None,
        found_inf: Tensor | None = None,
        has_sparse_grad: bool = False,
    ) -> None:
        self._settle(
            locals(), torch.optim.SGD, momentum=momentum, dampening=dampening, nesterov=nesterov
        )

    def _states(self) -> tuple[str, ...]:
        return ("opt_state_m",) if self._settings["momentum"] else ()

    def _update(self, gradient: Tensor, parameter: Tensor, steps: Tensor, *states: Tensor) -> None:
        settings = self._pick("momentum", "dampening", "nesterov", "maximize")
        if states and settings["dampening"]:
            # The first step is not dampened. This start makes up for it, with no branch.
            first = (
                -gradient if settings["maximize"] else gradient
            ) + self.weight_decay * parameter
            start = first * (settings["dampening"] / settings["momentum"])
            states[0].copy_(start.where(steps == 0, states[0]))
        sgd([parameter], [gradient], [*states, None][:1], foreach=False, **settings)
        steps += 1


class Muon(_OfTorch):
    ParamGroup = _Group

    def __init__(
        self,
        lr: float = 0.001,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = (3.4445, -4.7750, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
        use_bfloat16_moments: bool = False,
        foreach: bool | None = False,
        has_complex: bool = False,
    ) -> None:
        self._settle(locals(), torch.optim.Muon, momentum=momentum, adjust_lr_fn=adjust_lr_fn)

    def _update(self, gradient: Tensor, parameter: Tensor, steps: Tensor, *states: Tensor) -> None:
        names = "momentum", "nesterov", "ns_coefficients", "eps", "ns_steps", "adjust_lr_fn"
        settings = self._pick(*names, "has_complex")
        torch_internals.muon([parameter], [gradient], list(states), **settings)
        steps += 1
