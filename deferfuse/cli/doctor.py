"""`deferfuse doctor`."""

import argparse
import importlib.metadata
import platform
from collections.abc import Callable

import torch

from deferfuse import config, tpu
from deferfuse.cache.tiers import ANSWER_SECONDS, configured_tiers, in_background
from deferfuse.config import DEVICE_NAME
from deferfuse.diagnostics import inspection
from deferfuse.frontends.device import registration
from deferfuse.record import shim


def _versions() -> str:
    found = [f"Python {platform.python_version()}"]
    for package in ("deferfuse", "torch", "jax", "jaxlib", "libtpu"):
        try:
            found.append(f"{package} {importlib.metadata.version(package)}")
        except importlib.metadata.PackageNotFoundError:
            found.append(f"no {package}")
    return ", ".join(found)


def _shim() -> str:
    registration.require_shim()
    return f"{shim.library_path()}, fast path {'on' if config.fast_path() else 'off'}"


def _platform() -> str:
    properties = tpu.get_device_properties()
    return f"{properties.platform} ({properties.name}), {properties.total_memory / 2**30:.1f} GiB"


def _caches() -> str:
    described = {1: f"in memory, up to {config.tier1_size() / 2**20:.0f} MiB", 2: "off", 3: "off"}
    for tier in configured_tiers():
        try:
            count = len(in_background(tier.store.files).result(ANSWER_SECONDS))
        except Exception as error:
            raise OSError(f"tier {tier.number} at {tier.store.location}: {error!r}") from error
        described[tier.number] = f"{tier.store.location} ({count} files)"
    return "; ".join(f"tier {number} {text}" for number, text in described.items())


def _smoke_test() -> str:
    def gradient(where: str) -> torch.Tensor:
        weight = torch.linspace(-1, 1, 16).reshape(4, 4).to(where).requires_grad_()
        return torch.autograd.grad((weight @ weight).tanh().sum(), weight)[0].cpu()

    with tpu.set_eager_mode(tpu.EagerMode.DEFER_AND_FUSE):
        # A TPU multiplies float32 matrices in bfloat16 passes.
        torch.testing.assert_close(gradient(DEVICE_NAME), gradient("cpu"), rtol=2e-2, atol=2e-2)
    return f"a gradient matches the CPU's, in {inspection.stats().launches} launch"


def run(options: argparse.Namespace) -> int:
    checks: dict[str, Callable[[], str]] = {
        "versions": _versions,
        "shim": _shim,
        "platform": _platform,
        "mode": lambda: tpu.eager_mode.name,
        "caches": _caches,
        "smoke test": _smoke_test,
    }
    status = 0
    for name, check in checks.items():
        try:
            print(f"ok      {name}: {check()}")
        except Exception as error:
            print(f"FAILED  {name}: {error}")
            status = 1
    return status
