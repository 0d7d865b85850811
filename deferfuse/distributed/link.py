"""A rank's line to the coordinator: meetings, messages, and news of ranks that have gone."""

import contextlib
import json
import os
import secrets
import socket
import subprocess
import sys
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from torch.distributed import DistBackendError

from deferfuse.distributed.addresses import family_of

Ranks = tuple[int, ...]

# PjRt answers a missed heartbeat by aborting. A closed socket tells of a death sooner anyway.
HEARTBEAT_SECONDS = 10**6
DIED, FAILED, LEFT = "died", "failed", "left"
_NEWS = {
    DIED: "died: its process was killed or crashed",
    FAILED: "ended with an error",
    LEFT: "has left the group",
}
_REPLY_SECONDS = 5.0
_sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()


def _close_in_child() -> None:
    """A DataLoader's worker would keep the line open, and so hide its parent's death."""
    for each in list(_sockets):
        if each.fileno() >= 0:
            os.close(each.detach())


os.register_at_fork(after_in_child=_close_in_child)


def _dial(host: str, port: int, secret: str, rank: int) -> socket.socket:
    line = socket.create_connection((host, port))
    line.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    line.sendall(f"{secret} {rank}\n".encode())
    _sockets.add(line)
    return line


def _start_coordinator(store: Any, host: str, size: int) -> socket.socket:
    secret = secrets.token_hex(16)
    with socket.create_server((host, 0), family=family_of(host), backlog=size) as listener:
        port = listener.getsockname()[1]
        line = _dial(host, port, secret, 0)
        # In a session of its own, it outlives the signal that a launcher sends to rank 0's.
        process = subprocess.Popen(
            [sys.executable, "-P", str(Path(__file__).with_name("coordinator.py"))],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            pass_fds=[listener.fileno()],
            start_new_session=True,
        )
        settings = {"host": host, "size": size, "secret": secret, "heartbeat": HEARTBEAT_SECONDS}
        assert process.stdin is not None
        with process.stdin as pipe:
            pipe.write(json.dumps({**settings, "listener": listener.fileno()}).encode())
    threading.Thread(target=process.wait, name="deferfuse-reaper", daemon=True).start()
    store.set("coordinator", json.dumps([host, port, secret]))
    return line


class Link:
    """Ranks are positions in `names`, which holds the numbers that the user knows them by."""

    def __init__(
        self,
        store: Any,
        host: str,
        rank: int,
        names: Sequence[int],
        on_connect: Callable[[str], None],
    ) -> None:
        self.rank, self.names = rank, names
        self.changed = threading.Condition()
        self.gone: dict[int, tuple[str, float]] = {}  # how and when, in the order of going
        self.matches: deque[tuple[int, int, str]] = deque()  # a post, its peer, the peer's type
        self.is_open = True
        self._trouble: str | None = None
        self._on_connect = on_connect
        self._replies: dict[tuple[str, Any], Any] = {}
        self._sending = threading.Lock()
        self._join(store, host)

    def _join(self, store: Any, host: str) -> None:
        if self.rank == 0:
            self._line = _start_coordinator(store, host, len(self.names))
        else:
            far_host, port, secret = json.loads(store.get("coordinator"))
            self._line = _dial(far_host, port, secret, self.rank)
        self._reader = threading.Thread(target=self._read, name="deferfuse-link", daemon=True)

    def start(self) -> None:
        self._reader.start()

    def _read(self) -> None:
        with contextlib.suppress(OSError, ValueError), self._line.makefile("rb") as lines:
            for line in lines:
                kind, subject, *rest = json.loads(line)
                with self.changed:
                    if kind == "connect":
                        self._on_connect(subject)
                    elif kind == "gone":
                        self.gone[subject] = rest[0], time.monotonic()
                    elif kind == "trouble":
                        self._trouble = f"the coordinator failed: {subject}"
                    elif kind == "matched":
                        self.matches.append((subject, rest[0], rest[1]))
                    else:
                        self._replies[kind, subject] = rest
                    self.changed.notify_all()
        with self.changed:
            self.is_open = False
            self.changed.notify_all()

    def send(self, *message: Any) -> None:
        # Whoever waits for the answer learns that the line is down.
        with self._sending, contextlib.suppress(OSError):
            self._line.sendall(json.dumps(message).encode() + b"\n")

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._line.shutdown(socket.SHUT_RDWR)
        self._reader.join(_REPLY_SECONDS)
        self._line.close()

    def named(self, ranks: Iterable[int]) -> str:
        numbers = [str(self.names[rank]) for rank in ranks]
        return f"rank{'s' * (len(numbers) > 1)} {', '.join(numbers)}"

    def loss(self, ranks: Iterable[int]) -> str | None:
        """Why these ranks can no longer work together, if so."""
        if self._trouble is not None:
            return self._trouble
        gone = dict(self.gone)
        lost = [rank for rank in gone if rank in ranks and rank != self.rank]
        if not lost:
            return None if self.is_open else "the coordinator that rank 0 started has died"
        # The others may only have followed a rank that died.
        dead = [rank for rank, (how, _) in gone.items() if how == DIED]
        culprits = dict.fromkeys([*dead[:1], lost[0]])
        return ", and ".join(f"{self.named([rank])} {_NEWS[gone[rank][0]]}" for rank in culprits)

    def wait_for(self, holds: Callable[[], Any], ranks: Ranks, seconds: float, task: str) -> bool:
        """Whether `holds` came true in time. Raises if one of the ranks goes first."""
        with self.changed:
            self.changed.wait_for(lambda: holds() or self.loss(ranks), seconds)
            if holds():
                return True
            if (loss := self.loss(ranks)) is not None:
                raise DistBackendError(f"tpu_dist: {task} cannot finish, because {loss}.")
        return False

    def ask(self, answer: str, question: str, subject: Any) -> Any:
        self.send(question, subject)
        with self.changed:
            key = answer, subject
            self.changed.wait_for(lambda: key in self._replies or not self.is_open, _REPLY_SECONDS)
            return self._replies.pop(key, None)

    def meet(self, ranks: Ranks, note: Any, seconds: float, task: str, room: str = "") -> list[Any]:
        """Wait for the other ranks, and return what each has brought."""
        place = f"{room}{ranks}"
        key = "met", place
        self._replies.pop(key, None)
        self.send("meet", place, ranks, note)
        try:
            self.wait_for(lambda: key in self._replies, ranks, seconds, task)
        finally:
            present = None if key in self._replies else self.ask("withdrawn", "withdraw", place)
        if key not in self._replies:
            late = [rank for rank in ranks if rank not in (present or [[self.rank]])[0]]
            raise DistBackendError(
                f"tpu_dist: {task} timed out: {self.named(late)} did not come within "
                f"{seconds:g} s. Every rank must make the same calls in the same order."
            )
        [notes] = self._replies.pop(key)
        return list(notes * len(ranks) if len(notes) == 1 else notes)
