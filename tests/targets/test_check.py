"""`deferfuse check`, with the real compilers."""

import json
import os

import pytest
import torch
from jax import lax
from jax._src import cloud_tpu_init, hardware_utils

from deferfuse.backends.offline import targets
from deferfuse.backends.pjrt import client
from deferfuse.cache.key import key_of
from deferfuse.cache.tiers import configured_tiers
from deferfuse.cli import main
from deferfuse.diagnostics import target_reports
from deferfuse.diagnostics.findings import findings
from deferfuse.diagnostics.survey import surveying
from deferfuse.runtime.compiling import building
from tests.support import on_device, run_python

pytestmark = pytest.mark.filterwarnings("ignore::deferfuse.FallbackWarning")
FUSED = "torch.tpu.eager_mode = torch.tpu.EagerMode.DEFER_AND_FUSE"


def test_each_distinct_graph_is_listed_with_the_targets_fallbacks(target, script, capfd):
    path = script(
        "import sys; x = torch.ones(8, 8).to('tpu')",
        "for _ in range(int(sys.argv[1])): x = x.sin()",
        "print('from the script', torch.linalg.eig(x)[0].cpu())",
        "deferfuse.reset_stats()",
        FUSED,
        "never_read = x.cos().exp()",
    )
    assert main(["check", "--target", target, "--json", path, "3"]) == 0
    output, errors = capfd.readouterr()
    found = json.loads(output)
    assert "from the script" in errors and found["ok"]
    seen = [(each["line"], each["ops"], each["launches"]) for each in found["graphs"]]
    assert seen == [("train.py:3", 1, 3), ("train.py:7", 2, 0)]
    assert all(each["flops"] and each["peak_hbm_bytes"] for each in found["graphs"])
    (fallback,) = found["fallbacks"]
    assert (fallback["op"], fallback["line"]) == ("aten::linalg_eig", "train.py:4")
    assert client.planning_backend().name == client.backend().name


def test_the_table_and_the_status_when_a_graph_is_too_large_or_aborts(
    libtpu, script, capfd, erfc_aborts
):
    if client.backend().name == "tpu":
        pytest.skip("the script itself would abort")
    path = script(
        "torch.ones(4).to('tpu').erfc().cpu()",
        "torch.ones(4).to('tpu').neg().cpu()",
        FUSED,
        "large = torch.ones(2**17, 2**17, device='tpu')",
    )
    assert main(["check", "--target", "v5e", path]) == 1
    output, errors = capfd.readouterr()
    heading, *rows = output.splitlines()[:4]
    assert all(each in heading for each in ("peak HBM", "15.75 GiB", "FLOPs", "compile time"))
    assert [row.rpartition("  ")[2] for row in rows] == ["REFUSED", "ok", "DOES NOT FIT"]
    assert "erfc at train.py:2 could not be compiled for v5e: the compiler aborted" in errors
    assert "fill at train.py:5 does not fit on v5e" in errors


def test_tensors_that_wait_on_the_device_count_against_its_memory(target, monkeypatch):
    waiting, used = on_device(2**18), on_device(8)
    with surveying(target) as survey:
        used.neg().cpu()
    (graph,) = findings(target, survey)["graphs"]
    assert graph["fits"] and graph["peak_hbm_bytes"] - graph["graph_hbm_bytes"] >= waiting.nbytes
    monkeypatch.setattr(target_reports, "capacity", lambda target: waiting.nbytes)
    assert "of other tensors" in findings(target, survey)["graphs"][0]["problem"]


def test_the_steady_peak_leaves_out_what_came_before_the_loop(target, script, capfd):
    path = script(
        FUSED,
        "torch.ones(2**22).to('tpu').cumsum(0).cpu()",
        "weight = torch.nn.Parameter(torch.ones(2**10).to('tpu'))",
        "optimizer = torch.optim.SGD([weight])",
        "for _ in range(3): weight.sin().sum().backward(); optimizer.step(); optimizer.zero_grad()",
        "weight.cpu()",
    )
    assert main(["check", "--target", target, "--json", path]) == 0
    found = json.loads(capfd.readouterr().out)
    assert 2**12 <= found["steady_peak_hbm_bytes"] < 2**20 < found["peak_hbm_bytes"]


def test_a_compile_that_crawls_is_stopped(libtpu, script, capfd, erfc_lowered_as):
    erfc_lowered_as(lambda x: lax.div(x.astype("int64"), (x * x).astype("int64")))
    path = script(FUSED, "y = torch.ones(300).to('tpu').erfc()")
    assert main(["check", "--target", "v6e", "--timeout", "0.3", path]) == 1
    assert "erfc at train.py:3 could not be compiled for v6e: the compiler had not finished" in (
        capfd.readouterr().err
    )


