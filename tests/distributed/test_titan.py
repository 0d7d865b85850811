"""TorchTitan under torchrun, in an environment of its own: `make titan`."""

import importlib.util
import re

import pytest

from tests.distributed import ranks, titan_checks
from tests.distributed.framework_checks import EXAMPLES

pytestmark = [
    pytest.mark.long,
    pytest.mark.skipif(not importlib.util.find_spec("torchtitan"), reason="run `make titan`"),
]
JOBS = {
    "fsdp": "",
    "tensors": "--parallelism.tensor_parallel_degree=2 --training.mixed_precision_param=float32",
    # Its first step has so many regions that they run in pieces, until each has come back.
    "experts": "--module=deepseek_v3 --config=deepseek_v3_debugmodel --training.steps=16 "
    "--training.seq_len=32 --training.mixed_precision_param=float32",
}


@pytest.mark.parametrize("job", JOBS)
def test_the_losses_are_the_cpus_and_compiles_stop(job):
    outcome = ranks.run_program(titan_checks, 2, ranks.torchrun, TEST_OPTIONS=JOBS[job])
    outcome.require("check_the_debug_model")


def test_a_checkpoint_resumes(tmp_path):
    def losses(*options):
        saving = f"--dump_folder={tmp_path}", "--checkpoint.enable", "--checkpoint.interval=2"
        ended = ranks.torchrun(
            2, EXAMPLES / "train_titan.py", "--training.steps=4", *saving, *options
        )
        assert ended.code == 0, ended.output
        return dict(re.findall(r"step: +(\d+) .*?loss: +([\d.]+)", ended.output))

    whole = losses()
    assert losses("--checkpoint.load_step=2") == {step: whole[step] for step in "34"}
