"""Each example gives the CPU's results, with no fallback and no compile in its steady state."""

from functools import partial

import pytest
import torch

import deferfuse
from bench import examples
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
