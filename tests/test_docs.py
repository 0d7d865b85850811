"""The public surface is pinned, and the manual tells the truth about it."""

import dataclasses
import inspect
import re

import pytest
import torch

import deferfuse
from tests.support import ROOT

PACKAGE = {
    "defer_and_fuse": [],
    "stats": [],
    "reset_stats": [],
    "stablehlo": ["tensors"],
    "compile_for": ["target", "tensors"],
    "explain": [],
    "exact_shapes": [],
    "no_recompile": [],
    **dict.fromkeys(["CompileError", "RecompileError", "DeviceUnavailableError"]),
    **dict.fromkeys(["ConfigurationError", "FallbackWarning", "RecompileWarning", "CacheWarning"]),
}
TORCH_TPU = {
    **dict.fromkeys(["EagerMode", "eager_mode", "default_generators"]),
    "set_eager_mode": ["mode"],
    **{name: [] for name in ("is_available", "is_initialized", "device_count", "current_device")},
    **{name: ["device"] for name in ("synchronize", "set_device", "device", "get_rng_state")},
    **{name: ["device"] for name in ("get_device_name", "get_device_properties")},
    "pallas": None,
    "topology_aware_mesh": ["mesh_shape"],
    "manual_seed": ["seed"],
    "manual_seed_all": ["seed"],
    "initial_seed": [],
    "set_rng_state": ["new_state", "device"],
    "get_amp_supported_dtype": [],
    **dict.fromkeys(["Precision", "allow_excess_precision", "compiler", "Stream", "Event"]),
    "precision": ["level"],
    **{name: ["stream"] for name in ("stream", "set_stream")},
    **{name: ["device"] for name in ("current_stream", "default_stream", "mem_get_info")},
    **{name: ["device"] for name in ("memory_stats", "memory_allocated", "memory_reserved")},
    **{name: ["device"] for name in ("max_memory_allocated", "max_memory_reserved")},
    **{name: ["device"] for name in ("reset_peak_memory_stats", "reset_accumulated_memory_stats")},
    **{name: [] for name in ("init", "empty_cache", "seed", "seed_all", "get_rng_state_all")},
    "set_rng_state_all": ["new_states"],
    "is_bf16_supported": ["including_emulation"],
}


def documented(heading):
    section = (ROOT / "docs/api.md").read_text().split(f"\n## {heading}\n")[1].split("\n## ")[0]
    first_cells = re.findall(r"^\| ([^|]*) \|", section, re.MULTILINE)
    return set(re.findall(r"`(\w+)", " ".join(first_cells)))


@pytest.mark.parametrize(
    ("module", "heading", "pinned"),
    [(deferfuse, "`deferfuse`", PACKAGE), (torch.tpu, "`torch.tpu`", TORCH_TPU)],
    ids=["deferfuse", "torch.tpu"],
)
def test_the_public_names(module, heading, pinned):
    assert set(module.__all__) == set(pinned) == documented(heading)
    for name, parameters in pinned.items():
        member = getattr(module, name)
        assert parameters is None or list(inspect.signature(member).parameters) == parameters


def test_the_counts_and_the_variables():
    assert {field.name for field in dataclasses.fields(deferfuse.stats())} == documented("Counts")
    source = (ROOT / "deferfuse/config.py").read_text()
    assert set(re.findall(r'"((?:TORCH_TPU|DEFERFUSE)_\w+)"', source)) == documented("Variables")


@pytest.mark.parametrize("page", ["README.md", "docs/modes.md", "docs/debugging.md"])
def test_the_code_in_the_manual_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    # The README changes the global mode, and this puts it back.
    monkeypatch.setattr(torch.tpu, "eager_mode", torch.tpu.eager_mode)
    exec("\n".join(blocks), {})
    assert deferfuse.stats().launches and not deferfuse.stats().fallbacks


def test_links_lead_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for target in re.findall(r"\]\(([^):#]+)[)#]", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
