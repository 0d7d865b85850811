"""Takes a program's numbers from its forms, and with less work if it was seen at other sizes."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from deferfuse.cache.key import wiring
from deferfuse.cache.memory import RecentlyUsed
from deferfuse.cache.probation import Probation
from deferfuse.graph.fingerprint import fingerprint
from deferfuse.graph.plan import Plan
from deferfuse.graph.program import Program
from deferfuse.graph.region import Graph, Region, pack, unpack
from deferfuse.graph.traces import Repeater, Trace, first_answer
from deferfuse.shapes.forms import Form
from deferfuse.shapes.size_models import Observation

_MOST_FORMS, _MOST_NEW_FORMS = 2**17, 2**11  # in steps
_MOST_NODES = 2**16
_MOST_PATTERNS, _MOST_TRACES = 2**11, 32  # the second is for one pattern


class _Ancestor:
    """What the programs of one lineage are compared with."""

    def __init__(self, observation: Observation) -> None:
        self.nodes, self.offsets = observation.program.nodes, observation.program.offsets
        outlines = [form.outline for form in observation.forms]
        self.structures = [each.structure for each in outlines]
        self.numbers = [each.numbers.tobytes() for each in outlines]
        self.sliced = [at for at, node in enumerate(self.nodes) if node.plan.offset_count]
        # The structure and the roles of a whole program, by the structures of its forms.
        self.wholes: RecentlyUsed[tuple[int, ...], tuple[int, np.ndarray]] = RecentlyUsed(
            _MOST_TRACES
        )


def _traced_outline(plan: Plan, inputs: Sequence[int]) -> Repeater:
    trace = Trace(inputs)
    count = len(plan.numbers)
    numbers = [trace.input(at, 2) for at in range(count)]
    offsets = [trace.input(at, 0) for at in range(count, len(inputs))]
    structure, _, numbers = Form.of(plan.resized(numbers, 0, ""), offsets).describe()
    return trace.repeater((structure, numbers))


class Observer:
    """The caller holds the scheduler's lock."""

    def __init__(self) -> None:
        self._forms: Probation[tuple[int, tuple[int, ...]], Form] = Probation(
            _MOST_FORMS, _MOST_NEW_FORMS
        )
        self._ancestors: RecentlyUsed[object, _Ancestor] = RecentlyUsed(_MOST_NODES)
        self._repeaters: RecentlyUsed[tuple[int, int], list[Repeater]] = RecentlyUsed(
            _MOST_PATTERNS
        )

    def forms_of(self, program: Program) -> list[Form]:
        forms = []
        for node in program.nodes:
            identity = node.plan.id, program.offsets_of(node)
            if (form := self._forms.get(identity)) is None:
                form = Form.of(node.plan, identity[1])
                self._forms.put(identity, form, len(form.steps) + 1)
            forms.append(form)
        return forms

    def observe(self, region: Region, graph: Graph, program: Program) -> Observation:
        lineage = program.lineage
        ancestor = None if lineage is None else self._ancestors.get(lineage)
        if ancestor is not None and (parts := self._parts(program, ancestor)) is not None:
            return Observation(region, graph, program, self.forms_of, *parts)
        program = replace(program, offsets=unpack(region.offsets))
        outlines = [form.outline for form in self.forms_of(program)]
        donors = [operand in graph.consumed for operand in program.inputs]
        observation = Observation(
            region,
            graph,
            program,
            self.forms_of,
            fingerprint(([each.structure for each in outlines], wiring(program), donors)),
            np.concatenate([each.roles for each in outlines]),
            np.concatenate([each.numbers for each in outlines]),
        )
        if lineage is not None:
            ancestor = ancestor or _Ancestor(observation)
            structures = tuple(each.structure for each in outlines)
            ancestor.wholes.put(structures, (observation.structure, observation.roles))
            self._ancestors.put(lineage, ancestor, len(outlines) + 16)
        return observation

    def _parts(
        self, program: Program, ancestor: _Ancestor
    ) -> tuple[int, np.ndarray, np.ndarray] | None:
        """The structure, roles and numbers, unless that structure is new to the lineage."""
        nodes, offsets, old = program.nodes, program.offsets, ancestor.nodes
        changed = [at for at, node in enumerate(nodes) if node is not old[at]]
        if offsets != ancestor.offsets:
            changed += ancestor.sliced
        structures, numbers = ancestor.structures.copy(), ancestor.numbers.copy()
        outlines: dict[tuple[int, ...], tuple[int, bytes]] = {}  # the layers of a model are alike
        for at in changed:
            plan, first = nodes[at].plan, nodes[at].first_offset
            identity = plan.id, *offsets[first : first + plan.offset_count]
            if (outline := outlines.get(identity)) is None:
                outline = outlines[identity] = self._outline(plan, identity[1:])
            structures[at], numbers[at] = outline
        whole = ancestor.wholes.get(tuple(structures))
        return whole and (*whole, np.frombuffer(b"".join(numbers), np.int64))

    def _outline(self, plan: Plan, offsets: Sequence[int]) -> tuple[int, bytes]:
        inputs = *plan.numbers, *offsets
        name = plan.pattern, len(inputs)
        repeaters = self._repeaters.get(name) or []
        if (answer := first_answer(repeaters, inputs)) is None:
            repeater = _traced_outline(plan, inputs)
            self._repeaters.put(name, [repeater, *repeaters[: _MOST_TRACES - 1]])
            answer = repeater(inputs)
        return answer[0], pack(answer[1])
