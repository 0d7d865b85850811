"""What sampling knows of each token of a request that has penalties, biases or bans.

A request's rows are uploaded once. From then on the device counts what it chooses.
"""

from collections import OrderedDict
from collections.abc import Collection, Sequence

import numpy as np
import torch
from torch import Tensor

from deferfuse.config import DEVICE_NAME
from deferfuse.ops.serving.sampling import Mark
from deferfuse.serving.sizing import Limits
from deferfuse.serving.texts import Text


class Tables:
    def __init__(self, limits: Limits) -> None:
        sizes = limits.sequences, limits.vocabulary
        self.marks = torch.zeros(sizes, dtype=torch.int32, device=DEVICE_NAME)
        self.biases = torch.zeros(sizes, dtype=torch.float32, device=DEVICE_NAME)
        self._count, self._vocabulary = sizes
        self.slots: OrderedDict[Text, int] = OrderedDict()  # the least recently used first

    def assign(self, texts: Sequence[Text]) -> list[Text]:
        """Give each a slot, and return those that must be written there."""
        for text in filter(self.slots.__contains__, texts):
            self.slots.move_to_end(text)
        for text in texts:
            if text not in self.slots:
                is_full, text.is_counted = len(self.slots) == self._count, False
                self.slots[text] = self.slots.popitem(last=False)[1] if is_full else len(self.slots)
        return [each for each in texts if not each.is_counted]

    def _known(self, tokens: Collection[int]) -> list[int]:
        return [each for each in tokens if 0 <= each < self._vocabulary]

    def rows_of(self, text: Text) -> list[np.ndarray]:
        """What `write` takes."""
        sampling, tokens, size = text.sampling, np.array(text.tokens), self._vocabulary
        marks = Mark.MADE * np.bincount(tokens[text.given :], minlength=size)[:size]
        marks[tokens[: text.given][tokens[: text.given] < size]] |= Mark.IN_PROMPT
        marks[self._known(sampling.stops)] |= Mark.STOPS
        biases = np.full(size, 0 if sampling.allowed is None else -np.inf, np.float32)
        biases[self._known(sampling.allowed or ())] = 0
        biased = self._known(sampling.biases)
        biases[biased] += [sampling.biases[each] for each in biased]
        biases[self._known([each[0] for each in sampling.bad_words if len(each) == 1])] = -np.inf
        return [np.array([self.slots[text]]), marks.astype(np.int32)[None], biases[None]]

    def write(self, slot: Tensor, marks: Tensor, biases: Tensor) -> list[Tensor]:
        self.marks.index_copy_(0, slot, marks)
        self.biases.index_copy_(0, slot, biases)
        return []
