"""Draws a region as SVG. The page that holds it styles the classes in ROLES."""

from html import escape

import networkx

from deferfuse.graph.arrays import ArrayType
from deferfuse.graph.program import Program
from deferfuse.graph.region import FIRST_INPUT, UNINITIALIZED, Graph

ROLES = {
    "input": "an input",
    "donated": "a donated input",
    "op": "an op that ran",
    "live": "an op whose result is live",
    "dead": "a dead op, never compiled",
}
MOST_OPS = 300
_WIDTH, _HEIGHT, _COLUMN, _ROW = 136, 36, 150, 58


def _label(kind: ArrayType) -> str:
    return f"{kind.dtype.name}[{','.join(map(str, kind.shape))}]"


def data_flow(graph: Graph, program: Program) -> networkx.DiGraph:
    """Ops by position and inputs by operand, each with a `role`, `name`, `type` and `line`."""
    flow = networkx.DiGraph()
    kept, live = {node.first_value for node in program.nodes}, set(graph.live)
    donated = {
        operand for index, operand in enumerate(program.inputs) if index in program.donations
    }
    makers: dict[int, int] = {}
    for index, node in enumerate(graph.nodes[:MOST_OPS]):
        plan = node.plan
        role = (
            "dead"
            if node.first_value not in kept or not plan.results
            else "op"
            if live.isdisjoint(node.values)
            else "live"
        )
        flow.add_node(
            index,
            role=role,
            name=plan.name,
            type=" ".join(map(_label, plan.result_types[:1])),
            line=plan.line,
        )
        for operand, storage in zip(node.operands, plan.reads, strict=True):
            if operand <= FIRST_INPUT:
                role = "donated" if operand in donated else "input"
                name = f"input {FIRST_INPUT - operand}"
                flow.add_node(
                    operand, role=role, name=name, type=_label(plan.storages[storage]), line=""
                )
            if operand != UNINITIALIZED:
                flow.add_edge(makers.get(operand, operand), index)
        makers.update(dict.fromkeys(node.values, index))
    return flow


def _positions(flow: networkx.DiGraph) -> dict[int, tuple[int, int]]:
    depths = {
        node: depth
        for depth, layer in enumerate(networkx.topological_generations(flow))
        for node in layer
    }
    # An input sits just above its first reader, not at the top with all the other weights.
    depths.update({node: min(depths[each] for each in flow[node]) - 1 for node in flow if node < 0})
    used: dict[int, int] = {}
    positions = {}
    for node in flow:
        column = used[depths[node]] = used.get(depths[node], -1) + 1
        positions[node] = 8 + column * _COLUMN, 8 + depths[node] * _ROW
    return positions


def _clipped(text: str) -> str:
    return escape(text if len(text) <= 20 else text[:19] + "…")


def draw(graph: Graph, program: Program) -> str:
    flow = data_flow(graph, program)
    positions = _positions(flow)
    parts = []
    for source, target in flow.edges:
        (left, top), (right, bottom) = positions[source], positions[target]
        start, end, top = left + _WIDTH // 2, right + _WIDTH // 2, top + _HEIGHT
        # A long edge bows out, so that it does not hide behind the ops in between.
        bow = _WIDTH * 3 // 4 if bottom - top > _ROW and left == right else 0
        parts.append(
            f'<path d="M{start} {top}C{start + bow} {top + 14} '
            f'{end + bow} {bottom - 14} {end} {bottom}"/>'
        )
    for node, (left, top) in positions.items():
        data = flow.nodes[node]
        title = escape(f"{data['name']} {data['type']} {data['line']}")
        parts.append(
            f'<g class="{data["role"]}" transform="translate({left} {top})"><title>{title}</title>'
            f'<rect width="{_WIDTH}" height="{_HEIGHT}" rx="6"/>'
            f'<text x="{_WIDTH // 2}" y="15">{_clipped(data["name"])}</text>'
            f'<text class="type" x="{_WIDTH // 2}" y="29">{_clipped(data["type"])}</text></g>'
        )
    width = max(left for left, _ in positions.values()) + _COLUMN + 24
    height = max(top for _, top in positions.values()) + _ROW
    return f'<svg width="{width}" height="{height}" role="img">{"".join(parts)}</svg>'
