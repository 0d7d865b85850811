"""After a failure: which of a region's values can still be had, and which launches make them.

The outcome is as if the op at fault had raised at its call. What depends on it fails, and from
there on no tensor is updated in place.
"""

from bisect import bisect_left
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import accumulate, chain

from deferfuse.graph.region import HOST_MEMORY, UNINITIALIZED, decode, unpack
from deferfuse.liveness.analysis import needed_nodes
from deferfuse.runtime import pieces
from deferfuse.runtime.faults import Fault
from deferfuse.runtime.launches import Launch, launches_of
from deferfuse.runtime.pieces import Division, Op
from deferfuse.runtime.plans import known_plans
from deferfuse.runtime.values import ValueTable

# A computation of more ops is slow to compile, and is not tried again alone if it was most of the
# work that failed.
_MOST_RETRIED_OPS = 64


def _computations(ops: Sequence[Op], stored: Collection[int]) -> list[list[Op]]:
    """The ops in groups that share temporaries, in an order in which the groups can run."""
    import networkx  # which would add a tenth to every first use

    makers = {value: index for index, op in enumerate(ops) for value in op.values}
    graph = networkx.DiGraph()
    graph.add_nodes_from(range(len(ops)))
    for index, op in enumerate(ops):
        for operand in makers.keys() & op.operands:
            graph.add_edge(makers[operand], index)
            if operand not in stored:
                graph.add_edge(index, makers[operand])
    groups = networkx.condensation(graph)
    members = {group: sorted(each) for group, each in groups.nodes(data="members")}
    order = networkx.lexicographical_topological_sort(groups, key=lambda group: members[group][0])
    return [[ops[index] for index in members[group]] for group in order]


