"""The public surface is pinned, and the manual tells the truth about it."""

import dataclasses
import inspect
import re
import runpy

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
    **dict.fromkeys(["pallas", "ops", "optimizers", "profiler", "StreamContext"]),
    "device_of": ["obj"],
    "distributed": None,
    "topology_aware_mesh": [
        "mesh_shape",
        "dcn_mesh_shape",
        "allow_split_physical_axes",
        "contiguous_submeshes",
    ],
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
    **dict.fromkeys(["amp", "nvtx", "has_half", "OutOfMemoryError", "TpuLayout", "TpuVersion"]),
    **{name: ["device"] for name in ("get_device_capability", "device_memory_used")},
    **{name: ["device"] for name in ("memory_cached", "max_memory_cached")},
    **{name: ["device"] for name in ("reset_max_memory_allocated", "reset_max_memory_cached")},
    **{name: [] for name in ("ipc_collect", "is_current_stream_capturing", "is_tf32_supported")},
    "memory_stats_as_nested_dict": ["device"],
    "memory_summary": ["device", "abbreviated"],
    "can_device_access_peer": ["device", "peer_device"],
    "make_graphed_callables": None,
    "LayoutContext": ["layout"],
    "get_device_layout_if_materialized": ["tensor"],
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


def test_the_submodules():
    assert torch.tpu.pallas.__all__ == ["get_pallas_mesh", "jax_op"]
    assert torch.tpu.profiler.__all__ == ["TpuProfilerConfig"]
    assert set(torch.tpu.optimizers.__all__) == documented("`torch.tpu.optimizers`")
    assert set(torch.tpu.ops.__all__) == documented("`torch.tpu.ops`")
    assert torch.tpu.compiler.__all__ == ["custom_compiler_options"]
    names = {"set_tpu_launch_env", "spmd_safe", "topology_aware_mesh"}
    assert set(torch.tpu.distributed.__all__) == names


# The one page's code is a lowering, and tests/distributed runs the other's in a process group.
PAGES = [
    str(page.relative_to(ROOT))
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if "```python" in page.read_text() and page.name not in ("architecture.md", "distributed.md")
]


@pytest.mark.smoke
@pytest.mark.parametrize("page", PAGES)
def test_the_code_in_the_manual_runs(page, tmp_path, monkeypatch, request):
    if page == "docs/checking.md":
        request.getfixturevalue("gpu_compiler")
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    # The README changes the global mode, and this puts it back.
    monkeypatch.setattr(torch.tpu, "eager_mode", torch.tpu.eager_mode)
    script = tmp_path / "page.py"  # kernels and Dynamo read their functions' source
    script.write_text("\n".join(blocks))
    runpy.run_path(str(script))
    assert deferfuse.stats().recorded_ops and not deferfuse.stats().fallbacks


def test_the_readme_lists_every_page():
    assert all(
        f"(docs/{page.name})" in (ROOT / "README.md").read_text() for page in ROOT.glob("docs/*.md")
    )


def test_links_lead_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for target in re.findall(r"\]\(([^):#]+)[)#]", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
