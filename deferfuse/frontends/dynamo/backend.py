"""The Dynamo backend "tpu". Importing this imports neither Dynamo nor jax."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from deferfuse.compat import patches
from deferfuse.compat.torch_internals import without_modes
from deferfuse.config import DEVICE_NAME
from deferfuse.frontends.device import registration
from deferfuse.frontends.dynamo import fakes, settings

fakes.register()


def _uses_device(module: Any, inputs: Sequence[Any]) -> bool:
    from deferfuse.compat.torch_internals import tree_leaves

    examples = [node.meta.get("example_value") for node in module.graph.nodes]
    return any(
        isinstance(leaf, torch.Tensor) and leaf.device.type == DEVICE_NAME
        for leaf in tree_leaves([inputs, examples])
    )


def backend(
    module: Any,
    inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: dict[str, Any] | None = None,
) -> Callable[..., Any]:
    """What `torch.compile(backend="tpu")` calls. A graph with no `tpu` tensor runs as it is."""
    settings.check(mode, options or {})
    if not _uses_device(module, inputs):
        return module.forward
    with without_modes():
        registration.activate()
    from deferfuse.frontends.dynamo.training import compile_graph

    if (callback := (options or {}).get("debug_callback")) is None:
        return compile_graph(module, inputs)
    compiled = compile_graph(module, inputs, graphs := settings.Graphs())
    callback(graphs)
    return compiled


def _choose(
    inductor: Callable[..., Any], wrapper: Any, module: Any, inputs: Sequence[Any], **keywords: Any
) -> Any:
    if _uses_device(module, inputs):
        return backend(module, inputs)
    return inductor(wrapper, module, inputs, **keywords)


def stand_in_for_inductor() -> None:
    """Make plain `torch.compile` use this backend for graphs with `tpu` tensors, and no others."""
    patches.INDUCTOR.wrap(_choose)
