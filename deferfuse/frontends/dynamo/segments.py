"""A run of FX nodes as one call of an op, which the shim repeats by signature like any other."""

import abc
import weakref
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, count, islice
from operator import getitem
from typing import Any

import torch
from torch import fx

from deferfuse.compat.torch_internals import Key, Op, call_kernel, has_own_dispatch
from deferfuse.frontends.device import frontend
from deferfuse.frontends.dynamo import draws, nodes, other_sizes
from deferfuse.frontends.dynamo.bundling import Outputs, SavedDraw, bundle_up
from deferfuse.frontends.dynamo.capture import Capture, Source, takes_numbers
from deferfuse.frontends.dynamo.declared_sizes import declared_in
from deferfuse.ops.own_ops import define
from deferfuse.record.operators import Values, operator_of
from deferfuse.record.planning.steps import Unplannable
from deferfuse.record.recorder import Recorder
from deferfuse.runtime.plans import Generations

# The arguments that a plan's slots can name, and their order.
_TENSORS, _HOST_TENSORS, _NUMBERS, _STATIC = range(4)
_OP = define(
    "compiled_graph(Tensor[] tensors, Tensor[] host_tensors, Scalar[] numbers, Scalar[] static, "
    "int segment) -> (Tensor[], int)",
    lambda *arguments: ([], 0),
)
operator_of(_OP).varying[:_STATIC] = [True] * _STATIC
# Each size of a dynamic graph has a bundle of its own. Beyond this many ops, all are forgotten.
_MOST_BUNDLED_OPS = 250_000
# The first plans are also made at other sizes. Later, the runtime has seen enough sizes itself.
_PLANS_WITH_VARIANTS, _VARIANTS = 3, 2

_identities = count()
_known: Generations[Outputs] = Generations()  # by the number that a call returns
_bundled: "weakref.WeakValueDictionary[int, Bundled]" = weakref.WeakValueDictionary()


class Refused(Exception):
    """This node cannot be part of a bundle. Without a node, none can."""

    def __init__(self, node: fx.Node | None, reason: object) -> None:
        super().__init__(str(reason))
        self.node = node


def _number_places(node: fx.Node) -> Iterator[tuple[Any, tuple[int, int]]]:
    """The node's arguments that its plan reads at each call, and where a slot finds them."""
    if takes_numbers(node.target):
        operator = operator_of(node.target)
        for argument, value in enumerate(operator.bind(node.args, node.kwargs)):
            if operator.varying[argument]:
                items = enumerate(value) if isinstance(value, list | tuple) else [(-1, value)]
                yield from ((each, (argument, item)) for item, each in items)


def _only_varies(number: fx.Node) -> bool:
    """Whether no plan depends on the number's value, as one does on a size."""
    for user in number.users:
        uses: list[fx.Node] = []
        fx.node.map_arg((user.args, user.kwargs), uses.append)
        varying = [each for each, _ in _number_places(user)]
        if user.target is draws.draw_again:
            varying = list(user.args[0])  # type: ignore[arg-type]
        if sum(each is number for each in varying) != uses.count(number):
            return False
    return True


class Bundled(abc.ABC):
    """Code that is recorded as one op."""

    def __init__(self) -> None:
        self._identity = next(_identities)
        _bundled[self._identity] = self

    @abc.abstractmethod
    def plan(self, lists: Values) -> Any:
        """Go through the code with this call's sizes, and return what the shim should append."""

    def _call(self, lists: Values, position: tuple[int, int] = (0, 0)) -> list[Any]:
        fresh, number = call_kernel(_OP, Key.PrivateUse1, *lists, self._identity)
        return _known[number].assemble(lists[_TENSORS], fresh, position)

    def _plan_of(self, capture: Capture, results: Sequence[Any]) -> Any:
        number = next(_identities)
        try:
            native, _known[number] = bundle_up(capture, results, number, self._identity)
        except Unplannable as error:
            raise Refused(None, error) from None
        return native


