"""Each example gives the CPU's results, with no fallback and no compile in its steady state."""

from functools import partial

import pytest
import torch
from torch.nn.attention.flex_attention import create_mask

import deferfuse
from bench import examples
from examples import train_nanogpt
from tests.support import run_python

STEPS = 8
TINY = {"width": 16, "layers": 1}
SMALL = {
    "trainer": partial(examples.trainer, **TINY, length=8),
    "lora": partial(examples.lora, **TINY, length=8),
    **{kind: partial(examples.pipeline, kind, **TINY) for kind in ("text", "image", "speech")},
    "lightning": partial(examples.lightning, width=4, batch=4, size=8),
    "dlrm": partial(examples.dlrm, width=4, batch=4, rows=20),
}


@pytest.mark.smoke
@pytest.mark.parametrize("name", SMALL)
def test_an_example_follows_the_cpu_and_stops_compiling(name):
    if name == "dlrm":
        pytest.importorskip("torchrec", reason="it is installed apart, as docs/porting.md says")
    expected = examples.measure(SMALL[name], "cpu", STEPS)
    assert deferfuse.stats().recorded_ops == 0
    actual = examples.measure(SMALL[name], "tpu", STEPS)
    examples.assert_same_results(actual.results, expected.results, 1e-4)
    stats = deferfuse.stats()
    assert len(actual.results) == STEPS <= stats.launches and not stats.fallbacks
    # Lightning also validates half way.
    settled = STEPS // 2 if name == "lightning" else 1
    assert actual.compiles[settled] == actual.compiles[-1]
    assert actual.compiles[0] == actual.compiles[3] or name == "trainer"


@pytest.mark.smoke
def test_the_trainer_resumes_to_the_same_losses_with_dropout(fused, tmp_path):
    run = partial(SMALL["trainer"], "tpu", tmp_path, 6, dropout=0.3)
    losses, resumed = [], []
    run(losses.append)
    run(resumed.append, resume=True)
    torch.testing.assert_close(resumed, losses[3:], rtol=1e-6, atol=0)
    assert deferfuse.stats().launches and not deferfuse.stats().fallbacks


@pytest.mark.long
@pytest.mark.parametrize(
    "command",
    [
        "finetune_distilbert --steps 4",
        "finetune_lora --steps 3",
        "pipelines",
        "train_lightning --steps 10",
        "train_dlrm --steps 10",
    ],
)
def test_an_example_runs_as_a_script_with_its_pretrained_models(command):
    code = """
        import runpy, sys, deferfuse
        runpy.run_path(f"examples/{sys.argv.pop(1)}.py", run_name="__main__")
        assert deferfuse.stats().launches and not deferfuse.stats().fallbacks
    """
    run_python(code, *command.split())


@pytest.mark.parametrize(
    "way",
    [pytest.param("", marks=pytest.mark.smoke), pytest.param("--compile", marks=pytest.mark.long)],
)
def test_nanogpt_follows_the_cpu_and_resumes(way, fused, tmp_path, monkeypatch):
    def losses(device, given):
        options = f"--layers 1 --width 32 --length 256 {given}".split()
        return train_nanogpt.train(train_nanogpt.command_line().parse_args(options), device)

    def in_full(*tensors, block_mask):
        mask = create_mask(block_mask.mask_mod, 1, 1, *block_mask.seq_lengths, "cpu")
        return torch.nn.functional.scaled_dot_product_attention(*tensors, mask)

    with monkeypatch.context() as patched:
        patched.setattr(train_nanogpt, "flex_attention", in_full)
        expected = list(losses("cpu", "--steps 7"))
    saving = f"{way} --checkpoint {tmp_path / 'state.pt'}"
    found = [(each, deferfuse.stats().compiles) for each in losses("tpu", f"--steps 5 {saving}")]
    assert found[2][1] == found[4][1] and not deferfuse.stats().fallbacks
    found = [loss for loss, _ in found] + list(losses("tpu", f"--steps 7 {saving}"))
    assert found == pytest.approx(expected, rel=2e-3) and found[-1] < 0.95 * found[0]
