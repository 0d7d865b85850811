"""A world whose devices are connected: records collectives, and decides where regions end."""

import contextlib
import threading
from collections.abc import Iterator, Sequence
from typing import Any

from torch.distributed import DistBackendError

from deferfuse.backends.pjrt import client, cluster
from deferfuse.compat.torch_internals import Op, unobserved
from deferfuse.distributed.agreement import Agreement, Policy
from deferfuse.distributed.link import Link, Ranks
from deferfuse.distributed.messages import Mail
from deferfuse.distributed.watchdog import Watchdog
from deferfuse.frontends.device import scopes, threads
from deferfuse.graph.cuts import Reason
from deferfuse.record import modes
from deferfuse.record.modes import EagerMode
from deferfuse.runtime import faults
from deferfuse.runtime.runtime import runtime

_DEBUG = EagerMode.DEFER_NEVER_AND_LAUNCH_BLOCKING
# A rank that records nothing for this long may be waiting for a peer that waits for it.
_IDLE_SECONDS = 0.5


def use_devices(own: Any, ids: Sequence[int]) -> None:
    if own is not client.device():
        runtime.change_device(own, threads.own_cuts().inbox)
    cluster.assign(ids)


class Session:
    def __init__(self, link: Link, stage: str) -> None:
        self.link, self.stage = link, stage
        self.lock = threading.RLock()  # collectives are recorded one at a time, in one order
        self.watchdog = Watchdog(link)
        self.agreement = Agreement(link, self.watchdog)
        self.mail = Mail(self)
        self._recorder: threading.Thread | None = None  # of the pending collectives
        self._cuts: threads.ThreadCuts | None = None  # of the one tape that holds them
        self._is_promised = False  # whether they are inside `spmd_safe`, whose end will cut
        self._closed = threading.Event()
        self._helper = threading.Thread(target=self._help, name="deferfuse-idle", daemon=True)
        self._helper.start()
        faults.diagnoses.append(self._diagnose)

    def _diagnose(self) -> faults.Fault | None:
        message = self.watchdog.failure()
        return None if message is None else faults.Fault(DistBackendError, message)

    def policy(self, ranks: Ranks, seconds: float) -> tuple[Policy, bool]:
        """For a collective that this thread calls now: its policy, and whether it may fuse."""
        scope, mode = scopes.this_thread.scope, modes.current_mode()
        is_debug = scope.is_debug or mode is _DEBUG
        is_wanted = scope.is_spmd_safe or self.stage != "OFF"
        # Only a compiled graph has guards, which vouch that it is what it was the last time.
        remembers = scope.is_compiled and self.stage != "DISPATCH_STAGE" and not is_debug
        insists = scope.is_spmd_safe and is_debug
        policy = Policy(ranks, seconds, is_wanted or is_debug, remembers, insists)
        return policy, is_wanted and mode is EagerMode.DEFER_AND_FUSE

    @contextlib.contextmanager
    def recording(self, ranks: Ranks, name: str) -> Iterator[None]:
        """The scope of one call's ops, which are launched as this thread's mode demands."""
        mode = modes.current_mode()
        self.watchdog.check(ranks)
        threads.own_cuts().wait_for_checks()
        if (loss := self.link.loss(ranks)) is not None:
            raise DistBackendError(f"tpu_dist: {name} cannot run, because {loss}.")
        with self.lock, unobserved(), modes.set_eager_mode(EagerMode.DEFER_AND_FUSE):
            yield
            if mode is not EagerMode.DEFER_AND_FUSE:
                self.cut()
        if mode is _DEBUG:
            self.wait(ranks)
            runtime.synchronize(threads.own_cuts().inbox)

    def record(self, policy: Policy, fuses: bool, op: Op, *arguments: Any) -> None:
        """Call this inside `recording`."""
        # Collectives are launched in the order of their calls, whichever threads made them.
        if self._cuts is not (cuts := threads.own_cuts()):
            self.flush()
            self._cuts = cuts
        if not fuses or (self.agreement.is_pending and policy != self.agreement.policy):
            self.cut()
        self.agreement.expect(policy)
        op(*arguments, ranks=policy.ranks)
        self.agreement.recorded += 1
        self._recorder = threading.current_thread()
        self._is_promised = scopes.this_thread.scope.is_spmd_safe
        if not fuses:
            self.cut()

    def cut(self) -> None:
        threads.own_cuts().cut(Reason.COLLECTIVE)

    def flush(self) -> None:
        """Launch the pending collectives, before waiting for a rank that may wait for them."""
        if self.agreement.is_pending and self._cuts is not None:
            self._cuts.cut(Reason.COLLECTIVE)

    def flush_own(self) -> None:
        if self._recorder is threading.current_thread():
            self.flush()

    def wait(
        self, ranks: Ranks, serial: float = float("inf"), seconds: float = float("inf")
    ) -> None:
        """Block until the collectives up to `serial` are done."""
        if serial > self.agreement.launched:
            self.flush()
        has_finished = self.watchdog.settle(seconds, serial)
        self.watchdog.check(ranks)
        if not has_finished:
            raise DistBackendError(
                self.watchdog.failure() or f"tpu_dist: waiting timed out after {seconds:g} s."
            )

    def _help(self) -> None:
        """Launch what others wait for, while this rank sleeps or is blocked on the host."""
        seen = None
        while not self._closed.wait(_IDLE_SECONDS):
            earlier, seen = seen, None
            if not self.agreement.is_pending and not self.link.matches:
                continue
            if not self.lock.acquire(blocking=False):
                continue
            try:
                seen = threads.counts()
                if seen == earlier and not (self.agreement.is_pending and self._is_promised):
                    self.flush()
                    self.mail.deliver()
            except Exception as error:
                self.watchdog.unreported = str(error)
            finally:
                self.lock.release()

    def finish(self) -> None:
        """Run all that was called, and raise any failure that the program has not yet heard of."""
        self.flush()
        self.mail.finish()
        self.watchdog.settle(float("inf"))
        if (message := self.watchdog.unreported) is not None:
            raise DistBackendError(message)

    def close(self) -> None:
        self._closed.set()
        self._helper.join(4 * _IDLE_SECONDS)
        self.watchdog.close()
        faults.diagnoses.remove(self._diagnose)
