"""Each benchmark and sweep, and the demo, at a tiny size: `make smoke`.

They check their own outputs. Their figures depend on the machine, and are not tested.
"""

import json
import subprocess
import sys
from xml.etree import ElementTree

import pytest

from tests.support import ROOT

pytestmark = pytest.mark.smoke

SCRIPTS = {
    "bench.scaling --steps 1": "`import torch` with autoload",
    "bench.shapes --workloads bert --steps 1 --rounds 1 --tables native": "| bert |",
    "bench.lone_ops --rows 2 --rounds 1": "| bincount",
    "bench.porting --side 256 --rounds 1 --steps 4": "| Target |",
    "bench.fusion --programs roll --size 16": "roll: time",
    "bench.compile_time --additions 20 --tensors 40": "| adam | 40 |",
    "bench.overlap --width 16 --steps 1 --kinds inference": "| inference, with the host",
    "bench.accelerator --programs roberta --contenders fused --platform simulated": "SIMULATED",
    "bench.accelerator --programs policy --contenders native fused --platform cpu": "| Policy",
    "bench.jobs --jobs threads --steps 3": "| threads |",
    "bench.collectives --rounds 1 --models mlp": "DDP step, MLP",
    "bench.examples --only text --steps 6": "| Text pipeline |",
    "examples.train_gpt --steps 2 --layers 1": "All follow the CPU's losses.",
    "tests.fuzzing --minutes 0 --ways fused": "0 failed",
    "tests.fuzzing --minutes 0 --ways fused --kinds training --ranks 2": "0 failed",
    "tests.models qwen2": "ok |",
    "tests.opinfo softmax --padded --dtypes float32 --samples 1 --in-process": "ran padded",
    "tests.opinfo.replays softmax gather --samples 2": "recorded for: none",
    "tests.opinfo mm --products --autocast --dtypes float32 --checks transposed": "1 of 1",
}
FOR_A_TARGET = {
    "bench.tpu_estimates chain --target": "Large elementwise chain",
    "bench.attention_memory --flex --target": "MiB against",
    "bench.attention_memory --masks --target": "A mask and dropout",
    "tests.lowerings add --dtypes float32 --samples 1 --again --target": "| float32 |",
    "tests.lowerings.collectives --meshes 1": "7 modules",
    "tests.models.for_targets deepseek-v2 --target": "1 of 1 compile",
}


def run(command, *more):
    process = subprocess.run(
        [sys.executable, "-m", *command.split(), *more], cwd=ROOT, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


@pytest.mark.parametrize("command", SCRIPTS)
def test_a_script_runs(command):
    assert SCRIPTS[command] in run(command)


@pytest.mark.parametrize(("target", "needs"), [("v6e", "libtpu"), ("h100", "gpu_compiler")])
@pytest.mark.parametrize("command", FOR_A_TARGET)
def test_a_script_for_a_target_runs(request, command, target, needs):
    request.getfixturevalue(needs)
    assert FOR_A_TARGET[command] in run(command, target)


def test_the_estimates_of_attention_run(libtpu):
    assert "MiB" in run("bench.attention_memory")


def test_the_benchmark_writes_json_and_a_chart(tmp_path):
    options = "--workloads mlp --contenders native fused block best --rounds 1 --seconds 0"
    assert "MLP training" in run(f"bench {options} --output", tmp_path / "run.json")
    results = json.loads((tmp_path / "run.json").read_text())["results"]["mlp"]
    assert list(results) == ["native", "fused", "block", "best"]
    assert results["fused"]["launches"] == results["block"]["launches"] == 1
    assert "MLP training" in "".join(ElementTree.parse(tmp_path / "run.svg").getroot().itertext())


def test_the_operator_sweep_resumes(tmp_path):
    options = f"--dtypes bool --samples 1 --in-process --resume --json {tmp_path / 'run.json'}"
    assert "1 of 1" in run(f"tests.opinfo logical_not {options}")
    first = json.loads((tmp_path / "run.json").read_text())
    assert "2 of 2" in run(f"tests.opinfo logical_not logical_or {options}")
    assert json.loads((tmp_path / "run.json").read_text())[:1] == first  # with the time it took
