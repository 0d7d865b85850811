"""One process that stands for a whole job, for `deferfuse check --chips`.

It is rank 0, and every other rank is taken to do and to hold what it does.
"""

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

from deferfuse import config
from deferfuse.compat import patches, process_groups
from deferfuse.compat.torch_internals import tree_leaves, tree_map_only
from deferfuse.distributed import addresses
from deferfuse.distributed.link import Link, Ranks
from deferfuse.distributed.world import World
from deferfuse.frontends.device import registration

if TYPE_CHECKING:
    from deferfuse.distributed.session import Session

job_size: int | None = None


class LoneLink(Link):
    def _join(self, store: Any, host: str) -> None:
        """There is no coordinator."""

    def start(self) -> None:
        """There is nothing to listen to."""

    def send(self, *message: Any) -> None:
        if message[0] == "post":
            post = message[1]
            peer = 1 if post["peer"] is None else post["peer"]
            self.matches.append((post["number"], peer, post["type"]))

    def close(self) -> None:
        self.is_open = False

    def ask(self, answer: str, question: str, subject: Any) -> Any:
        return None

    def meet(self, ranks: Ranks, note: Any, seconds: float, task: str, room: str = "") -> list[Any]:
        return [note] * len(ranks)


class LoneWorld(World):
    def _make_link(self, store: Any) -> Link:
        self.host = addresses.LOOPBACK
        return LoneLink(store, self.host, self.rank, self.names, self._start_connecting)

    def open(self) -> "Session":
        with self._lock:
            if self.session is None:
                registration.activate()
                from deferfuse.backends.pjrt import cluster
                from deferfuse.distributed.session import Session

                cluster.imagine(len(self.names))
                self.session = Session(self.link, self.stage)
            return self.session

    def host_backend(self, store: Any, rank: int, size: int, timeout: timedelta) -> Any:
        return process_groups.echoing_backend(rank, size)


@contextlib.contextmanager
def passing_integers(on_host: Callable[..., Any], call: Sequence[Any]) -> Iterator[None]:
    """With shapes alone, uploaded integers must still come through: DDP compares sizes."""
    from deferfuse.frontends.device.transfers import is_known_without_computing

    tensors = [each for each in tree_leaves(call) if isinstance(each, torch.Tensor)]
    is_known = all(map(is_known_without_computing, tensors))
    copies = {id(each): each.cpu() for each in tensors if is_known}
    yield
    if is_known:
        on_host(*tree_map_only(torch.Tensor, lambda each: copies[id(each)], call))
        for each in tensors:
            each.copy_(copies[id(each)])


def _meet_nobody(original: Any, url: str, rank: int = -1, size: int = -1, **_: Any) -> Any:
    if size not in (-1, job_size):
        raise ValueError(f"The script asks for {size} ranks, but --chips is {job_size}.")
    yield dist.HashStore(), max(rank, 0), job_size


def _without_gloo(original: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    """A group of gloo's would wait for the other ranks."""
    size, rank, members, backend, *others = arguments
    backend = dist.Backend(config.BACKEND_NAME) if "gloo" in backend else backend
    return original(size, rank, members, backend, *others, **keywords)


def stand_for(size: int) -> None:
    """For the rest of this process. It sets what torchrun would, and opens no port."""
    global job_size
    job_size = size
    counts = dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE", "ROLE_WORLD_SIZE"), str(size))
    places = dict.fromkeys(("RANK", "LOCAL_RANK", "GROUP_RANK", "ROLE_RANK"), "0")
    master = {"MASTER_ADDR": addresses.LOOPBACK, "MASTER_PORT": "29500"}
    config.export(counts | places | master | {"TORCHELASTIC_RUN_ID": f"check-{os.getpid()}"})
    patches.RENDEZVOUS.wrap(_meet_nobody)
    patches.NEW_GROUPS.wrap(_without_gloo)
