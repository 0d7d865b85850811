"""The yardstick works. Its figures are not tested: they depend on the machine."""

import json
import subprocess
import sys
from dataclasses import replace
from xml.etree import ElementTree

import pytest

from bench import measure, targets
from tests.support import ROOT


@pytest.mark.long
def test_a_run_checks_outputs_and_writes_json_and_a_chart(tmp_path):
    options = "--workloads mlp --contenders native fused ceiling --rounds 1 --seconds 0"
    command = [sys.executable, "-m", "bench", *options.split(), "--output", tmp_path / "run.json"]
    printed = subprocess.run(command, cwd=ROOT, check=True, capture_output=True, text=True).stdout
    results = json.loads((tmp_path / "run.json").read_text())["results"]["mlp"]
    assert list(results) == ["native", "fused", "ceiling"] and results["fused"]["launches"] == 1
    assert "MLP training" in printed
    assert "MLP training" in "".join(ElementTree.parse(tmp_path / "run.svg").getroot().itertext())


@pytest.mark.parametrize("wrong", [2.1, float("nan")])
def test_a_wrong_output_stops_the_run(wrong):
    with pytest.raises(RuntimeError, match="fused differs from native"):
        measure._check({"native": [1.0, 2.0], "fused": [1.0, wrong]}, 1e-3)


def test_a_target_is_a_ratio_within_the_run():
    native = measure.Result(10, 9, 11, 10, 1, None, None, None, 100)
    for median, is_met in ((2, True), (2.1, False)):
        results = {"chain": {"native": native, "fused": replace(native, median=median)}}
        assert [each.is_met for each in targets.judge(results, "cpu")] == [is_met]
