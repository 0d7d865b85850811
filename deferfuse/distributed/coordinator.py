"""The process through which ranks meet. It carries no tensor data.

It is apart from every rank because PjRt aborts all who are connected when its coordination service
dies, and the death of rank 0 must be an ordinary error. It ends when the last rank has gone.

Rank 0 runs this file as a script, so it imports nothing of deferfuse's. Messages are lines of JSON.
"""

import asyncio
import hmac
import json
import os
import socket
import sys
from typing import Any

_LONGEST_LINE = 2**28


class Coordinator:
    def __init__(self, host: str, size: int, secret: str, heartbeat: int) -> None:
        self.host, self.size, self.secret, self.heartbeat = host, size, secret, heartbeat
        self.writers: dict[int, asyncio.StreamWriter] = {}
        self.notices: list[list[Any]] = []  # all that was said to everyone
        self.gone: set[int] = set()
        self.meetings: dict[str, dict[int, Any]] = {}
        self.unmatched: dict[str, list[dict[str, Any]]] = {"send": [], "receive": []}
        self.service: Any = None
        self.finished = asyncio.Event()

    def tell(self, rank: int, *message: Any) -> None:
        if rank in self.writers:
            self.writers[rank].write(json.dumps(message).encode() + b"\n")

    def announce(self, *message: Any) -> None:
        self.notices.append(list(message))
        for rank in self.writers:
            self.tell(rank, *message)

    def on_connect(self, rank: int) -> None:
        """Start PjRt's service, and have every rank connect its device."""
        if self.service is not None:
            return
        from jaxlib import _jax

        with socket.create_server((self.host, 0), family=_family(self.host)) as probe:
            port = probe.getsockname()[1]
        address = f"[{self.host}]:{port}" if ":" in self.host else f"{self.host}:{port}"
        self.service = _jax.get_distributed_runtime_service(
            address, self.size, heartbeat_timeout=self.heartbeat, recoverable=True
        )
        self.announce("connect", address)

    def on_meet(self, rank: int, place: str, ranks: list[int], note: Any) -> None:
        notes = self.meetings.setdefault(place, {})
        notes[rank] = note
        if len(notes) == len(ranks):
            del self.meetings[place]
            ordered = [notes[member] for member in ranks]
            is_unanimous = ordered.count(note) == len(ranks)
            for member in ranks:
                self.tell(member, "met", place, [note] if is_unanimous else ordered)

    def on_withdraw(self, rank: int, place: str) -> None:
        notes = self.meetings.get(place, {})
        self.tell(rank, "withdrawn", place, list(notes))
        notes.pop(rank, None)

    def on_post(self, rank: int, post: dict[str, Any]) -> None:
        """Pair sends with receives. All ranks hear of pairs in one order, so none deadlocks."""
        post["rank"], is_send = rank, post["kind"] == "send"
        others = self.unmatched["receive" if is_send else "send"]
        for other in others:
            send, receive = (post, other) if is_send else (other, post)
            if (
                send["channel"] == receive["channel"]
                and send["peer"] == receive["rank"]
                and receive["peer"] in (send["rank"], None)
            ):
                others.remove(other)
                self.tell(send["rank"], "matched", send["number"], receive["rank"], receive["type"])
                self.tell(receive["rank"], "matched", receive["number"], send["rank"], send["type"])
                return
        self.unmatched[post["kind"]].append(post)

    def on_cancel(self, rank: int, number: int) -> None:
        for posts in self.unmatched.values():
            posts[:] = [each for each in posts if (each["rank"], each["number"]) != (rank, number)]
        self.tell(rank, "cancelled", number)

    def on_leave(self, rank: int, how: str) -> None:
        if rank not in self.gone:
            self.gone.add(rank)
            for posts in self.unmatched.values():
                posts[:] = [each for each in posts if each["rank"] != rank]
            self.announce("gone", rank, how)

    async def serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        secret, _, number = (await reader.readline()).partition(b" ")
        if not hmac.compare_digest(secret, self.secret.encode()):
            writer.close()
            return
        rank = int(number)
        self.writers[rank] = writer
        for notice in self.notices:
            self.tell(rank, *notice)
        try:
            while (line := await reader.readline()).endswith(b"\n"):
                kind, *fields = json.loads(line)
                getattr(self, f"on_{kind}")(rank, *fields)
        except ConnectionError:
            pass
        except Exception as error:
            self.announce("trouble", repr(error))
        finally:
            del self.writers[rank]
            self.on_leave(rank, "died")
            if not self.writers:
                self.finished.set()

    async def run(self, listener: socket.socket) -> None:
        await asyncio.start_server(self.serve, sock=listener, limit=_LONGEST_LINE)
        await self.finished.wait()


def _family(host: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in host else socket.AF_INET


def main() -> None:
    """Rank 0 has connected already, so that its death is seen from the first moment."""
    settings = json.load(sys.stdin)
    listener = socket.socket(fileno=settings.pop("listener"))
    asyncio.run(Coordinator(**settings).run(listener))
    os._exit(0)


if __name__ == "__main__":
    main()