class Segment(Bundled):
    def __init__(self, graph: fx.Graph, is_forward: bool) -> None:
        super().__init__()
        self._graph, self._is_forward = graph, is_forward
        self._placeholders = [node for node in graph.nodes if node.op == "placeholder"]
        self._saves_draws = any(node.target is draws.save_and_draw for node in graph.nodes)
        self._groups: list[list[int]] = []  # for each list that the op takes, the arguments in it
        self._details: dict[fx.Node, tuple[str | None, nodes.Order]] = {}
        self._plan_count = 0

    def _group(self, arguments: Sequence[Any]) -> list[list[int]]:
        groups: list[list[int]] = [[], [], [], []]
        for index, (node, value) in enumerate(zip(self._placeholders, arguments, strict=True)):
            if isinstance(value, int | float | complex):
                groups[_NUMBERS if _only_varies(node) else _STATIC].append(index)
            elif isinstance(value, torch.Tensor) and nodes.is_on_device(value):
                groups[_TENSORS].append(index)
            elif isinstance(value, torch.Tensor) and value.is_cpu and not value.dim():
                groups[_HOST_TENSORS].append(index)
            else:
                raise Refused(next(iter(node.users)), f"it takes a {type(value).__name__}")
        return groups

    def run(self, arguments: Sequence[Any]) -> list[Any]:
        """Record the segment, and return its results. If it raises Refused, it did nothing."""
        self._groups = self._groups or self._group(arguments)
        lists = [[*map(arguments.__getitem__, group)] for group in self._groups]
        position = draws.position() if self._saves_draws else (0, 0)
        # The tape knows that a training step begins by the grad mode, which autograd has put off.
        with torch.set_grad_enabled(self._is_forward):
            return self._call(lists, position)

    def plan(self, lists: Values) -> Any:
        if any(map(has_own_dispatch, lists[0])):
            raise Refused(None, "it takes a tensor subclass")
        capture, results = self._capture(lists)
        self._plan_count += 1
        examples = [self._placeholders[at].meta.get("val") for at in chain(*self._groups)]
        has_variants = self._plan_count <= _PLANS_WITH_VARIANTS
        steps = self._add_variants(capture, examples, lists) if has_variants else []
        lengths = [other_sizes.symbols_at(examples, [*chain(*lists)], each) for each in (0, *steps)]
        declared = declared_in(self._graph, lengths)
        for node in capture.nodes:
            node.declared = declared
        return self._plan_of(capture, results)

    def _add_variants(self, capture: Capture, examples: Sequence[Any], lists: Values) -> list[int]:
        """Return the step by which the sizes moved in each."""
        templates = [node.plan.template for node in capture.nodes]
        taken: list[int] = []
        for step in other_sizes.STEPS if other_sizes.size_symbols(examples) else ():
            if len(taken) == _VARIANTS:
                break
            try:
                others = iter(other_sizes.arguments_at(examples, [*chain(*lists)], step))
                variant, _ = self._capture([list(islice(others, len(each))) for each in lists])
            except Exception:
                continue  # the graph does not hold at that size
            if [node.plan.template for node in variant.nodes] == templates:
                taken.append(step)
                for node, other in zip(capture.nodes, variant.nodes, strict=True):
                    node.variants += ((other.plan, variant.offsets_of(other)),)
        return taken

    def _capture(self, lists: Values) -> tuple[Capture, list[Any]]:
        capture = Capture(lists[_TENSORS], lists[_HOST_TENSORS], _HOST_TENSORS)
        lists = [capture.inputs, capture.host_tensors, *lists[_NUMBERS:]]
        placeholders = map(self._placeholders.__getitem__, chain(*self._groups))
        values = dict(zip(placeholders, chain(*lists), strict=True))
        sources = {
            self._placeholders[index]: (_NUMBERS, item)
            for item, index in enumerate(self._groups[_NUMBERS])
        }
        *body, output = (node for node in self._graph.nodes if node.op != "placeholder")
        last_user = {each: node for node in (*body, output) for each in node.all_input_nodes}
        for node in body:
            try:
                values[node] = self._record(capture, node, values.__getitem__, sources)
                if output in node.users:
                    Outputs.check(values[node])
            # Whatever went wrong, the op by itself then gives the right result or the right error.
            except Exception as error:
                while node.target is getitem:
                    node = node.all_input_nodes[0]
                raise Refused(node, error) from None
            for each in node.all_input_nodes:
                if last_user[each] is node:
                    del values[each]
        return capture, [values[node] for node in output.args[0]]

    def _record(
        self,
        capture: Capture,
        node: fx.Node,
        value_of: Callable[[fx.Node], Any],
        sources: dict[fx.Node, Source],
    ) -> Any:
        if node not in self._details:
            self._details[node] = nodes.user_line(node), nodes.traced_order(node)
        capture.line, order = self._details[node]
        target: Any = node.target
        arguments: Any = fx.node.map_arg(node.args, value_of)
        keywords: Any = fx.node.map_arg(node.kwargs, value_of)
        if target is draws.save_and_draw:
            return SavedDraw(capture.draws), capture.call(arguments[0], arguments[1:], keywords)
        if target is draws.draw_again:
            capture.seed = [*map(sources.__getitem__, node.args[0])]  # type: ignore[arg-type]
            result = capture.call(arguments[1], arguments[2:], keywords)
            capture.seed = None
            return result
        if not isinstance(target, Op) or target in nodes.SIZE_QUERIES:
            return target(*arguments, **keywords)
        numbers = {
            place: sources[each]
            for each, place in (_number_places(node) if sources else ())
            if isinstance(each, fx.Node) and each in sources
        }
        result = capture.call(target, arguments, keywords, numbers)
        with capture.recording():
            return nodes.in_order(result, order)


def _plan(values: Values) -> Any:
    if sum(len(each.bundle.nodes) for each in list(_known.values())) > _MOST_BUNDLED_OPS:
        Recorder.forget()
    *lists, identity = values
    return _bundled[identity].plan(lists)


frontend.PLANNERS[_OP] = _plan
Recorder.on_forget.append(_known.start_generation)
