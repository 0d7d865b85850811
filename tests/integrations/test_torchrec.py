"""FBGEMM's ops on the device give what its CPU kernels do."""

import pytest
import torch

from tests.support import assert_matches_cpu


@pytest.fixture
def torchrec():
    return pytest.importorskip("torchrec", reason="it is installed apart, as docs/porting.md says")


def test_a_keyed_jagged_tensor(fused, torchrec):
    def program(device):
        lengths = torch.tensor([2, 0, 1, 0, 0, 0, 3, 1, 0], dtype=torch.int32)
        features = torchrec.KeyedJaggedTensor(
            ["a", "b", "c"], torch.arange(7) * 3, torch.rand(7), lengths
        ).sync()
        features = features.to(torch.device(device))
        moved = features.permute([2, 1, 0, 2])
        last = features["c"]
        padded = last.to_padded_dense(2, padding_value=-1), last.to_padded_dense_weights(4)
        return moved.values(), moved.weights(), moved.offsets(), padded

    assert_matches_cpu(program)


def test_the_ops_on_lengths_and_offsets(fused, torchrec):
    fbgemm = torch.ops.fbgemm

    def program(device):
        lengths = torch.tensor([0, 2, 0, 3, 1, 0], dtype=torch.int32).to(device)
        order = torch.tensor([2, 0, 1, 1], dtype=torch.int32).to(device)
        values, bounds = torch.randn(6).to(device), torch.tensor([0, 1, 1, 3]).int().to(device)
        starts = fbgemm.asynchronous_exclusive_cumsum(lengths)
        return (
            starts,
            fbgemm.asynchronous_inclusive_cumsum(lengths),
            fbgemm.asynchronous_complete_cumsum(lengths.view(2, 3)),
            fbgemm.asynchronous_complete_cumsum(lengths[:0]),
            fbgemm.offsets_range(starts, 6),
            fbgemm.segment_sum_csr(2, bounds, values),
            fbgemm.permute_2D_sparse_data_input1D(order, lengths, values, 2, None, 7),
            fbgemm.permute_1D_sparse_data(order, lengths, values, values * 2),
        )

    assert_matches_cpu(program)


def test_padding_jagged_values_and_its_gradient(fused, torchrec):
    def program(device):
        values = torch.randn(7, 2).to(device).requires_grad_()
        offsets = [torch.tensor(each).to(device) for each in ([0, 3, 3, 4], [0, 1, 1, 4, 7])]
        dense = torch.ops.fbgemm.jagged_to_padded_dense(values, offsets, [2, 2], 9.0)
        (gradient,) = torch.autograd.grad(dense.square().sum(), values)
        rows = torch.ops.fbgemm.jagged_to_padded_dense(values, offsets[1:], [3])
        return dense, gradient, torch.ops.fbgemm.dense_to_jagged(rows, offsets[1:], 7)[0]

    assert_matches_cpu(program)


def test_regrouping_pooled_embeddings_and_its_gradient(fused, torchrec):
    def program(device):
        values = [torch.randn(2, width).to(device).requires_grad_() for width in (5, 4)]
        keyed = [
            torchrec.KeyedTensor(["a", "b"], [2, 3], values[0]),
            torchrec.KeyedTensor(["c", "d"], [1, 3], values[1]),
        ]
        groups = torchrec.KeyedTensor.regroup(keyed, [["d", "a"], ["b", "c", "a"]])
        return groups, torch.autograd.grad(groups[0].square().sum() + groups[1].sum(), values)

    assert_matches_cpu(program)
