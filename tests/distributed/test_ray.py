"""Ray, in an environment of its own and a network that has only loopback: `make ray`."""

import importlib.util
import sys

import pytest

from tests.distributed import ranks
from tests.distributed.framework_checks import EXAMPLES, STEPS, cpu_losses
from tests.distributed.test_frameworks import TINY, assert_prints, run_in

pytestmark = [
    pytest.mark.long,
    pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="run `make ray`"),
]


def run(*arguments):
    return run_in(ranks.OWN_NETWORK, sys.executable, *arguments)


def test_actors():
    assert_prints(run(EXAMPLES / "train_ray.py", *TINY), cpu_losses())


def test_the_trainer_reports_and_resumes(tmp_path):
    command, half = [EXAMPLES / "train_ray_trainer.py", tmp_path, *TINY], STEPS // 2
    assert_prints(run(*command, f"--steps={half}"), cpu_losses()[:half])
    assert_prints(run(*command), cpu_losses()[half:])


@pytest.mark.parametrize("program", ["serve", "feed"])
def test_serve_and_data(program):
    ended = run("-m", "tests.distributed.ray_programs", program)
    assert ended.code == 0, ended.output
