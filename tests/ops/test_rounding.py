"""An op's result has one value, whichever ops it is fused with."""

import pytest
import torch

import deferfuse
from tests.block.support import assert_same_in_a_block
from tests.support import assert_matches_cpu, on_device

PROGRAMS = {
    "softmax of large logits": lambda x: (x * 1.7e9).log_softmax(-1).amax(-1),
    "a tiny temperature": lambda x: (x / 3e-9).softmax(-1),
    "a masked row": lambda x: ((x - 1e10) * 128**-0.5).softmax(-1),
    "equal squares": lambda x: (x * x - x.clone() * x.clone()).sqrt(),
    "two quotients": lambda x: x * 1e28 / (big := x.abs() * 1e25) / big * 1e25,
    "a quotient of a mean": lambda x: (
        (big := x.abs() * 1e25)[:, :2].mean(1) / big[:, 0] / big[:, 1] * 1e25
    ),
    "a mean less its peak": lambda x: ((mean := x[:, :3].mean(1)) - mean.amax()).amax().sign(),
    "equal complex squares": lambda x: (
        ((z := x * (1 + 0.3j)) * z - z.clone() * z.clone()).abs().sign()
    ),
    "a sum after a scatter": lambda x: (
        (big := x * 1e9).index_add(0, torch.arange(2, device=x.device), -big[:2]) + x
    ),
    "an overflow": lambda x: (x.abs() * 100).exp().log().isinf(),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_fusion_changes_no_answer(fused, name):
    x = torch.randn(6, 40) * 30
    assert_matches_cpu(lambda device: PROGRAMS[name](x.to(device)))
    assert_same_in_a_block(lambda: PROGRAMS[name](x))


def test_attention_with_large_scores(mode):
    x = torch.randn(3, 1, 2, 9, 24) * 1e6
    attend = torch.nn.functional.scaled_dot_product_attention
    assert_matches_cpu(lambda device: attend(*x.to(device)))


def test_negative_zero_stays_negative(fused):
    assert_matches_cpu(lambda device: (torch.tensor([-0.0, 0.0]).to(device) * 2).reciprocal())


def test_excess_precision_gives_the_compiler_its_freedom_back(fused, monkeypatch):
    assert "barrier" in deferfuse.stablehlo(on_device(4) * 2 + 1)
    monkeypatch.setattr(torch.tpu, "allow_excess_precision", True)
    assert "barrier" not in deferfuse.stablehlo(on_device(4) * 2 + 1)
