import math
from functools import partial

import pytest
import torch
from torch.nn import functional

from tests.ops.layers import assert_compiles_once, assert_layer_matches_cpu
from tests.support import assert_matches_cpu


@pytest.mark.parametrize("label", [3, -1, 2**32])
def test_label_out_of_range_raises_and_spares_other_tensors(mode, label):
    scores = torch.ones(2, 3).to("tpu")
    unrelated = scores + 1
    with pytest.raises(IndexError, match="nll_loss"):
        functional.nll_loss(scores, torch.tensor([0, label]).to("tpu")).item()
    assert unrelated.tolist() == [[2.0] * 3] * 2


@pytest.mark.parametrize(
    ("loss", "source", "target"),
    [
        (functional.binary_cross_entropy, [0.5, 1.5], [0.0, 1.0]),
        (functional.binary_cross_entropy, [0.5, math.nan], [0.0, 1.0]),
        (functional.binary_cross_entropy, [0.5, 0.5], [-0.1, 1.0]),
        (functional.multi_margin_loss, [[0.5, 0.5]], [2]),
        (functional.multilabel_margin_loss, [[0.5, 0.5]], [[2, -1]]),
    ],
)
def test_value_out_of_range_raises(fused, loss, source, target):
    for device in ("cpu", "tpu"):
        with pytest.raises(RuntimeError):
            loss(torch.tensor(source).to(device), torch.tensor(target).to(device)).item()


@pytest.mark.parametrize("shape", [(70, 100), (2, 5, 30, 30)])
def test_large_cross_entropy_with_ignored_labels(fused, shape):
    labels = torch.randint(-1, shape[1], (shape[0], *shape[2:]))
    loss = partial(functional.cross_entropy, ignore_index=-1)
    assert_layer_matches_cpu(loss, torch.randn(shape), labels)


def test_mean_over_no_labels_is_nan_with_no_gradient(fused):
    assert_layer_matches_cpu(functional.nll_loss, torch.randn(2, 3), torch.full((2,), -100))


@pytest.mark.parametrize("zero_infinity", [False, True])
def test_ctc_with_repeats_and_impossible_and_empty_targets(fused, zero_infinity):
    def loss(scores, targets):
        return functional.ctc_loss(
            scores, targets, [6, 2, 4], [3, 2, 0], reduction="none", zero_infinity=zero_infinity
        )

    scores = torch.randn(6, 3, 4).log_softmax(2)
    assert_layer_matches_cpu(loss, scores, torch.tensor([1, 1, 3, 2, 2]))


def test_new_ctc_lengths_compile_nothing(fused):
    scores, targets = torch.randn(9, 2, 4).to("tpu"), torch.randint(1, 4, (2, 4)).to("tpu")
    assert_compiles_once(
        lambda n: functional.ctc_loss(scores, targets, [9, n + 5], [n, 1], reduction="sum"),
        [1, 2, 3, 4],
    )


def test_ctc_refuses_a_length_beyond_the_input(fused):
    scores, targets = torch.randn(3, 1, 4).to("tpu"), torch.tensor([[1]]).to("tpu")
    with pytest.raises(RuntimeError, match="input_lengths"):
        functional.ctc_loss(scores, targets, [4], [1])


@pytest.mark.skipif(torch.__version__ < "2.13", reason="this torch has no such loss")
def test_a_chunked_loss_of_bfloat16_adds_up_in_float32_as_on_the_cpu():
    def program(device):
        hidden, weight = (torch.randn(rows, 8).bfloat16().to(device) for rows in (512, 16))
        options = torch.nn.LinearCrossEntropyOptions(batch_chunk_size=16)
        labels = (hidden.cpu().float() @ weight.cpu().float().T).argmax(1).to(device)
        return functional.linear_cross_entropy(
            hidden, weight, labels, reduction="none", options=options
        )

    assert_matches_cpu(program)
