"""Makes a region's graph and program from those of a region that differed only in its sizes."""

from collections import defaultdict

from deferfuse.cache.key import CacheKey
from deferfuse.cache.memory import RecentlyUsed
from deferfuse.graph.plan import Plan
from deferfuse.graph.program import Program
from deferfuse.graph.region import (
    WORD,
    Bundle,
    Graph,
    Node,
    Region,
    op_count,
    pack,
    program_length,
    words_of,
)
from deferfuse.runtime.meter import NOTHING
from deferfuse.runtime.plans import known_plans
from deferfuse.runtime.recipes import Recipe, padded_key
from deferfuse.shapes.size_models import Padding

_MOST_BOUNDS = 32


def pattern_of(fingerprint: bytes) -> tuple[bytes, list[Plan]]:
    """The fingerprint with each plan's pattern in place of its id, and the plans.

    Both are empty for a region with a bundle.
    """
    words, plans, position = words_of(fingerprint), [], 0
    for _ in range(op_count(fingerprint)):
        plan = known_plans[words[position]]
        if isinstance(plan, Bundle):
            return b"", []
        plans.append(plan)
        words[position] = plan.pattern
        position += 1 + len(plan.reads)
    return pack(words) + fingerprint[WORD * len(words) :], plans


class Precedent:
    """A padded region that has been analysed."""

    def __init__(self, graph: Graph, program: Program, recipe: Recipe) -> None:
        self.graph, self.program = graph, program
        self._recipes: RecentlyUsed[CacheKey, Recipe] = RecentlyUsed(_MOST_BOUNDS)
        self._recipes.put(recipe.key, recipe)
        self.program_length = program_length(graph.nodes)
        self._lineage = object()
        # For each node of the graph: its place in the program, unless it is dead.
        places = {id(node): place for place, node in enumerate(program.nodes)}
        self._places = [places.get(id(node)) for node in graph.nodes]
        self._ids = [node.plan.id for node in graph.nodes]
        # By place: the inputs and outputs whose types that node gives.
        self._inputs: dict[int, list[tuple[int, int]]] = defaultdict(list)
        self._outputs: dict[int, list[tuple[int, int]]] = defaultdict(list)
        unread = set(program.inputs)
        for place, node in enumerate(program.nodes):
            for operand, storage in zip(node.operands, node.plan.reads, strict=True):
                if operand in unread:
                    unread.remove(operand)
                    self._inputs[place].append((operand, storage))
            for result, value in enumerate(node.values):
                if value in program.outputs:
                    self._outputs[place].append((value, result))

    def resized(self, plans: list[Plan], offsets: list[int]) -> tuple[Graph, Program]:
        """The program donates nothing, since a padded one has donations of its own."""
        graph, program = self.graph, self.program
        nodes, kept = graph.nodes.copy(), program.nodes.copy()
        inputs, outputs = program.inputs.copy(), program.outputs.copy()
        ids = self._ids
        for index in [index for index, plan in enumerate(plans) if plan.id != ids[index]]:
            plan, old = plans[index], nodes[index]
            starts = old.first_value, old.first_word, old.first_offset, old.first_line
            nodes[index] = node = Node(plan, old.operands, *starts)
            if (place := self._places[index]) is not None:
                kept[place] = node
                for operand, storage in self._inputs.get(place, ()):
                    inputs[operand] = plan.storages[storage]
                for value, result in self._outputs.get(place, ()):
                    outputs[value] = plan.result_types[result]
        resized = Program(kept, inputs, outputs, {}, offsets, program.word_count, program.options)
        resized.lineage, resized.state = self._lineage, program.state
        return Graph(nodes, graph.live, graph.consumed, graph.state), resized

    def recipe_for(self, region: Region, padding: Padding) -> Recipe:
        like = self._recipes.get(key := padded_key(padding))
        recipe = like.resized(region, padding) if like else Recipe(region, padding.graph, padding)
        # One that has been launched knows its footprint, which is slow to measure.
        if like is None or like.footprint is NOTHING:
            self._recipes.put(key, recipe)
        return recipe
