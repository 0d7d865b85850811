"""Sends and receives between two ranks.

A device runs its launches in order, so a send that blocked it could keep back the receive that
its peer needs first. Each is therefore launched only once the coordinator has matched it.
"""

import threading
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from itertools import count
from typing import Any, Protocol

import torch
from torch.distributed import DistBackendError

from deferfuse.compat.torch_internals import Op, unobserved
from deferfuse.distributed.agreement import Agreement, Policy
from deferfuse.distributed.link import Link, Ranks
from deferfuse.ops.training.collectives import TRANSFER


@dataclass
class Message:
    kind: str  # send or receive
    tensor: torch.Tensor
    peers: Ranks  # one, unless any rank of the group may send
    seconds: float
    serial: int | None = None  # of its collective, once that is launched
    error: Exception | None = None
    future: torch.futures.Future[Any] = field(default_factory=torch.futures.Future)

    @property
    def type(self) -> str:
        return f"{self.tensor.numel()} elements of {self.tensor.dtype}"


class Sender(Protocol):
    """What messages need of the session that owns them."""

    link: Link
    agreement: Agreement
    lock: "threading.RLock"

    def flush(self) -> None: ...
    def recording(self, ranks: Ranks, name: str) -> AbstractContextManager[None]: ...
    def record(self, policy: Policy, fuses: bool, op: Op, *arguments: Any) -> None: ...


class Mail:
    def __init__(self, session: Sender) -> None:
        self.session, self.link = session, session.link
        self._open: dict[int, Message] = {}
        self._numbers = count()

    def post(self, message: Message, channel: str) -> None:
        self.session.flush()
        if message.kind == "send":
            # The caller may change its tensor at once, as a stream would let it.
            with unobserved():
                flat = message.tensor.new_empty(message.tensor.numel())
                flat.view(message.tensor.shape).copy_(message.tensor)
            message.tensor = flat
        number = next(self._numbers)
        self._open[number] = message
        peer = message.peers[0] if len(message.peers) == 1 else None
        post = {"kind": message.kind, "peer": peer, "channel": channel, "type": message.type}
        self.link.send("post", {**post, "number": number})

    def deliver(self) -> None:
        """Launch what has been matched, in the coordinator's order."""
        with self.session.lock:
            while self.link.matches:
                number, peer, peer_type = self.link.matches.popleft()
                message = self._open[number]
                message.peers = (peer,)
                try:
                    self._transfer(message, peer, peer_type)
                except Exception as error:
                    message.error = error
                finally:
                    self._close(number)

    def _close(self, number: int) -> None:
        message = self._open.pop(number)
        message.serial = self.session.agreement.recorded
        if message.error is None:
            message.future.set_result([message.tensor])
        else:
            message.future.set_exception(message.error)
        with self.link.changed:
            self.link.changed.notify_all()

    def _transfer(self, message: Message, peer: int, peer_type: str) -> None:
        own, tensor, is_send = self.link.rank, message.tensor, message.kind == "send"
        if peer_type != message.type:
            raise DistBackendError(
                f"tpu_dist: this rank's {message.kind} has {message.type}, "
                f"but that of {self.link.named([peer])} has {peer_type}."
            )
        if not tensor.numel():
            return
        pair = (min(own, peer), max(own, peer))
        with self.session.recording(pair, message.kind):
            flat = tensor if is_send else tensor.new_zeros(tensor.numel())
            source = pair.index(own if is_send else peer)
            self.session.record(Policy(pair, message.seconds), False, TRANSFER, [flat], source)
            if not is_send:
                tensor.copy_(flat.view(tensor.shape))

    def wait(self, message: Message, seconds: float | None = None) -> None:
        """Wait until the message is launched, and raise its error."""
        if message.serial is None:
            self.session.flush()
        task = f"a {message.kind}"
        while message.serial is None:
            try:
                if not self.link.wait_for(
                    lambda: self.link.matches or message.serial is not None,
                    message.peers if len(message.peers) == 1 else (),
                    seconds or message.seconds,
                    task,
                ):
                    raise DistBackendError(
                        f"tpu_dist: {task} timed out: {self.link.named(message.peers)} posted "
                        f"nothing to match it within {seconds or message.seconds:g} s."
                    )
            except DistBackendError as error:
                self._cancel(message, error)
            self.deliver()
        if message.error is not None:
            raise message.error

    def _cancel(self, message: Message, error: Exception) -> None:
        for number in [number for number, each in self._open.items() if each is message]:
            self.link.ask("cancelled", "cancel", number)
            with self.session.lock:
                # It may have been matched at the last moment.
                self.deliver()
                if number in self._open:
                    message.error = error
                    self._close(number)

    def drain(self) -> None:
        """Before a collective: two ranks must not launch it and a message in opposite orders."""
        for message in list(self._open.values()):
            self.wait(message)

    def finish(self) -> None:
        """A send that nobody waited for still goes. A receive that nobody waited for is moot."""
        for message in list(self._open.values()):
            if message.kind == "send":
                self.wait(message)
            else:
                self._cancel(message, DistBackendError("tpu_dist: the group was destroyed."))
