"""Plans by signature. Those of signatures that do not come back are soon forgotten."""

import threading
from dataclasses import dataclass, field
from itertools import chain

from deferfuse.cache.probation import Sightings
from deferfuse.graph.region import Bundle
from deferfuse.record import native
from deferfuse.record.frontend import frontends
from deferfuse.record.planning.planner import CallPlan
from deferfuse.runtime.plans import known_plans
from deferfuse.runtime.runtime import runtime

_BATCH = 512

Entry = CallPlan | str  # a string is the reason that there is no plan


@dataclass
class _Batch:
    entries: dict[bytes, Entry] = field(default_factory=dict)
    ids: set[int] = field(default_factory=set)  # with those of plans that serve no signature
    count: int = 0


def _needed_words() -> set[int]:
    """Among them are the ids of all plans that have yet to be launched, or are in a bundle."""
    # An op goes from a tape to the queue, so in this order none is missed.
    words = set(chain.from_iterable(each.tape.peek([])[0] for each in list(frontends)))
    bundles = [each for each in list(known_plans.values()) if isinstance(each, Bundle)]
    return words.union(runtime.queued_words(), *(each.plan_ids for each in bundles))


class PlanTable:
    """New signatures pass through three batches. The shim forgets those of the last, and so asks
    for the ones that are still in use, which then stay. So does one that is planned a second time.
    """

    def __init__(self) -> None:
        self._lasting = _Batch()
        self._batches = _Batch(), _Batch(), _Batch()  # the newest first
        self._sightings = Sightings()
        self._lock = threading.RLock()  # a plan that one thread adds must outlast another's sweep

    def __len__(self) -> int:
        return sum(len(each.entries) for each in (self._lasting, *self._batches))

    @property
    def lasting_count(self) -> int:
        return self._lasting.count

    def get(self, signature: bytes) -> Entry | None:
        new, middle, old = self._batches
        if signature in old.entries:
            with self._lock:
                if (entry := old.entries.pop(signature, None)) is not None:
                    self._add(self._lasting, signature, entry)
        lasting = self._lasting.entries
        return lasting.get(signature) or new.entries.get(signature) or middle.entries.get(signature)

    def put(self, signature: bytes | None, entry: Entry) -> None:
        with self._lock:
            if self._batches[0].count >= _BATCH:
                self._forget_oldest()
            is_repeat = signature is not None and self._sightings.is_repeat(signature)
            self._add(self._lasting if is_repeat else self._batches[0], signature, entry)

    def _add(self, batch: _Batch, signature: bytes | None, entry: Entry) -> None:
        batch.count += 1
        if not isinstance(entry, str):
            for plan in (entry.plan, entry.plan.without_checks()):
                batch.ids.add(plan.id)
                known_plans[plan.id] = plan
        if signature is not None:
            batch.entries[signature] = entry

    def _forget_oldest(self) -> None:
        new, middle, old = self._batches
        self._batches = (newest := _Batch()), new, middle
        # Another thread may have been about to hand the shim one of the oldest, the last time.
        native.shim.forget_signatures([*middle.entries, *old.entries])
        newest.ids |= old.ids & _needed_words()
        for identity in old.ids - newest.ids - new.ids - middle.ids - self._lasting.ids:
            known_plans.pop(identity, None)

    def clear(self) -> None:
        """Pending ops keep their plans."""
        self._batches[0].ids.update(self._lasting.ids)
        self._lasting = _Batch()
        for batch in self._batches:
            batch.entries.clear()
