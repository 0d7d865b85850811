"""How one request's next token is chosen, in the form that the device's sampling takes."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

MOST_LOGPROBS = 20
# Of one request, beside the tokens of its own text: those that it biases or bans.
MOST_NAMED_TOKENS = 2048


@dataclass
class Choice:
    temperature: float = 0
    top_k: int = 0
    top_p: float = 1
    min_p: float = 0
    uniform: float = 0
    wants_logprobs: bool = False
    changes: np.ndarray | None = None  # from `changes_for`
    allowed: np.ndarray | None = None  # a bit for each token, in 32-bit words


def uniform_for(seed: int, position: int) -> float:
    """A request's draw depends on nothing else: not its batch, nor whether it was preempted."""
    bits = np.random.Philox(key=seed % 2**64, counter=position).random_raw()
    return float(int(bits) >> 40) / 2**24


def bits_of(tokens: Iterable[int], vocabulary: int) -> np.ndarray:
    flags = np.zeros(-(-vocabulary // 32) * 32, bool)
    flags[list(tokens)] = True
    return np.packbits(flags, bitorder="little").view(np.int32)


def changes_for(
    repeated: Sequence[int],
    output: Sequence[int],
    penalties: tuple[float, float, float],
    biases: Mapping[int, float],
    banned: Collection[int],
) -> np.ndarray | None:
    """`penalties` are for repetition, which counts `repeated`, and for frequency and presence."""
    repetition, frequency, presence = penalties
    lists = (
        repeated if repetition != 1 else (),
        output if frequency or presence else (),
        biases,
        banned,
    )
    seen, made, biased, barred = (np.fromiter(each, np.int64) for each in lists)
    if not len(tokens := np.unique(np.concatenate([seen, made, biased, barred]))):
        return None
    counts = np.bincount(tokens.searchsorted(made), minlength=len(tokens))
    changes = np.zeros((len(tokens), 4), np.float32)
    changes[:, 0], changes[:, 2] = tokens, np.where(np.isin(tokens, seen), repetition, 1)
    changes[tokens.searchsorted(biased), 1] = list(biases.values())
    changes[:, 3] = -frequency * counts - presence * (counts > 0)
    changes[tokens.searchsorted(barred), 3] = -np.inf
    return changes
