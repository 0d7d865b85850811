"""How large steps, pages and the KV cache are, where the user has not said."""

from dataclasses import dataclass

from deferfuse import config
from deferfuse.backends.pjrt import client
from deferfuse.record import startup

_SMALLEST_BUCKET, _FEWEST_SCORED = 4, 32
# A cache's size is part of each executable's key, so it should not follow every byte that is free.
_GRAIN = 2**26
_ON_THE_HOST, _LEAST_CHIP = 2**30, 2**34


@dataclass(frozen=True)
class Defaults:
    tokens: int  # in a step
    sequences: int
    page: int


def defaults() -> Defaults:
    """It does not open the device, which an engine's other processes may need."""
    expected = client.expected_backend()
    if expected.is_host:
        return Defaults(256, 32, 16)
    # The TPU's kernel keeps the table of pages in its small scalar memory.
    return Defaults(2048, 128, 128 if expected.has_mosaic else 16)


def expected_memory() -> int:
    """For an engine that wants a figure before a worker has the device. No size follows."""
    return client.total_memory() if startup.is_started() else _LEAST_CHIP


@dataclass(frozen=True)
class Limits:
    """Of one step, and of the model."""

    tokens: int
    sequences: int
    length: int
    page: int
    vocabulary: int
    drafts: int = 0  # the most guessed tokens of a sequence

    @property
    def buckets(self) -> list[int]:
        """The numbers of tokens that steps are padded to."""
        doubled = (_SMALLEST_BUCKET << count for count in range(self.tokens.bit_length()))
        return [*(each for each in doubled if each < self.tokens), self.tokens]

    @property
    def pages(self) -> int:
        """Of one sequence."""
        return -(-self.length // self.page)

    @property
    def scored(self) -> int:
        """The tokens of prompts that one launch scores."""
        return min(self.tokens, max(self.sequences, _FEWEST_SCORED))

    def rows_for(self, tokens: int) -> int:
        """Of the logits, in a step of this many tokens."""
        return min(tokens, self.sequences * (1 + self.drafts))


def cache_bytes(limits: Limits, bytes_per_token: int, width: int, share: float) -> int:
    """For a loaded model that is `width` wide. Everything may take `share` of the memory."""
    if (chosen := config.kv_cache_size()) is not None:
        return chosen
    if client.backend().is_host:
        longest = (limits.pages + 1) * limits.page * bytes_per_token
        return min(max(_ON_THE_HOST, longest), client.free_memory() // 2 // _GRAIN * _GRAIN)
    # Generous for one layer's activations, sampling's two tables, and its copies of the logits.
    rows = max(limits.rows_for(limits.tokens), limits.scored)
    step = 4 * (32 * limits.tokens * width + (2 * limits.sequences + 8 * rows) * limits.vocabulary)
    kept_free = int((1 - share) * client.total_memory())
    return max(client.free_memory() - kept_free - step, 0) // _GRAIN * _GRAIN
