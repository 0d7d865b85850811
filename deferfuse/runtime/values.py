"""The table of values.

A value is *pending* while its op is on a tape, *scheduled* while its region is in the queue,
*ready* once it has a buffer here, which the device may still be filling, and *failed* if `errors`
says so.
"""

import contextlib
from collections.abc import Collection
from itertools import count
from typing import Any

import numpy as np

from deferfuse.backends.pjrt import buffers
from deferfuse.backends.pjrt.buffers import Buffer, DeviceError
from deferfuse.graph.arrays import Sizes
from deferfuse.graph.region import FIRST_INPUT, ID_BLOCK, Region
from deferfuse.ops.dtypes import array_type
from deferfuse.runtime.meter import Meter
from deferfuse.runtime.pending_errors import FailedInput, Fault, PendingErrors
from deferfuse.runtime.recipes import Recipe
from deferfuse.shapes import refitting


class ValueTable:
    """The caller holds the runtime's lock."""

    def __init__(self) -> None:
        self.ids = count(ID_BLOCK, ID_BLOCK)
        self.buffers: dict[int, Buffer] = {}
        self.true_shapes: dict[int, Sizes] = {}  # of the values whose buffers are padded
        self.errors = PendingErrors()
        self.meter = Meter()
        self.refitter = refitting.Refitter()

    def store(self, identity: int, buffer: Buffer) -> None:
        self.buffers[identity] = buffer
        self.meter.add(identity, buffer)

    def borrow(self, region: Region) -> None:
        """Make values of the host memory that a block's region reads."""
        for identity, address, kind in region.loans:
            if identity not in self.buffers:
                try:
                    self.store(identity, buffers.borrow(address, array := array_type(*kind)))
                    if self.refitter.keeps_uploads:
                        self.refitter.note_upload(identity, buffers.array_at(None, address, array))
                except DeviceError as error:
                    self.errors.failed[identity] = Fault.of(error)

    def arguments(self, region: Region, recipe: Recipe, may_compile: bool) -> list[Buffer]:
        """What the recipe's executable takes, each with the padding that it expects."""
        ids = (
            region.inputs if recipe.inputs is None else [region.inputs[at] for at in recipe.inputs]
        )
        table, padded = self.buffers, self.true_shapes
        if self.errors.failed:
            for identity in ids:
                if identity not in table:
                    raise FailedInput(self.errors.failed[identity])
        if recipe.padding is not None or (padded and not padded.keys().isdisjoint(ids)):
            self._refit(region, recipe, may_compile)
        arguments = [*map(table.__getitem__, ids)]
        return arguments + recipe.vectors(region) if recipe.has_vectors else arguments

    def _refit(self, region: Region, recipe: Recipe, may_compile: bool) -> None:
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

    def read(self, identity: int) -> np.ndarray:
        """Wait for a value whose region has been launched."""
        errors, array = self.errors, None
        if errors.unsettled and identity in self.buffers:
            # The flags are on their way, and then need no trip of their own.
            with contextlib.suppress(DeviceError):
                array = buffers.download(self.buffers[identity])
        errors.settle(identity)
        if (fault := errors.failed.get(identity) or errors.affected.get(identity)) is not None:
            if fault in errors.unreported or identity not in errors.failed:
                errors.report()
            raise fault.at_read()
        array = buffers.download(self.buffers[identity]) if array is None else array
        true = self.true_shapes.get(identity)
        return array if true is None else refitting.trimmed(array, true)

    def is_intact(self, identity: int) -> bool:
        return identity in self.buffers and not self.buffers[identity].is_deleted()

    def rename(self, old: int, new: int) -> None:
        """Give a value the place of another. The errors must be settled."""
        self._move(old, new)
        self.errors.failed.pop(new, None)
        self.errors.rename({new: old})

    def hand_over(self, ids: dict[int, int], first: int) -> None:
        """Move what the pieces of the region `first` have made to its own ids, with no wait.

        `ids` has the old id of each new one. After Ctrl-C this may be repeated.
        """
        for new, old in ids.items():
            if old in self.buffers:
                self._move(old, new)
        self.errors.hand_over(ids, first)

    def _move(self, old: int, new: int) -> None:
        self.meter.release([new])
        tables: list[Any] = [self.true_shapes, self.meter.sizes, self.buffers]
        for table in tables:
            if old in table:
                table[new] = table[old]
            else:
                table.pop(new, None)
        for table in reversed(tables):
            table.pop(old, None)

    def release(self, ids: Collection[int]) -> None:
        for identity in ids:
            self.buffers.pop(identity, None)
        self.meter.release(ids)
        self.forget_padding(ids)
        if ids and (self.errors.failed or self.errors.affected or self.errors.unsettled):
            self.errors.forget(ids)

    def forget_padding(self, ids: Collection[int]) -> None:
        for identity in ids if self.true_shapes else ():
            self.true_shapes.pop(identity, None)

    def move_to(self, device: Any) -> None:
        buffers.use_device(device)
        self.refitter = refitting.Refitter()
        for identity, buffer in list(self.buffers.items()):
            try:
                self.buffers[identity] = buffers.upload(buffers.download(buffer))
            except DeviceError as error:
                self.errors.failed[identity] = Fault.of(error)
                del self.buffers[identity]
