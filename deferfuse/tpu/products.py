"""`torch.tpu.precision`: the precision of float32 matrix products, convolutions and attention."""

from contextlib import ContextDecorator

from deferfuse.record.context import Precision, local_precision


class precision(ContextDecorator):
    """Ops that this thread records inside, backward passes included, have this precision."""

    def __init__(self, level: Precision) -> None:
        if not isinstance(level, Precision):
            known = ", ".join(f"torch.tpu.Precision.{each.name}" for each in Precision)
            raise TypeError(f"The precision must be one of {known}, not {level!r}.")
        self._level = level
        self._previous: list[int | None] = []

    def __enter__(self) -> None:
        self._previous.append(local_precision.get())
        local_precision.set(self._level.value)

    def __exit__(self, *exception: object) -> None:
        local_precision.set(self._previous.pop())

    def _recreate_cm(self) -> "precision":
        return precision(self._level)
