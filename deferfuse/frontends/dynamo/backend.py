"""The Dynamo backend "tpu". Importing this imports neither Dynamo nor jax."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from deferfuse.compat import patches
from deferfuse.compat.torch_internals import without_modes
from deferfuse.config import DEVICE_NAME
from deferfuse.frontends.device import registration
from deferfuse.frontends.dynamo import fakes

fakes.register()


def _uses_device(module: Any, inputs: Sequence[Any]) -> bool:
    from deferfuse.compat.torch_internals import tree_leaves

    examples = [node.meta.get("example_value") for node in module.graph.nodes]
    return any(
        isinstance(leaf, torch.Tensor) and leaf.device.type == DEVICE_NAME
        for leaf in tree_leaves([inputs, examples])
    )


def _check_settings(mode: str | None, options: dict[str, Any] | None) -> None:
    """Inductor's settings are accepted, so that scripts run unchanged. None applies to XLA."""
    from deferfuse.compat import dynamo

    if mode is not None and mode not in (modes := dynamo.inductor_modes()):
        raise ValueError(f"The mode of torch.compile must be one of {list(modes)}, not {mode!r}.")
    known = dynamo.inductor_options() if options else []
    if unknown := [name for name in options or {} if name.replace("-", "_") not in known]:
        raise ValueError(
            f'The backend "tpu" has no option {unknown[0]!r}. '
            "XLA's options go in torch.tpu.compiler.custom_compiler_options."
        )


def backend(
    module: Any,
    inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: dict[str, Any] | None = None,
) -> Callable[..., Any]:
    """What `torch.compile(backend="tpu")` calls. A graph with no `tpu` tensor runs as it is."""
    _check_settings(mode, options)
    if not _uses_device(module, inputs):
        return module.forward
    with without_modes():
        registration.activate()
    from deferfuse.frontends.dynamo.training import compile_graph

    return compile_graph(module, inputs)


def _choose(
    inductor: Callable[..., Any], wrapper: Any, module: Any, inputs: Sequence[Any], **keywords: Any
) -> Any:
    if _uses_device(module, inputs):
        return backend(module, inputs)
    return inductor(wrapper, module, inputs, **keywords)


def stand_in_for_inductor() -> None:
    """Make plain `torch.compile` use this backend for graphs with `tpu` tensors, and no others."""
    patches.INDUCTOR.wrap(_choose)
