"""The `mode` and `options` of `torch.compile`. All are accepted, so that scripts run unchanged.

Inductor's do not apply to XLA. TorchTPU's ask for what the device decides for itself: when to
compile in the background, what to cache, and which sizes to pad.
"""

from dataclasses import dataclass, field
from typing import Any

from torch import fx

_COUNTS = {"num_dynamic_buckets": 8, "bucket_size": 2**31}
_TORCH_TPU = (*_COUNTS, "async_compile", "serializable", "debug_callback", "custom_module_name")
_NOT_KEPT = ("stablehlo_forward_text", "stablehlo_backward_text", "compiled_executables")


@dataclass
class Graphs:
    """What `debug_callback` is given. The backward graph is added at the first backward pass."""

    pre_autograd_fx_code: list[str] = field(default_factory=list)
    pre_autograd_fx_readable: list[str] = field(default_factory=list)
    post_autograd_fx_forward_code: list[str] = field(default_factory=list)
    post_autograd_fx_forward_readable: list[str] = field(default_factory=list)
    post_autograd_fx_backward_code: list[str] = field(default_factory=list)
    post_autograd_fx_backward_readable: list[str] = field(default_factory=list)

    def note(self, stage: str, module: fx.GraphModule) -> None:
        getattr(self, f"{stage}_code").append(module.code)
        getattr(self, f"{stage}_readable").append(module.print_readable(print_output=False))

    def __getattr__(self, name: str) -> Any:
        if name not in _NOT_KEPT:
            raise AttributeError(name)
        raise NotImplementedError(
            f"There is no {name}: a graph is compiled later, with the rest of its region. "
            "Use deferfuse.stablehlo()."
        )

    def __str__(self) -> str:
        return "\n".join(text for name in vars(self) if "code" in name for text in vars(self)[name])


def check(mode: str | None, options: dict[str, Any]) -> None:
    from deferfuse.compat import dynamo

    if mode is not None and mode not in (modes := dynamo.inductor_modes()):
        raise ValueError(f"The mode of torch.compile must be one of {list(modes)}, not {mode!r}.")
    known = [*_TORCH_TPU, *dynamo.inductor_options()] if options else []
    if unknown := [name for name in options if name.replace("-", "_") not in known]:
        raise ValueError(
            f'The backend "tpu" has no option {unknown[0]!r}. '
            "XLA's options go in torch.tpu.compiler.custom_compiler_options."
        )
    for name, most in _COUNTS.items():
        if (count := options.get(name)) is not None and not (
            type(count) is int and 1 <= count <= most
        ):
            raise ValueError(f"The option {name} must be from 1 to {most}, not {count!r}.")
    if (callback := options.get("debug_callback")) is not None and not callable(callback):
        raise TypeError(f"The option debug_callback must be callable, not {callback!r}.")
