"""The yardstick works. Its figures are not tested: they depend on the machine."""

from dataclasses import replace

import pytest

from bench import measure, targets


@pytest.mark.parametrize("wrong", [2.1, float("nan")])
def test_a_wrong_output_stops_the_run(wrong):
    with pytest.raises(RuntimeError, match="fused differs from native"):
        measure._check({"native": [1.0, 2.0], "fused": [1.0, wrong]}, 1e-3)


def test_a_target_is_a_ratio_within_the_run():
    native = measure.Result(10, 9, 11, 10, 1, None, None, None, 100)
    for median, is_met in ((2, True), (2.1, False)):
        results = {"chain": {"native": native, "fused": replace(native, median=median)}}
        assert [each.is_met for each in targets.judge(results, "cpu")] == [is_met]
