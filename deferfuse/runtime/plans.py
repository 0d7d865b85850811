"""Plans and source lines, by the integers that stand for them in a region."""

from typing import TypeVar

from deferfuse.graph.plan import Plan
from deferfuse.graph.region import Bundle

Entry = TypeVar("Entry")


class Generations(dict[int, Entry]):
    """Two generations of entries, so that forgetting never loses one that a pending op uses."""

    def __init__(self) -> None:
        self._older: dict[int, Entry] = {}

    def __missing__(self, identity: int) -> Entry:
        return self._older[identity]

    def start_generation(self) -> None:
        self._older = dict(self)
        self.clear()


known_plans: Generations[Plan | Bundle] = Generations()

_numbers: dict[str, int] = {}
_lines: dict[int, str] = {}


def line_number(line: str) -> int:
    number = _numbers.get(line)
    if number is None:
        # A string's hash is unique enough, and needs no lock as a counter would.
        number = _numbers[line] = abs(hash(line)) % 2**63
        _lines[number] = line
    return number


def line_text(number: int) -> str:
    return _lines[number]
