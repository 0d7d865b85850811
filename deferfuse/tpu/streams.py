"""The streams and events of `torch.tpu`. They are `torch.Stream` and `torch.Event` objects too."""

from contextlib import AbstractContextManager
from typing import Any, Self

import torch

from deferfuse.compat.torch_internals import DEVICE_TYPE_CODE
from deferfuse.config import DEVICE_NAME
from deferfuse.frontends.device import registration as registration
from deferfuse.record.context import HIGH_PRIORITY, PIN_BITS, PINS
from deferfuse.tpu.devices import Device, check_device

_DEVICE_TYPE = DEVICE_TYPE_CODE


def _checked(value: Any, kind: type[torch.Stream] | type[torch.Event]) -> Any:
    """PyTorch's own methods take any object for a stream or an event, and may crash on it."""
    if not isinstance(value, kind):
        raise TypeError(f"Expected a torch.{kind.__name__}, but got {type(value).__name__}.")
    if value.device.type != DEVICE_NAME:
        raise ValueError(f"Expected a tpu {kind.__name__.lower()}, but got one of {value.device}.")
    return value


class Stream(torch.Stream):
    """As `torch.cuda.Stream`. On a TPU, `pinned` keeps its ops on the dense or the sparse cores."""

    def __new__(
        cls, device: Device = None, priority: int = 0, *, pinned: str | None = None, **known: int
    ) -> Self:
        if known:  # an existing stream, by stream_id, device_index and device_type
            return super().__new__(cls, **known)
        check_device(device)
        if pinned not in PINS:
            raise ValueError(f'pinned must be "dense", "sparse" or None, not {pinned!r}.')
        registration.require_shim()
        fresh = torch.Stream(DEVICE_NAME, priority=priority)
        return super().__new__(cls, fresh.stream_id | PINS.index(pinned), 0, _DEVICE_TYPE)

    @property
    def pinned(self) -> str | None:
        return PINS[self.stream_id & PIN_BITS]

    @property
    def is_dense(self) -> bool:
        return self.pinned == "dense"

    @property
    def is_sparse(self) -> bool:
        return self.pinned == "sparse"

    @property
    def priority(self) -> int:
        return -1 if self.stream_id & HIGH_PRIORITY else 0

    def wait_event(self, event: torch.Event) -> None:
        super().wait_event(_checked(event, torch.Event))

    def wait_stream(self, stream: torch.Stream) -> None:
        super().wait_stream(_checked(stream, torch.Stream))

    def record_event(self, event: torch.Event | None = None) -> torch.Event:
        event = Event() if event is None else _checked(event, torch.Event)
        event.record(self)
        return event

    def __eq__(self, other: object) -> bool:
        return isinstance(other, torch.Stream) and super().__eq__(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = torch.Stream.__hash__

    def __repr__(self) -> str:
        return f"<torch.tpu.Stream id={self.stream_id} pinned={self.pinned}>"


class Event(torch.Event):
    """As `torch.cuda.Event`. Recording one ends the pending region only with `enable_timing`."""

    def __new__(
        cls, enable_timing: bool = False, blocking: bool = False, interprocess: bool = False
    ) -> Self:
        if interprocess:
            raise NotImplementedError("A tpu event cannot be shared between processes.")
        registration.require_shim()
        return super().__new__(
            cls, DEVICE_NAME, enable_timing=bool(enable_timing), blocking=bool(blocking)
        )

    def __init__(
        self, enable_timing: bool = False, blocking: bool = False, interprocess: bool = False
    ) -> None:
        self._timed = bool(enable_timing)

    def record(self, stream: torch.Stream | None = None) -> None:
        super().record(None if stream is None else _checked(stream, torch.Stream))

    def wait(self, stream: torch.Stream | None = None) -> None:
        super().wait(None if stream is None else _checked(stream, torch.Stream))

    def elapsed_time(self, end_event: torch.Event) -> float:
        """The milliseconds from this event to `end_event`. It waits for both."""
        # PyTorch's method refuses a subclass as its argument.
        events = self, _checked(end_event, torch.Event)
        if not all(event.event_id for event in events):
            raise ValueError("Both events must be recorded before calculating elapsed time.")
        start, end = (registration.require_shim().mark_of(event.event_id) for event in events)
        if not (self._timed and getattr(end_event, "_timed", end.timed)):
            raise ValueError("Both events must be created with argument 'enable_timing=True'.")
        for event in events:
            event.synchronize()
        return float(1000 * (end.reached - start.reached))


def _known(stream_id: int) -> Stream:
    return Stream(stream_id=stream_id, device_index=0, device_type=_DEVICE_TYPE)


def current_stream(device: Device = None) -> Stream:
    check_device(device)
    return _known(registration.require_shim().current_stream())


def default_stream(device: Device = None) -> Stream:
    check_device(device)
    return _known(0)


def set_stream(stream: torch.Stream | None) -> None:
    if stream is not None:
        torch.accelerator.set_stream(_checked(stream, torch.Stream))


class StreamContext(AbstractContextManager[None]):
    """Makes a stream current. It may be entered again, and None changes nothing."""

    def __init__(self, stream: torch.Stream | None) -> None:
        self.stream = None if stream is None else _checked(stream, torch.Stream)
        self._previous: list[Stream] = []

    def __enter__(self) -> None:
        if self.stream is not None:
            self._previous.append(current_stream())
            set_stream(self.stream)

    def __exit__(self, *exception: object) -> None:
        if self.stream is not None:
            set_stream(self._previous.pop())


def stream(stream: torch.Stream | None) -> StreamContext:
    return StreamContext(stream)


def is_current_stream_capturing() -> bool:
    return False


def make_graphed_callables(callables: Any, sample_args: Any, *options: Any, **more: Any) -> Any:
    """They are fused as they are."""
    return callables
