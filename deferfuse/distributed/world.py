"""The processes whose devices can work together: those of the first `tpu_dist` group.

Groups that nobody named `tpu_dist` may never see the device, so this imports no jax until some
rank asks to connect. Then every rank does, in the background, as it may be busy with other things.
"""

import atexit
import os
import sys
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from torch.distributed import DistBackendError

from deferfuse import config
from deferfuse.compat import process_groups
from deferfuse.distributed import addresses
from deferfuse.distributed.link import FAILED, HEARTBEAT_SECONDS, LEFT, Link
from deferfuse.distributed.watchdog import end_process
from deferfuse.errors import ConfigurationError
from deferfuse.frontends.device import registration
from deferfuse.record import startup

if TYPE_CHECKING:
    from deferfuse.distributed.session import Session

_CONNECTING = "connecting the ranks' devices"
# After a failure of PjRt's or gloo's, the coordinator's news is this long in coming at most.
_NEWS_SECONDS = 2.0


class World:
    def __init__(self, store: Any, rank: int, names: Sequence[int], seconds: float) -> None:
        self.rank, self.names, self.seconds = rank, list(names), seconds
        self.stage = config.handshake_stage()
        self.everyone = tuple(range(len(names)))
        self.group_count = 0
        self.session: Session | None = None
        self._process = os.getpid()
        self._lock = threading.Lock()
        self._connector: threading.Thread | None = None
        self._connection: Future[Any] = Future()
        self.link = self._make_link(store)
        self.link.start()
        atexit.register(self._at_exit)

    def _make_link(self, store: Any) -> Link:
        self.host = addresses.choose(store, self.rank, len(self.names))
        return Link(store, self.host, self.rank, self.names, self._start_connecting)

    def host_backend(self, store: Any, rank: int, size: int, timeout: timedelta) -> Any:
        """What serves a group's CPU tensors."""
        return process_groups.gloo_on(self.host, store, rank, size, timeout)

    def _start_connecting(self, address: str) -> None:
        self._connector = threading.Thread(
            target=self._connect, args=[address], name="deferfuse-connect", daemon=True
        )
        self._connector.start()

    def _connect(self, address: str) -> None:
        try:
            startup.start()
            from deferfuse.backends.pjrt import cluster

            # PjRt's own waits are short, and deaf to a death.
            stages = self.link.meet(self.everyone, self.stage, self.seconds, _CONNECTING, "start")
            if len(set(stages)) > 1:
                raise ConfigurationError(
                    f"TORCH_TPU_SPMD_HANDSHAKE_STAGE must be the same on every rank: {stages}."
                )
            size = len(self.names)
            connection = cluster.connect(address, self.host, self.rank, size, HEARTBEAT_SECONDS)
            own = connection.device.id
            ids = self.link.meet(self.everyone, own, self.seconds, _CONNECTING, room="ids")
            self._connection.set_result((connection, ids))
        except Exception as error:
            self._connection.set_exception(error)
            self.link.send("leave", FAILED)
        with self.link.changed:
            self.link.changed.notify_all()

    def open(self) -> "Session":
        """Connect the devices if that is still to do, and move to the shared client."""
        with self._lock:
            if self.session is None:
                self.link.send("connect")
                registration.activate()
                from deferfuse.distributed.session import Session, use_devices

                # Once the connector runs, it has the better account of any failure.
                self.link.wait_for(
                    lambda: self._connector, self.everyone, self.seconds, _CONNECTING
                )
                if not self.link.wait_for(self._connection.done, (), 2 * self.seconds, _CONNECTING):
                    raise DistBackendError(f"tpu_dist: {_CONNECTING} timed out.")
                connection, ids = self._connection.result()
                use_devices(connection.device, ids)
                self.session = Session(self.link, self.stage)
                # Handlers run last to first, and the runtime's own waits for the device.
                atexit.unregister(self._at_exit)
                atexit.register(self._at_exit)
            return self.session

    def explain(self, ranks: Sequence[int]) -> str | None:
        """After a failure: the rank that is to blame, if any."""
        with self.link.changed:
            return self.link.changed.wait_for(lambda: self.link.loss(ranks), _NEWS_SECONDS)

    def close(self, how: str = LEFT) -> None:
        """Finish what this rank owes the others, and leave. The device keeps working."""
        atexit.unregister(self._at_exit)
        try:
            if self.session is not None and how == LEFT:
                self.session.finish()
        finally:
            self.link.send("leave", how)
            if self._connector is not None:
                self._connector.join(self.seconds)
            if self._connection.done() and self._connection.exception() is None:
                self._connection.result()[0].close()
            if self.session is not None:
                self.session.close()
            self.link.close()

    def _at_exit(self) -> None:
        if os.getpid() != self._process:
            return
        has_crashed = hasattr(sys, "last_value") and not hasattr(sys, "ps1")
        try:
            self.close(FAILED if has_crashed else LEFT)
        except RuntimeError as error:
            end_process(str(error))
        if self.session is not None and not self.session.watchdog.settle(_NEWS_SECONDS):
            end_process("tpu_dist: ending with a collective that the other ranks have not joined.")
