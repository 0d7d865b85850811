"""`deferfuse.compile_for`, with the real compilers."""

import numpy as np
import pytest
import torch
from jax import lax

import deferfuse
from deferfuse.backends.offline import compiling, targets
from deferfuse.backends.pjrt import client
from tests.support import on_device, this_line

pytestmark = pytest.mark.usefixtures("fused")


@pytest.mark.parametrize(("target", "gibibytes"), [("v5e", 16), ("v5p", 96), (" TPU7x", 96)])
def test_it_reports_on_what_is_pending_and_runs_nothing(libtpu, target, gibibytes):
    left, right = on_device(64, 128), on_device(128, 128)
    product = left @ right
    report = deferfuse.compile_for(target, product)
    assert report.fits and report.problem is None and not report.fallbacks
    assert report.flops == pytest.approx(2 * 64 * 128 * 128, rel=0.05)
    assert report.peak_hbm_bytes == left.nbytes + right.nbytes + product.nbytes
    assert report.capacity_bytes == pytest.approx(gibibytes * 2**30, rel=0.03)
    assert "dot_general" in report.stablehlo and "T(8,128)" in report.hlo
    stats = deferfuse.stats()
    assert (stats.pending_ops, stats.launches, stats.compiles) == (1, 0, 0)
    torch.testing.assert_close(product.cpu(), left.cpu() @ right.cpu(), rtol=1e-4, atol=1e-4)


def test_a_graph_that_fits_one_chip_and_not_another(libtpu):
    large, line = torch.empty(2**16, 2**17, device="tpu").fill_(1), this_line()
    small, roomy = deferfuse.compile_for("v6e", large), deferfuse.compile_for("v5p", large)
    assert roomy.fits and not small.fits
    assert small.peak_hbm_bytes == pytest.approx(large.nbytes, rel=0.01)
    assert f"fill at {line}" in small.problem and "32.00 GiB" in small.problem
    del large


def test_cpu_tensors_in_a_block_and_ops_that_the_target_would_decline(libtpu):
    if client.backend().name == "tpu":
        pytest.skip("on a TPU the op falls back when it is called")
    matrix = torch.randn(4, 4)
    with deferfuse.defer_and_fuse():
        values = torch.linalg.svdvals(matrix.sin()).cos()
        report = deferfuse.compile_for("v6e", values)
    assert report.fits and report.fallbacks == {"aten::_linalg_svd": 1}
    assert "stablehlo.sine" in report.stablehlo and "stablehlo.cosine" in report.stablehlo
    torch.testing.assert_close(values, torch.linalg.svdvals(matrix.sin()).cos())


def test_an_abort_is_survived_and_blamed_on_its_op(libtpu, erfc_aborts):
    before = on_device(5).sin()
    aborting, line = before.erfc(), this_line()
    with pytest.raises(deferfuse.CompileError, match=f"erfc at {line} .* v6e: .*abort"):
        deferfuse.compile_for("v6e", aborting)
    assert deferfuse.compile_for("v6e", before).fits
    del aborting


def test_a_refusal_is_blamed_on_its_op(libtpu, erfc_lowered_as):
    erfc_lowered_as(lambda x: lax.dot(x.astype(np.int64), x.astype(np.int64)))
    refused, line = on_device(4, 4).sin().cos().erfc(), this_line()
    result = refused.exp().log()
    with pytest.raises(deferfuse.CompileError, match=f"^erfc at {line} .* v6e: UNIMPLEMENTED"):
        deferfuse.compile_for("v6e", result)
    del refused, result


def test_ctrl_c_leaves_no_stale_answer(target, monkeypatch):
    def interrupted():
        raise KeyboardInterrupt

    small, large = on_device(8, 128) + 1, on_device(16, 128) + 1
    deferfuse.compile_for(target, small)
    stopped = compiling._worker.process
    monkeypatch.setattr(compiling._worker.connection, "recv", interrupted)
    with pytest.raises(KeyboardInterrupt):
        deferfuse.compile_for(target, small)
    assert stopped.poll() is not None
    assert deferfuse.compile_for(target, large).flops == pytest.approx(16 * 128, rel=0.1)


def test_bad_input(libtpu, monkeypatch):
    ready = on_device(3)
    for target in ("v9", "", None, ready):
        with pytest.raises(ValueError, match="v5e, v5p, v6e, tpu7x"):
            deferfuse.compile_for(target, ready)
    with pytest.raises(TypeError, match="takes tensors, not list"):
        deferfuse.compile_for("v6e", [ready])
    with pytest.raises(ValueError, match="no pending op"):
        deferfuse.compile_for("v6e", ready)
    monkeypatch.setattr(targets, "has_libtpu", lambda: False)
    with pytest.raises(deferfuse.DeviceUnavailableError, match=r"deferfuse\[tpu\]"):
        deferfuse.compile_for("v6e", ready + 1)


def test_slices_are_large_enough(libtpu):
    for target in targets.TPUS:
        for count in (2, 8, 32):
            assert len(targets.devices(target, targets.slice_for(target, count))) >= count
