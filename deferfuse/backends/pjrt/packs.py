"""Small values that share one buffer, because each buffer costs a launch some microseconds."""

import math
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import accumulate, chain, islice, repeat
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from deferfuse.backends.pjrt import buffers
from deferfuse.backends.pjrt.buffers import Buffer
from deferfuse.graph.packs import Packing, PackLayout


class Pack:
    buffer: Buffer = None

    def __init__(self, layout: PackLayout) -> None:
        self.layout = layout
        self.copies: dict[int, Buffer] = {}  # of the members that have been needed alone

    @cached_property
    def on_host(self) -> list[np.ndarray]:
        """It is a copy, since a view would keep the buffer from being donated."""
        ends = [*accumulate(each.size for each in self.layout.types)]
        parts = np.split(buffers.download(self.buffer).copy(), ends[:-1])
        return [
            part.reshape(kind.shape) for part, kind in zip(parts, self.layout.types, strict=True)
        ]


class Member(NamedTuple):
    """Stands in for the buffer of one of a pack's values."""

    pack: Pack
    place: int

    @property
    def shape(self) -> tuple[int, ...]:
        return self.pack.layout.types[self.place].shape

    @property
    def dtype(self) -> np.dtype:
        return self.pack.layout.types[self.place].dtype

    def read(self) -> np.ndarray:
        return self.pack.on_host[self.place]

    def alone(self) -> Buffer:
        copies = self.pack.copies
        if self.place not in copies or copies[self.place].is_deleted():
            copies[self.place] = buffers.upload(self.read())
        return copies[self.place]

    def on_device_size_in_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def __getattr__(self, name: str) -> Any:
        return getattr(self.pack.buffer, name)


def alone(arguments: Iterable[Buffer]) -> list[Buffer]:
    """For an executable that takes each value by itself, such as one that copies a checkpoint."""
    return [each.alone() if type(each) is Member else each for each in arguments]


def _joined(layout: PackLayout, parts: Sequence[Buffer]) -> Buffer:
    if set(map(type, parts)) == {Member}:
        packs, places = zip(*parts, strict=True)
        is_whole = len(set(packs)) == 1 and places == tuple(range(len(places)))
        if is_whole and (packs[0].layout is layout or packs[0].layout.types == layout.types):
            return packs[0].buffer
    for part in parts:
        part.copy_to_host_async()
    return buffers.upload(np.concatenate([buffers.download(each).ravel() for each in parts]))


class Packer:
    """Turns one executable's values into its arguments, and its results into values."""

    def __init__(self, packing: Packing) -> None:
        self._packing = packing
        self._takers = [itemgetter(*each.inputs) for each in packing.packs]
        self._members = [at for each in packing.packs for at in each.outputs]

    def arguments(self, values: Sequence[Buffer]) -> list[Buffer]:
        packing = self._packing
        packs = [
            _joined(layout, take(values))
            for layout, take in zip(packing.packs, self._takers, strict=True)
        ]
        plain = map(values.__getitem__, packing.plain_inputs)
        return [*packs, *plain, *values[packing.input_count :]]

    def named(self, ids: Iterable[int], results: Iterable[Buffer]) -> Iterable[tuple[int, Buffer]]:
        """Each value with its id. Going through these runs no Python code."""
        packing, results = self._packing, iter(results)
        name_of = [*islice(ids, packing.output_count + 1)].__getitem__  # the last is for the flags
        packs = [Pack(each) for each in packing.packs]
        places = (zip(repeat(each), range(len(each.layout.types))) for each in packs)
        members = map(tuple.__new__, repeat(Member), chain.from_iterable([*places]))
        return chain(
            filter(None, map(setattr, packs, repeat("buffer"), results)),
            zip([*map(name_of, (*packing.plain_outputs, packing.output_count))], results),  # noqa: B905
            zip(map(name_of, self._members), members, strict=True),
        )
