"""The table of values.

A value is *pending* while its op is on a tape, *scheduled* while its region is in the queue,
*ready* once it has a buffer here, which the device may still be filling, and *failed* if it has a
fault in place of a buffer.
"""

from collections.abc import Collection, Sequence
from itertools import count
from typing import Any

from deferfuse.backends.pjrt import buffers
from deferfuse.backends.pjrt.buffers import Buffer, DeviceError
from deferfuse.graph.arrays import Sizes
from deferfuse.graph.region import FIRST_INPUT, ID_BLOCK, Region
from deferfuse.ops.dtypes import array_type
from deferfuse.runtime.faults import Fault
from deferfuse.runtime.meter import Meter
from deferfuse.runtime.recipes import Recipe
from deferfuse.shapes import refitting


class ValueTable:
    """Any thread may add an upload or look a value up. The rest is for the thread that launches."""

    def __init__(self) -> None:
        self.ids = count(ID_BLOCK, ID_BLOCK)
        self.buffers: dict[int, Buffer] = {}
        self.true_shapes: dict[int, Sizes] = {}  # of the values whose buffers are padded
        self.failed: dict[int, Fault] = {}
        self.meter = Meter()
        self.refitter = refitting.Refitter()

    def store(self, identity: int, buffer: Buffer) -> None:
        self.buffers[identity] = buffer
        self.meter.add(identity, buffer)

    def borrow(self, region: Region) -> None:
        """Make values of the host memory that a block's region reads."""
        for identity, address, kind in region.loans:
            if identity not in self.buffers:
                self.store(identity, buffers.borrow(address, array := array_type(*kind)))
                if self.refitter.keeps_uploads:
                    self.refitter.note_upload(identity, buffers.array_at(None, address, array))

    def refit(self, region: Region, recipe: Recipe, may_compile: bool) -> None:
        """Give each input the padding that the recipe's executable expects."""
        exact = recipe.program if recipe.padding is None else recipe.padding.exact
        for operand, wanted in recipe.program.inputs.items():
            identity, true = region.inputs[FIRST_INPUT - operand], exact.inputs[operand].shape
            is_involved = identity in self.true_shapes or wanted.shape != true
            if is_involved and self.buffers[identity].shape != wanted.shape:
                self.true_shapes[identity] = true
                buffer = self.buffers[identity]
                self.store(
                    identity, self.refitter.refitted(identity, buffer, true, wanted, may_compile)
                )
                if wanted.shape == true:
                    del self.true_shapes[identity]

    def arguments_for(self, recipe: Recipe, ids: Sequence[int]) -> list[Buffer] | None:
        """For a guess, which may name values that are gone or do not fit. It changes no value."""
        sizes, expected = [*map(self.meter.sizes.get, ids)], recipe.footprint.inputs
        if len(sizes) != len(expected) or not all(map(self.buffers.__contains__, ids)):
            return None
        arguments = [*map(self.buffers.__getitem__, ids)]
        if recipe.padding is None:
            return arguments if sizes == expected else None
        for at, wanted in enumerate(recipe.program.inputs.values()):
            if (buffer := arguments[at]).shape != wanted.shape:
                true: Sizes = self.true_shapes.get(ids[at]) or buffer.shape
                is_alike = buffer.dtype == wanted.dtype and len(true) == wanted.ndim
                if not is_alike or any(map(int.__gt__, true, wanted.shape)):
                    return None
                arguments[at] = self.refitter.refitted(ids[at], buffer, true, wanted, False)
            elif buffer.dtype != wanted.dtype:
                return None
        return arguments

    def is_intact(self, identity: int) -> bool:
        return identity in self.buffers and not self.buffers[identity].is_deleted()

    def fail(self, identity: int, fault: Fault) -> None:
        self.release([identity])
        self.failed[identity] = fault

    def rename(self, old: int, new: int) -> None:
        """Give a value the id of another. After Ctrl-C this may be repeated."""
        if old in self.failed:
            self.failed[new] = self.failed.pop(old)
        elif old in self.buffers and old != new:
            self.release([new])
            tables: list[Any] = [self.true_shapes, self.meter.sizes, self.buffers]
            for table in tables:
                if old in table:
                    table[new] = table[old]
            for table in reversed(tables):
                table.pop(old, None)

    def release(self, ids: Collection[int]) -> None:
        free, weigh, freed = self.buffers.pop, self.meter.sizes.pop, 0
        for identity in ids:
            free(identity, None)
            freed += weigh(identity, 0)
        self.meter.used -= freed
        if self.true_shapes or self.failed:
            for identity in ids:
                self.true_shapes.pop(identity, None)
                self.failed.pop(identity, None)

    def move_to(self, device: Any) -> None:
        buffers.use_device(device)
        self.refitter = refitting.Refitter()
        for identity, buffer in list(self.buffers.items()):
            try:
                self.buffers[identity] = buffers.upload(buffers.download(buffer))
            except DeviceError as error:
                self.fail(identity, Fault.of(error))