def test_executables_go_to_tier_3_under_the_chips_key(libtpu, script, capfd, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_TPU_TIER3_COMPILATION_CACHE_ROOT", str(tmp_path / "store"))
    monkeypatch.setenv("TORCH_TPU_TIER2_COMPILATION_CACHE", "disabled")
    line = "torch.ones(7).to('tpu').tan().cpu()"
    assert main(["check", "--target", "v6e", "--write-cache", "--json", script(line)]) == 0
    (graph,) = json.loads(capfd.readouterr().out)["graphs"]
    with surveying("v6e") as survey:
        exec(line, {"torch": torch})
    (sighting,) = survey.graphs.values()

    # A process beside a chip: JAX's own start-up sets its variables, and the device is its own.
    chip = targets.devices("v6e")[0]
    with monkeypatch.context() as patch:
        patch.setattr(os, "environ", dict(os.environ))
        patch.setattr(hardware_utils, "num_available_tpu_chips_and_device_id", lambda: (1, None))
        patch.setattr(cloud_tpu_init.config, "update", lambda name, value: None)
        patch.setattr(cloud_tpu_init, "running_in_cloud_tpu_vm", False)
        cloud_tpu_init.cloud_tpu_init()
        patch.setattr(client, "_opened", lambda: (client.TPU, chip))
        key = key_of(sighting.program, building.options_key.__wrapped__())
    assert (
        str(key)
        == graph["key"]
        != str(target_reports.key_on("v5e", sighting.program, sighting.key))
    )
    checks, _, executable = configured_tiers()[0].get(key).partition(b"\n")
    assert checks == b"[]" and len(executable) > 1000

    (tmp_path / "file").touch()
    monkeypatch.setenv("TORCH_TPU_TIER3_COMPILATION_CACHE_ROOT", str(tmp_path / "file/store"))
    with pytest.warns(UserWarning, match="tier 3"):
        assert main(["check", "--target", "v6e", "--write-cache", script(line)]) == 1
    assert "could not be written" in capfd.readouterr().err


def test_bad_input(target, script, capfd, monkeypatch):
    def error_of(*arguments):
        try:
            assert main(["check", *arguments]) == 1
        except SystemExit as ending:
            assert ending.code == 2
        return capfd.readouterr().err

    monkeypatch.delenv("TORCH_TPU_TIER3_COMPILATION_CACHE_ROOT", raising=False)
    assert "v5e, v5p, v6e, tpu7x" in error_of("--target", "v4", script())
    assert "no script at absent.py" in error_of("--target", target, "absent.py")
    assert "positive" in error_of("--target", target, "--timeout", "nan", script())
    reason = "TIER3" if targets.is_tpu(target) else "needs a TPU"
    assert reason in error_of("--target", target, "--write-cache", script())
    assert "Nothing was checked" in error_of("--target", target, script("torch.ones(2) + 1"))
    assert "ended with status 1" in error_of("--target", target, script("1 / 0"))
    monkeypatch.setattr(targets, "has_libtpu", lambda: False)
    assert "deferfuse[tpu]" in error_of("--target", "v6e", script())


def test_libtpu_is_loaded_only_when_needed_offline_and_leaves_signals_alone(libtpu):
    code = """
        import os, signal, sys, torch, deferfuse
        from deferfuse.diagnostics.survey import surveying
        from deferfuse.backends.offline import compiling
        from deferfuse.backends.offline import worker
        is_loaded = lambda: "libtpu.so" in open("/proc/self/maps").read()
        signal.signal(signal.SIGTERM, lambda *_: print("handled"))
        with surveying("v6e") as survey:
            os.environ["TORCH_TPU_DEFER_AND_FUSE"] = "1"  # as a script that is being checked may
            x = torch.ones(2).to("tpu").neg()
        assert [each.launches for each in survey.graphs.values()] == [0]
        assert not is_loaded()
        load = worker.topology_devices
        def checked_load(*arguments):
            assert os.environ["TPU_SKIP_MDS_QUERY"] == "1"
            return load(*arguments)
        worker.topology_devices = checked_load
        assert deferfuse.compile_for("v6e", x).fits and is_loaded()
        workers = open(f"/proc/{compiling._worker.process.pid}/environ").read()
        assert "TPU_SKIP_MDS_QUERY=1" in workers
        assert "TPU_ACCELERATOR_TYPE" not in os.environ
        assert signal.getsignal(signal.SIGPROF) == signal.SIG_IGN
        signal.raise_signal(signal.SIGTERM)
    """
    process = run_python(code, DEFERFUSE_PLATFORM="cpu")
    assert process.output == "handled\n" and "TPU_" not in process.errors
