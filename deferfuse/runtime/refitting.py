"""Gives values the padding that an executable expects, which may be none."""

from collections.abc import Iterable

import numpy as np

from deferfuse.backends.pjrt import buffers
from deferfuse.backends.pjrt.buffers import Buffer
from deferfuse.graph.arrays import Sizes
from deferfuse.graph.region import FIRST_INPUT, Region
from deferfuse.runtime.meter import Meter
from deferfuse.runtime.recipes import Recipe
from deferfuse.shapes.size_models import BoundedRecipe


def _corner(shape: Sizes) -> tuple[slice, ...]:
    return tuple(map(slice, shape))


class PaddedValues(dict[int, Sizes]):
    """The true shape of each value whose buffer is larger."""

    def trimmed(self, identity: int, array: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(array[_corner(self[identity])]) if identity in self else array

    def refit(self, region: Region, recipe: Recipe, table: dict[int, Buffer], meter: Meter) -> None:
        """Through the host, which needs no compile. In a steady loop only uploads need it."""
        exact = recipe.exact if isinstance(recipe, BoundedRecipe) else recipe.program
        for (operand, wanted), true in zip(
            recipe.program.inputs.items(), exact.inputs.values(), strict=True
        ):
            identity = region.inputs[FIRST_INPUT - operand]
            if (identity in self or wanted.shape != true.shape) and table[
                identity
            ].shape != wanted.shape:
                # Set bits are NaN or -1, so that padding which reached a result would show.
                array = np.empty(wanted.shape, wanted.dtype)
                array.view(np.uint8)[...] = 1 if wanted.dtype == bool else 255
                array[_corner(true.shape)] = buffers.download(table[identity])[_corner(true.shape)]
                self[identity] = true.shape
                table[identity] = buffers.upload(array)
                meter.release([identity])
                meter.add(identity, table[identity])
                if wanted.shape == true.shape:
                    del self[identity]

    def note_results(self, region: Region, recipe: BoundedRecipe) -> None:
        self.update((region.first + place, shape) for place, shape in recipe.true_shapes.items())

    def forget(self, ids: Iterable[int]) -> None:
        for identity in ids:
            self.pop(identity, None)
