"""The yardstick works. Its figures are not tested: they depend on the machine."""

import sys
from dataclasses import replace

import pytest

from bench import machine, measure, targets, workloads
from bench.contenders import CONTENDERS
from bench.worker import Worker


def samples(name):
    worker = Worker(CONTENDERS["native"].set_up(name, "cpu"), workloads.WORKLOADS[name])
    return worker.warm_up()["samples"]


@pytest.mark.parametrize("wrong", [2.1, float("nan")])
def test_a_wrong_output_stops_the_run(wrong):
    with pytest.raises(RuntimeError, match="fused's result differs from native"):
        measure.check({"native": [[1, 2]], "fused": [[1, wrong]]}, workloads.WORKLOADS["chain"])


@pytest.mark.smoke
@pytest.mark.parametrize("name", ["policy", "mlp"])
def test_training_with_no_optimizer_stops_the_run(name, monkeypatch):
    native = samples(name)
    measure.check({"native": native, "fused": samples(name)}, workloads.WORKLOADS[name])
    monkeypatch.setattr(sys.modules["torch.optim.adam"], "adam", lambda *_, **__: None)
    with pytest.raises(RuntimeError, match="differs from native"):
        measure.check({"native": native, "fused": samples(name)}, workloads.WORKLOADS[name])


@pytest.mark.smoke
def test_a_chain_that_is_one_round_short_stops_the_run(monkeypatch):
    native = samples("tiny")
    monkeypatch.setattr(workloads, "TINY_OPS", workloads.TINY_OPS - 2)
    with pytest.raises(RuntimeError, match="differs from native"):
        measure.check({"native": native, "fused": samples("tiny")}, workloads.WORKLOADS["tiny"])


@pytest.mark.parametrize(("readings", "warns"), [([0, 0.2], False), ([1, 0.8], True)])
def test_a_busy_machine_is_warned_of(readings, warns, capsys):
    machine.warn_if_busy(readings, "a step")
    assert ("busy" in capsys.readouterr().err) == warns


def test_a_target_is_a_ratio_within_the_run():
    native = measure.Result(10, 9, 11, 10, 1, None, None, None, 100)
    for median, is_met in ((2, True), (2.1, False)):
        results = {"chain": {"native": native, "fused": replace(native, median=median)}}
        assert [each.is_met for each in targets.judge(results, "cpu")] == [is_met]
