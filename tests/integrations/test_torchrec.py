"""FBGEMM's ops on the device give what its CPU kernels do."""

import pytest
import torch

import deferfuse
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


def test_bags_whose_lengths_vary_stop_compiling(fused, torchrec):
    keys, compiles = ["a", "b", "c"], []

    def program(device):
        tables = [
            torchrec.EmbeddingBagConfig(20, 4, name=key, feature_names=[key], pooling=pooling)
            for key, pooling in zip(keys, [*torchrec.PoolingType][:2] * 2, strict=False)
        ]
        model, losses = torchrec.EmbeddingBagCollection(tables).to(device), []
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(16):
            lengths = torch.randint(7, (3 * 16,))
            ids = torch.randint(20, (int(lengths.sum()),))
            features = torchrec.KeyedJaggedTensor(keys, ids, lengths=lengths).sync()
            losses.append(model(features.to(torch.device(device))).values().square().mean())
            optimizer.zero_grad()
            losses[-1].backward()
            optimizer.step()
            compiles.append(deferfuse.stats().compiles)
        return losses, model.state_dict()

    assert_matches_cpu(program)
    assert compiles[-8] == compiles[-1], deferfuse.explain()
