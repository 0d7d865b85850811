"""A plugin that fits the suite to a machine with a chip, or rehearses one anywhere."""

import contextlib
import os

import pytest
import torch

from deferfuse.backends.cpu.kernels import FORMS
from deferfuse.backends.cuda.kernels import PLAIN, TRITON
from deferfuse.backends.pjrt import client
from deferfuse.backends.tpu import chips
from deferfuse.config import keep_libtpu_offline
from deferfuse.diagnostics.survey import planning_for
from tests.support import interpreting_triton

# What decides a count of launches or compiles, beside the kernels.
_TRAITS = (
    *(
        "has_cheap_loops",
        "sorts_slowly",
        "joins_small_tensors",
        "largest_packed",
        "layer_precision",
    ),
    *(
        "longest_fused_chain",
        "compile_seconds",
        "piece_seconds",
        "flop_rate",
        "byte_rate",
        "op_seconds",
        "overlap_seconds",
    ),
)


def pytest_addoption(parser):
    parser.addoption("--plan-for-tpu", action="store_true", help="fall back where a TPU would")
    parser.addoption("--as-gpu", action="store_true", help="--rehearse, with a GPU's kernels too")


def pytest_configure(config):
    if not chips.count():
        keep_libtpu_offline()  # for the tests that use JAX itself
    config.option.rehearse |= config.option.as_gpu
    config.addinivalue_line("markers", "off_tpu(reason): skipped where ops are planned for a TPU")
    config.addinivalue_line("markers", "cpu_platform(reason): holds for no other platform")


@contextlib.contextmanager
def _as_a_gpu():
    with planning_for("h100"), interpreting_triton(), pytest.MonkeyPatch.context() as patch:
        for name in _TRAITS:
            patch.setattr(type(client.CPU), name, getattr(client.CUDA, name))
        # Without its way to sum, XLA's CPU backend is too inexact.
        sums = [each for each in FORMS if str(each.replaces) == "reduce_sum"]
        patch.setattr(client.CPU, "kernels", lambda build: TRITON + PLAIN + sums)
        yield


@pytest.fixture(scope="session", autouse=True)
def platform_of_the_suite(request):
    with contextlib.ExitStack() as stack:
        if request.config.option.plan_for_tpu:
            stack.enter_context(planning_for("v6e"))
        if request.config.option.as_gpu:
            stack.enter_context(_as_a_gpu())
        if client.backend() is client.TPU:
            # This process holds the chip, perhaps the only one, so those that tests start cannot.
            os.environ["DEFERFUSE_PLATFORM"] = "cpu"
        yield


@pytest.fixture(autouse=True)
def true_float32(request, platform_of_the_suite):
    """The CPU's tolerances allow neither for a GPU's TF32 nor for a TPU's one bfloat16 pass."""
    planned = client.planning_backend()
    for name, is_skipped in (
        ("off_tpu", planned is client.TPU),
        ("cpu_platform", planned is not client.CPU),
    ):
        if is_skipped and (marker := request.node.get_closest_marker(name)):
            pytest.skip(marker.args[0])
    if client.backend() is client.TPU:
        torch.set_float32_matmul_precision("highest")
    torch.backends.cudnn.allow_tf32 = planned is not client.CUDA
