import contextlib
import gc

import jax
import pytest
import torch

import deferfuse
from deferfuse.backends.offline.targets import has_gpu_compiler, has_libtpu
from deferfuse.backends.pjrt import client
from deferfuse.frontends.device import registration
from tests.support import forget_history, reading_from_the_device

pytest_plugins = ["tests.platforms", "tests.rehearsal"]

MODES = {
    "strict": torch.tpu.EagerMode.DEFER_NEVER,
    "debug": torch.tpu.EagerMode.DEFER_NEVER_AND_LAUNCH_BLOCKING,
    "fused": torch.tpu.EagerMode.DEFER_AND_FUSE,
}


@pytest.fixture(autouse=True, scope="module")
def short_collections():
    """Or each full collection would walk all that earlier files have left in JAX's caches."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def fresh_start():
    torch.manual_seed(0)
    registration.activate()
    with contextlib.suppress(Exception):  # which the last test has left
        torch.tpu.synchronize()
    deferfuse.reset_stats()
    forget_history()
    mode = torch.tpu.eager_mode
    yield
    # A script that a command ran in this process may have set it.
    if torch.tpu.eager_mode != mode:
        torch.tpu.eager_mode = mode


@pytest.fixture(autouse=True)
def lowerings_give_the_results(request):
    is_of_lowerings = request.path.parent.name in ("ops", "shapes", "kernels")
    with reading_from_the_device() if is_of_lowerings else contextlib.nullcontext():
        yield


@pytest.fixture(autouse=True)
def only_executables_run(monkeypatch):
    """Or a test that has compiled much would compare ATen with itself."""
    monkeypatch.setattr(client.CPU, "interprets", False)


@pytest.fixture(params=MODES)
def mode(request):
    """Runs the test in each of the three modes."""
    with torch.tpu.set_eager_mode(MODES[request.param]):
        yield MODES[request.param]


@pytest.fixture
def fused():
    """Runs the test in DeferAndFuse, which compiles least."""
    with torch.tpu.set_eager_mode(MODES["fused"]):
        yield


@pytest.fixture
def libtpu():
    if not has_libtpu():
        pytest.skip("libtpu is not installed")


@pytest.fixture
def gpu_compiler():
    if not has_gpu_compiler():
        pytest.skip("the cuda-compiler extra is not installed")


# It is one thread's, and part of JAX's keys, so nothing that runs here gets a TPU's trace.
_IS_FOR_A_TPU = jax.make_user_context(False)


@pytest.fixture
def lowering_for_a_tpu(monkeypatch):
    """Gives the StableHLO that a TPU would get. JAX makes Mosaic modules without libtpu."""

    usual = client.backend
    monkeypatch.setattr(client, "backend", lambda: client.TPU if _IS_FOR_A_TPU.value else usual())

    def lower(*tensors):
        with _IS_FOR_A_TPU(True):
            return deferfuse.stablehlo(*tensors)

    return lower
