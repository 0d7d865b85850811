"""A plugin that fits the suite to a TPU host. `--plan-for-tpu` rehearses its fallbacks anywhere."""

import contextlib
import os

import pytest
import torch

from deferfuse.backends.pjrt import client
from deferfuse.backends.tpu import chips
from deferfuse.config import keep_libtpu_offline
from deferfuse.diagnostics.survey import planning_for


def pytest_addoption(parser):
    parser.addoption("--plan-for-tpu", action="store_true", help="fall back where a TPU would")


def pytest_configure(config):
    if not chips.count():
        keep_libtpu_offline()  # for the tests that use JAX itself
    config.addinivalue_line("markers", "off_tpu(reason): skipped where ops are planned for a TPU")


@pytest.fixture(scope="session", autouse=True)
def platform_of_the_suite(request):
    rehearses = request.config.getoption("--plan-for-tpu")
    with planning_for("v6e") if rehearses else contextlib.nullcontext():
        if client.backend().name == "tpu":
            # This process holds the chip, perhaps the only one, so those that tests start cannot.
            os.environ["DEFERFUSE_PLATFORM"] = "cpu"
        yield


@pytest.fixture(autouse=True)
def true_float32(request, platform_of_the_suite):
    if client.planning_backend().name == "tpu":
        if marker := request.node.get_closest_marker("off_tpu"):
            pytest.skip(marker.args[0])
        # The CPU's tolerances do not allow for a TPU's default of one bfloat16 pass.
        if client.backend().name == "tpu":
            torch.set_float32_matmul_precision("highest")
