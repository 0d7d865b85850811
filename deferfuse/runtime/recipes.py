"""Recipes: how to launch a region that has been seen before, with no work per node."""

from collections.abc import Sequence
from itertools import count

import numpy as np

from deferfuse.backends.pjrt import client
from deferfuse.backends.pjrt.buffers import Buffer, upload
from deferfuse.cache.key import CacheKey
from deferfuse.graph.arrays import View
from deferfuse.graph.plan import Plan
from deferfuse.graph.program import SLIDING, Program
from deferfuse.graph.region import FIRST_INPUT, FLAGS, Graph, Node, Region
from deferfuse.graph.windows import Window, axes_of, sliding_window
from deferfuse.liveness.analysis import ancestors_in
from deferfuse.liveness.donation import is_light
from deferfuse.ops.tracing import has_flags
from deferfuse.runtime.compiling.building import Compiled, key_for, options_key
from deferfuse.runtime.meter import NOTHING
from deferfuse.shapes.size_models import Padding

_MOST_UPLOADS = 32
# With so few, a short launch costs its caller less than waking another thread would.
_FEW_BUFFERS = 64


def window_of(plan: Plan, view: View) -> Window | None:
    return sliding_window(plan.storages[view.storage].nbytes // view.dtype.itemsize, axes_of(view))


def padded_key(padding: Padding) -> CacheKey:
    return CacheKey(padding.structure, padding.dimensions, options_key())


def is_worth_overlap(nodes: Sequence[Node]) -> bool:
    backend, plans = client.planning_backend(), [node.plan for node in nodes]
    return len(nodes) > 1 and backend.seconds_for(plans) >= backend.overlap_seconds


def _trusts_indices(plan: Plan) -> bool:
    """A kernel of the user's may stop the chip if it gets indices that were not meant for it."""
    return plan.reuses_operands and any(plan.storages[at].dtype.kind in "iu" for at in plan.reads)


class Recipe:
    """A program, and how one fingerprint's inputs, numbers and live values map onto it."""

    interpreted: Compiled | None = None  # what stands in for its executable

    def __init__(self, region: Region, graph: Graph, chosen: Program | Padding) -> None:
        self.graph = graph
        if isinstance(chosen, Padding):
            self.padding: Padding | None = chosen
            self.program = program = chosen.program
            self.key = padded_key(chosen)
        else:
            self.padding = None
            self.program = program = chosen
            self.key = key_for(program)
        self.eliminated = len(graph.nodes) - len(program.nodes)
        self.offsets = region.offsets
        inputs = [FIRST_INPUT - operand for operand in program.inputs]
        self.inputs = None if inputs == list(range(len(region.inputs))) else inputs
        self.has_flags = bool(program.nodes) and has_flags(program)
        self.has_vectors = bool(program.vectors)
        ranks = {value: rank for rank, value in enumerate(graph.live)}
        unwanted = count(len(ranks))
        # Each result's id, less the region's first.
        self.places = [
            ranks[value] if value in ranks else next(unwanted) for value in program.outputs
        ]
        self.places += [FLAGS] * self.has_flags
        self.is_dense = self.places == list(range(len(self.places)))
        self.transient = [place for place in self.places if place >= len(ranks)]
        self.writes = bool(ancestors_in(program.nodes)) or any(
            each.plan.writes for each in program.nodes
        )
        self.workspace = max((each.plan.workspace for each in program.nodes), default=0)
        self.is_light = self.writes and is_light(program.nodes, graph.live)
        self.is_lone = (
            len(graph.nodes) == 1 and self.padding is None and not graph.nodes[0].plan.has_items
        )
        is_long = is_worth_overlap(program.nodes)
        self.is_quick = not is_long and len(inputs) + len(self.places) <= _FEW_BUFFERS
        self.may_run_ahead = (
            is_long
            and not (program.donations or program.has_effect)
            and not any(_trusts_indices(node.plan) for node in program.nodes)
        )
        self._gathers = [
            (
                dtype,
                np.array([word.position for word in words]),
                np.flatnonzero([word.is_integer for word in words]),
            )
            for dtype, words in program.vectors.items()
        ]
        self._uploads: dict[bytes, list[Buffer]] = {}
        self._latest: dict[tuple[np.dtype, bytes], Buffer] = {}
        self.is_routine = False  # a small lone op, with nothing to see to before or after it
        self.footprint = NOTHING  # until its first launch
        self.family: object = None  # what the cache knows of its op sequence, which it keeps alive
        self._guard_offsets()
        self.word_bytes = len(region.numbers + self.places_of(region))

    def resized(self, region: Region, padding: Padding) -> "Recipe":
        """For a region with the same pattern and key, which differs only in sizes and offsets."""
        recipe = object.__new__(Recipe)
        vars(recipe).update(vars(self))
        recipe.graph, recipe.padding, recipe.program = padding.graph, padding, padding.program
        recipe.offsets, recipe.family, recipe._uploads = region.offsets, None, {}
        return recipe

    def _guard_offsets(self) -> None:
        fixed, sliding = [], []
        for node in self.program.nodes:
            for position, view in zip(node.offset_slots, node.plan.offset_views, strict=True):
                offset = self.program.offsets[position]
                if offset >= 0:
                    fixed.append((position, offset))
                elif offset == SLIDING and (window := window_of(node.plan, view)) is not None:
                    levels = zip(window.units, window.shape, window.spans, strict=True)
                    sliding += [(position, unit, size, size - span) for unit, size, span in levels]
        self._fixed = np.array(fixed, np.int64).reshape(-1, 2).T
        self._sliding = np.array(sliding, np.int64).reshape(-1, 4).T
        self.moves = any(offset < 0 for offset in self.program.offsets)

    def accepts(self, offsets: bytes) -> bool:
        """Whether the program is right for these offsets too."""
        if self.padding is not None:
            return False
        words = np.frombuffer(offsets, np.int64)
        positions, values = self._fixed
        if positions.size and (words[positions] != values).any():
            return False
        positions, units, sizes, last_starts = self._sliding
        return not (words[positions] // units % sizes > last_starts).any()

    def inputs_of(self, region: Region) -> Sequence[int]:
        return region.inputs if self.inputs is None else [region.inputs[at] for at in self.inputs]

    def places_of(self, region: Region) -> bytes:
        """The words that follow the region's numbers."""
        if self.padding is not None:
            return self.padding.words
        return region.offsets if self.moves else b""

    def packed(self, data: bytes) -> list[np.ndarray]:
        words = np.frombuffer(data, np.int64)
        return [_pack(words, *gather) for gather in self._gathers]

    def vectors(self, data: bytes) -> list[Buffer]:
        """A region's words on the device. They are kept, as an upload costs a launch."""
        vectors = self._uploads.get(data)
        if vectors is None:
            if len(self._uploads) >= _MOST_UPLOADS:
                self._uploads.clear()
            # As a rule only one dtype's have changed, such as an optimizer's or the seeds.
            packed = {(each.dtype, each.tobytes()): each for each in self.packed(data)}
            known = self._latest
            self._latest = {at: known[at] if at in known else upload(packed[at]) for at in packed}
            vectors = self._uploads[data] = [*self._latest.values()]
        return vectors


def _pack(
    words: np.ndarray, dtype: np.dtype, positions: np.ndarray, integers: np.ndarray
) -> np.ndarray:
    taken = words[positions]
    if integers.size == positions.size:
        return taken.astype(dtype)
    with np.errstate(over="ignore", invalid="ignore"):
        vector = taken.view(np.float64).astype(dtype)
    vector[integers] = taken[integers]
    return vector
