"""Has AOTAutograd make functional forward and backward graphs of what Dynamo traced."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import fx

from deferfuse.compat.dynamo import aot_autograd, boxed, min_cut_rematerialization_partition
from deferfuse.frontends.device import scopes
from deferfuse.frontends.dynamo import draws, nodes
from deferfuse.frontends.dynamo.declared_sizes import DeclaredSizes
from deferfuse.frontends.dynamo.settings import Graphs
from deferfuse.frontends.dynamo.stages import split

_COLLECTIVES = ("_c10d_functional", "c10d", "_dtensor")


def _with_collectives(is_spmd_safe: bool, function: Callable[..., Any], *arguments: Any) -> Any:
    with scopes.compiled_graph(is_spmd_safe):
        return function(*arguments)


def _compile(is_forward: bool, sizes: DeclaredSizes, module: fx.GraphModule) -> Any:
    # AOTAutograd looks at its graph again afterwards.
    graph = fx.Graph()
    graph.output(graph.graph_copy(module.graph, {}))
    draws.use_device_generator(graph)
    nodes.upload_indices(graph)
    sizes.note_in(graph)
    function = split(graph, module, is_forward)
    if any(str(node.target).startswith(_COLLECTIVES) for node in graph.nodes):
        function = partial(_with_collectives, scopes.is_spmd_safe(module), function)
    return boxed(lambda arguments: function(*arguments))


def compile_graph(
    module: fx.GraphModule, inputs: Sequence[Any], graphs: Graphs | None = None
) -> Callable[..., Any]:
    sizes = DeclaredSizes(module, inputs)

    def note(stage: str, module: fx.GraphModule) -> fx.GraphModule:
        if graphs is not None:
            graphs.note(stage, module)
        return module

    def compiler_for(direction: str, is_forward: bool) -> Callable[..., Any]:
        stage = f"post_autograd_fx_{direction}"
        return lambda module, inputs: _compile(is_forward, sizes, note(stage, module))

    compiler = aot_autograd(
        fw_compiler=compiler_for("forward", True),
        bw_compiler=compiler_for("backward", False),
        inference_compiler=compiler_for("forward", False),
        partition_fn=min_cut_rematerialization_partition,
        # Updates stay in the graph, so that they are part of its launch and can reuse the buffer.
        keep_inference_input_mutations=True,
    )
    return compiler(note("pre_autograd_fx", module), inputs)
