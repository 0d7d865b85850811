"""The target h100, with XLA's real GPU compiler."""

import pytest
import torch
from torch.nn import functional

import deferfuse
from deferfuse.backends.offline import targets
from deferfuse.backends.pjrt import client, compiler
from deferfuse.cli import main
from deferfuse.diagnostics import target_reports
from deferfuse.diagnostics.survey import surveying
from tests.support import on_device

pytestmark = pytest.mark.usefixtures("fused", "gpu_compiler")


def test_it_reports_on_what_is_pending():
    left, right = on_device(64, 128), on_device(128, 128)
    product = left @ right
    report = deferfuse.compile_for(" H100", product)
    assert report.fits and report.flops == pytest.approx(2 * 64 * 128 * 128, rel=0.05)
    edges = left.nbytes + right.nbytes + product.nbytes
    assert report.peak_hbm_bytes >= edges and report.bytes_moved >= edges
    assert 70 * 2**30 < report.capacity_bytes < 80 * 2**30
    large = torch.empty(2**17, 2**18, device="tpu").fill_(1)
    assert "128.00 GiB" in deferfuse.compile_for("h100", large).problem


@pytest.mark.parametrize(
    ("dtype", "is_masked", "calls"),
    [(torch.bfloat16, False, 2), (torch.bfloat16, True, 0), (torch.float32, False, 0)],
)
def test_attention_goes_to_cudnn_where_it_can(dtype, is_masked, calls):
    query, key = (on_device(1, heads, 128, 32).to(dtype).requires_grad_() for heads in (4, 2))
    mask = on_device(128, 128) > 0 if is_masked else None
    options = {"is_causal": not is_masked, "enable_gqa": True}
    functional.scaled_dot_product_attention(query, key, key, mask, **options).sum().backward()
    report = deferfuse.compile_for("h100", query.grad, key.grad)
    assert report.hlo.count('custom_call_target="__cudnn$fmha') == calls


def test_integer_convolutions_fall_back():
    image, weight = (torch.ones(1, 2, size, size).long().to("tpu") for size in (5, 3))
    report = deferfuse.compile_for("h100", functional.conv2d(image, weight) + 1)
    assert report.fits and report.fallbacks == {"aten::convolution": 1}


def test_deterministic_algorithms_reach_the_compiler():
    def scatter():
        table, rows = on_device(8, 4), torch.randint(8, (64,)).to("tpu")
        with surveying("h100") as survey:
            table.index_add(0, rows, on_device(64, 4)).cpu()
        (graph,) = survey.graphs.values()
        with client.aiming_at("h100"):
            options = compiler.options_with(graph.program.options)
        hlo = target_reports.judge("h100", graph.program, ("hlo",)).answer.hlo
        return options.get("xla_gpu_deterministic_ops", False), hlo

    torch.use_deterministic_algorithms(True)
    try:
        is_asked, orderly = scatter()
    finally:
        torch.use_deterministic_algorithms(False)
    is_still_asked, racing = scatter()
    assert is_asked and not is_still_asked
    assert len(orderly) > 1.2 * len(racing)  # one scatter with atomic additions has become more


def test_kernels_are_gathered_in_command_buffers(tmp_path):
    hidden, weight = on_device(64, 64), on_device(64, 64)
    for _ in range(6):
        hidden = (hidden @ weight).softmax(-1)
    with torch.tpu.compiler.custom_compiler_options({"xla_dump_to": str(tmp_path)}):
        deferfuse.compile_for("h100", hidden)
    assert any("kCommandBuffer" in each.read_text() for each in tmp_path.glob("*thunk_sequence*"))


def test_bad_input(script, capfd, monkeypatch):
    for chips in ("0", "two", "-1", "1.5", "99999"):
        with pytest.raises(SystemExit):
            main(["check", "--target", "h100", f"--chips={chips}", script()])
        assert "not a number of chips" in capfd.readouterr().err
    monkeypatch.setattr(targets, "has_gpu_compiler", lambda: False)
    with pytest.raises(deferfuse.DeviceUnavailableError, match=r"deferfuse\[cuda-compiler\]"):
        deferfuse.compile_for("h100", on_device(3) + 1)
