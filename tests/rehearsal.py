"""A plugin. With `--rehearse`, the CPU platform behaves as a device at the end of a bus.

Transfers copy and are counted, launches finish late, their errors arrive late, and memory is small.
"""

import contextlib
from dataclasses import dataclass
from itertools import islice, tee

import jax
import numpy as np
import pytest
from jax._src.array import ArrayImpl

from deferfuse.backends.base import Backend
from deferfuse.backends.pjrt import buffers, client
from deferfuse.backends.pjrt.buffers import DeviceError
from deferfuse.backends.pjrt.compiler import Executable
from deferfuse.backends.pjrt.packs import Member
from deferfuse.compat import jax_internals
from deferfuse.frontends.device import registration
from deferfuse.runtime.runtime import runtime

MEMORY = 2 * 2**30
# Unless something waits for it, a launch is seen to be running this often.
_POLLS = 3


@dataclass
class _Launch:
    number: int
    error: str | None
    polls: int = 0


class Accelerator:
    """A *round trip* leaves the device idle until the host has heard from it and answered."""

    def __init__(self):
        self.memory = MEMORY
        self.next_error = None
        self._launched = self._finished = 0
        self.reset()

    def reset(self):
        self.uploads = self.blocking_uploads = self.downloads = self.round_trips = 0

    def free_memory(self):
        return max(self.memory - runtime._values.meter.used, 0)

    def _shortage(self, needs):
        if needs > self.free_memory():
            return f"RESOURCE_EXHAUSTED: {needs} bytes, of {self.free_memory()} that are free."
        return None

    def put(self, original, array, semantics):
        if shortage := self._shortage(array.nbytes):
            raise DeviceError(shortage)
        self.uploads += 1
        self.blocking_uploads += semantics is buffers._COPY_NOW
        return original(array, buffers._COPY_NOW)  # a device never shares the host's memory

    def launch(self, original, executable, arguments, ids, table):
        earlier = (getattr(each, "launch", None) for each in arguments)
        inherited = next((each.error for each in earlier if each and each.error), None)
        error = inherited or self.next_error or self._shortage(executable.needs)
        self._launched, self.next_error = self._launched + 1, None
        launch, (ids, same_ids) = _Launch(self._launched, error), tee(ids)
        original(executable, arguments, ids, table)
        packer, count = executable.packer, len(executable._handlers[0])
        for identity in islice(same_ids, packer._packing.output_count + 1 if packer else count):
            result = table[identity]
            (result.pack.buffer if type(result) is Member else result).launch = launch

    def _is_running(self, buffer):
        return hasattr(buffer, "launch") and buffer.launch.number > self._finished

    def is_ready(self, original, buffer):
        if self._is_running(buffer):
            buffer.launch.polls += 1
            if buffer.launch.polls <= _POLLS or not original(buffer):
                return False
            self._finished = buffer.launch.number
        return original(buffer)

    def _finish(self, buffer):
        if hasattr(buffer, "launch"):
            self._finished = max(self._finished, buffer.launch.number)
            if buffer.launch.error:
                raise DeviceError(buffer.launch.error)

    def _is_last(self, buffer):
        """The device stays busy while the host waits for any other."""
        return self._is_running(buffer) and buffer.launch.number == self._launched

    def block_until_ready(self, original, buffer):
        self.round_trips += self._is_last(buffer)
        self._finish(buffer)
        return original(buffer)

    def to_numpy(self, original, buffer, is_prefetched=False):
        self.downloads += 1
        self.round_trips += not is_prefetched or self._is_last(buffer)
        self._finish(buffer)
        return np.array(original(buffer, is_prefetched))


@contextlib.contextmanager
def rehearsing():
    registration.activate()
    registration.synchronize(raises=False)
    accelerator = Accelerator()
    with pytest.MonkeyPatch.context() as patch:

        def wrap(owner, name, method):
            original = getattr(owner, name)
            patch.setattr(owner, name, lambda *arguments: method(original, *arguments))

        patch.setattr(type(client.backend()), "is_host", False)
        patch.setattr(type(client.backend()), "fails_late", False)
        patch.setattr(type(client.backend()), "sure_bytes", 0)
        for name in ("always_grants", "make_sure_of"):
            patch.setattr(type(client.backend()), name, getattr(Backend, name))
        patch.setattr(client, "_local_memory", lambda: accelerator.memory)
        patch.setattr(client, "free_memory", accelerator.free_memory)
        wrap(buffers, "_put", accelerator.put)
        wrap(jax_internals, "to_numpy", accelerator.to_numpy)
        wrap(Executable, "launch", accelerator.launch)
        wrap(ArrayImpl, "is_ready", accelerator.is_ready)
        wrap(ArrayImpl, "block_until_ready", accelerator.block_until_ready)
        yield accelerator
        registration.synchronize(raises=False)


def pytest_addoption(parser):
    parser.addoption("--rehearse", action="store_true", help="make the CPU act as an accelerator")


@pytest.fixture(scope="session", autouse=True)
def accelerator_of_the_suite(request, platform_of_the_suite):
    with rehearsing() if request.config.getoption("--rehearse") else contextlib.nullcontext() as it:
        yield it


@pytest.fixture
def accelerator(accelerator_of_the_suite):
    """Rehearses for one test, whatever the option."""
    if jax.default_backend() != "cpu":
        pytest.skip("it rehearses on the CPU platform")
    given = accelerator_of_the_suite
    with contextlib.nullcontext(given) if given else rehearsing() as it:
        it.reset()
        yield it
        it.memory, it.next_error = MEMORY, None
