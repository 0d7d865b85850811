"""What torch.profiler and the device's own trace show."""

import json

import jax
import pytest
import torch
from torch.profiler import ProfilerActivity, profile

import deferfuse
from deferfuse import spans
from deferfuse.runtime import launch_spans
from tests.support import on_device, this_line

STAGES = ["record", "plan", "cache_lookup", "lower", "compile", "launch"]
STAGES += ["transfer_to_device", "transfer_to_host"]


def launches(profiler):
    """The ops and lines of each launch."""
    return [
        [child.name.removeprefix("deferfuse::ops ") for child in event.cpu_children]
        for event in profiler.events()
        if event.name == "deferfuse::launch"
    ]


def test_every_stage_is_in_the_table_and_the_trace(mode, tmp_path):
    activities = [ProfilerActivity.CPU, ProfilerActivity.PrivateUse1]
    with profile(activities=activities, record_shapes=True) as profiler:
        for _ in range(3):
            result = on_device(211 + mode.value).atan()
            result.cpu()
    profiler.export_chrome_trace(str(tmp_path / "trace.json"))
    trace = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    table, names = profiler.key_averages().table(), [each["name"] for each in trace]
    for stage in STAGES:
        assert f"deferfuse::{stage}" in table and f"deferfuse::{stage}" in names
    assert names.count("deferfuse::launch") == 3 and names.count("deferfuse::compile") == 1
    details = trace[names.index("deferfuse::launch")]["args"]
    assert details["reason"] in deferfuse.stats().materializations and details["ops"] == 1


@pytest.mark.parametrize("device", ["tpu", "cpu"])
def test_a_fused_launch_leads_to_its_ops_and_their_own_lines(device):
    x = torch.randn(6).to(device)
    with profile() as profiler, deferfuse.defer_and_fuse():
        first = x.sin().exp()
        x.tan()
        second = first.sin()
        second.tolist()
    assert launches(profiler) == [[f"{this_line(-4)} sin, exp", f"{this_line(-2)} sin"]]


def test_a_file_name_cannot_break_the_trace(tmp_path):
    code = compile("on_device(3).neg().cpu()", 'a"b\\.py', "exec")
    with profile() as profiler:
        exec(code)
    profiler.export_chrome_trace(str(tmp_path / "trace.json"))
    assert "a?b?.py:1 neg" in str(json.loads((tmp_path / "trace.json").read_text()))


def test_nothing_is_left_behind():
    with pytest.raises(ZeroDivisionError), profile():
        assert spans.enabled
        on_device(3).neg()
        raise ZeroDivisionError
    assert not spans.enabled and not launch_spans.reasons


def test_the_devices_own_trace_has_the_launch(fused, tmp_path):
    x = on_device(64, 64)
    with jax.profiler.trace(str(tmp_path)):
        result = (x @ x).tanh()
        result.cpu()
    (trace,) = tmp_path.glob("plugins/profile/*/*.xplane.pb")
    assert b"jit_region" in trace.read_bytes() and b"/mm/" in trace.read_bytes()


def test_torchtpus_configuration_adds_the_devices_trace(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_TPU_PROFILER_OUTPUT_DIR", str(tmp_path))
    monkeypatch.setenv("TORCH_TPU_XPROF_SESSION_ID", "first")
    chosen = torch.tpu.profiler.TpuProfilerConfig(worker_rank="3")
    with torch.profiler.profile(experimental_config=chosen) as profiler:
        (torch.ones(4, device="tpu") + 1).cpu()
    [trace] = tmp_path.glob("plugins/profile/first/*_3.xplane.pb")
    assert b"jit_region" in trace.read_bytes()
    assert "deferfuse::launch" in {event.name for event in profiler.events()}