class Recovery:
    """For a launch and the `later` ones of its region. Each method returns their replacements."""

    def __init__(self, launch: Launch, later: Sequence[Launch], values: ValueTable) -> None:
        self._launch, self._values = launch, values
        region, self._has_run = launch.region, False
        if launch.division is not None and launch.piece is not None:
            self._division, self._own = launch.division, launch.piece.ops
        else:
            graph = (
                launch.recipe.graph if launch.recipe else decode(region.fingerprint, known_plans)
            )
            self._division = Division(region, graph.live, values.ids)
            self._own = [*map(Op.of, graph.nodes)]
        self._later = [each.piece.ops for each in later if each.piece is not None]
        self._replaced = unpack(self._division.region.replaced)
        self._inputs = {identity: at for at, identity in self._division.ids.items() if at < 0}

    def _history(self, value: int) -> Iterator[int]:
        """The value, and then what its storage held before, back to the start of the region."""
        while value >= 0:
            yield value
            value = self._replaced[value]
        if value < HOST_MEMORY:
            operand = self._inputs.get(-value, value)
            self._division.ids[operand] = -value
            yield operand
        elif value == HOST_MEMORY:
            yield UNINITIALIZED

    def _op_of(self, node: int) -> Op:
        """For a node of the launch's program, which lacks the dead ones."""
        recipe = self._launch.recipe
        assert recipe is not None
        first = recipe.program.nodes[node].first_value
        return self._own[[each.first_value for each in recipe.graph.nodes].index(first)]

    def after_failed_checks(self, faults: Mapping[int, Fault]) -> list[Launch]:
        """The launch has run, so what does not depend on these nodes is there."""
        self._has_run = True
        if self._launch.piece is None:
            self._division.ids.update((value, at) for at, value in self._division.promised.items())
        self._launch.inbox.put(faults[min(faults)], is_urgent=False)
        ops = [(self._op_of(node), fault) for node, fault in faults.items()]
        seeds = {value: fault for op, fault in ops for value in op.values}
        return self._without(seeds, min(seeds))

    def without_node(self, node: int, fault: Fault) -> list[Launch]:
        self._launch.inbox.put(fault, is_urgent=True)
        values = self._op_of(node).values
        return self._without(dict.fromkeys(values, fault), values[0])

    def without_failed_inputs(self) -> list[Launch]:
        """If the thread has yet to hear of a failure, all its updates came after that."""
        return self._without({}, 0 if self._launch.inbox.is_urgent else None)

    def abandon(self, fault: Fault) -> list[Launch]:
        """For a region with a collective, of which nothing may be tried again."""
        ops = [*self._own, *chain(*self._later)]
        self._division.region.collective.abandon(ops)
        self._launch.inbox.put(fault, is_urgent=True)
        return self._without({value: fault for op in ops for value in op.values}, 0)

    def after_device_error(self, fault: Fault) -> list[Launch]:
        """The device does not say which op failed, so independent computations are tried apart."""
        piece, promised = self._launch.piece, self._division.promised.values()
        stored = {each for value in promised for each in self._history(value)}
        stored.update(piece.outputs if piece else ())
        groups = _computations(needed_nodes(self._own, stored), stored)
        sizes = [sum(op.plan.result_bytes for op in group) for group in groups]
        middle = bisect_left([*accumulate(sizes)], sum(sizes) / 2)
        suspect = groups[middle]
        is_whole = all(map(self._values.is_intact, self._launch.region.inputs))
        if min(op.values[0] for op in self._own) > self._division.stop:
            suspect = list(self._own)  # the program would not have come this far
        elif (
            is_whole
            and len(groups) > 1
            and (len(suspect) <= _MOST_RETRIED_OPS or sizes[middle] < sum(sizes) * 3 / 4)
        ):
            runs = [[*chain(*groups[:middle])], suspect, [*chain(*groups[middle + 1 :])]]
            return self._launches([*runs, *self._later], stored)
        largest = max(suspect, key=lambda op: op.plan.result_bytes)
        place = f"{largest.plan.name} at {largest.plan.line}"
        fault = Fault(fault.error, f"{fault.message}\nThe largest result was that of {place}.")
        self._launch.inbox.put(fault, is_urgent=True)
        seeds = {value: fault for op in suspect for value in op.values}
        return self._without(seeds, largest.values[0], fault)

    def _without(
        self, seeds: dict[int, Fault], stop: int | None, fault: Fault | None = None
    ) -> list[Launch]:
        """`stop` is the first value of the op at fault, if that is not the first to read a failed
        input. `fault` is also the reason for the loss of any input that was donated."""
        division, values, inbox = self._division, self._values, self._launch.inbox
        runs = self._later if self._has_run else [self._own, *self._later]
        ops, made = [*chain(*runs)], {value for op in chain(*runs) for value in op.values}
        for operand in {each for op in ops for each in op.operands} - made - {UNINITIALIZED}:
            if operand not in seeds and not values.is_intact(identity := division.ids[operand]):
                seeds[operand] = values.failed.get(identity) or fault or _LOST
        everything = [*self._own, *chain(*self._later)]
        if stop is None:
            stop = min(made.intersection(_spread(everything, seeds)), default=len(self._replaced))
        division.stop = stop = min(stop, division.stop)
        cause = inbox.fault or next(iter(seeds.values()), _LOST)

        def exists(value: int) -> bool:
            known = division.ids.get(value, 0)
            return value == UNINITIALIZED or value in made or values.is_intact(known)

        histories = {at: [*self._history(value)] for at, value in division.promised.items()}
        for history in histories.values():
            late = [value for value in history if value >= stop]
            if len(late) < len(history) and exists(history[len(late)]):
                seeds.update((value, cause) for value in late if value not in seeds)
        doomed = _spread(everything, seeds)
        for identity, history in histories.items():
            value = next((each for each in history if each not in doomed), None)
            if value is not None and value != history[0]:
                inbox.put(doomed[history[0]], is_urgent=not self._has_run)
            if value is None or value == UNINITIALIZED or not exists(value):
                values.fail(identity, doomed.get(history[0], cause))
                del division.promised[identity]
            else:
                division.promised[identity] = value
        runnable = [op for op in ops if doomed.keys().isdisjoint(op.operands)]
        runnable = [op for op in runnable if not doomed.keys() >= set(op.values)]
        ops = needed_nodes(runnable, set(division.promised.values()))
        early = [op for op in ops if op.values[0] < stop]
        return self._launches([early, [op for op in ops if op.values[0] >= stop]])

    def _launches(self, runs: Sequence[Sequence[Op]], stored: Collection[int] = ()) -> list[Launch]:
        division = self._division
        division.is_recovering = True
        kept = pieces.kept_by(division.region, division.promised.values())
        # An earlier value may yet have to stand in for one that fails.
        parts = pieces.split(runs, kept.union(each for each in stored if each >= 0))
        return launches_of(division, parts, self._launch.inbox)


_LOST = Fault(RuntimeError, "This tensor was being updated by a launch that failed on the device.")


def _spread(ops: Sequence[Op], seeds: Mapping[int, Fault]) -> dict[int, Fault]:
    """The fault of each operand that is one of the seeds, or is made from one."""
    doomed = dict(seeds)
    for op in ops:
        if (fault := next(filter(None, map(doomed.get, op.operands)), None)) is not None:
            doomed.update(dict.fromkeys(op.values, fault))
    return doomed
