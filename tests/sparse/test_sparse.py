"""Sparse matrices, as graph networks and Gaussian processes use them."""

import pytest
import torch
from torch.testing import assert_close

import deferfuse
from deferfuse.record import fallbacks
from tests.support import assert_matches_cpu

pytestmark = [pytest.mark.usefixtures("fused"), pytest.mark.filterwarnings("ignore:Sparse")]
LAYOUTS = torch.sparse_coo, torch.sparse_csr, torch.sparse_csc


def holes(*shape):
    return torch.randn(shape) * (torch.rand(shape) < 0.3)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_products_with_dense_tensors(layout):
    def program(device):
        matrix = holes(6, 5).to_sparse(layout=layout).to(device)
        dense, addend = torch.randn(5, 3).to(device), torch.randn(3).to(device)
        return (
            matrix @ dense,
            matrix @ dense[:, 0],
            dense.T @ matrix.t(),
            torch.addmm(addend, matrix, dense, beta=0.5, alpha=2),
            torch.sparse.mm(matrix * 2, dense),
            matrix.t().to_dense().contiguous(),
        )

    assert_matches_cpu(program, strides=False)


@pytest.mark.parametrize(
    ("layout", "reduce"),
    [(LAYOUTS[0], ()), (LAYOUTS[1], ()), (LAYOUTS[1], ["sum"]), (LAYOUTS[1], ["mean"])],
)
def test_gradients_of_both_operands(layout, reduce):
    def program(device):
        matrix = holes(6, 5).to_sparse(layout=layout).to(device).requires_grad_()
        dense = torch.randn(5, 3).to(device).requires_grad_()
        for _ in range(2 if layout == torch.sparse_coo else 1):
            torch.sparse.mm(matrix, dense, *reduce).square().sum().backward()
        assert matrix.grad.layout == layout
        return matrix.grad.to_dense(), dense.grad

    assert_matches_cpu(program, strides=False)


def test_edge_weights_get_gradients_through_a_matrix_with_duplicates():
    def program(device):
        edges, weights = torch.randint(4, (2, 20)).to(device), torch.randn(20).to(device)
        matrix = torch.sparse_coo_tensor(edges, weights.requires_grad_(), (4, 4))
        features = torch.randn(4, 3).to(device)
        results = torch.sparse.mm(matrix, features), torch.sparse.sum(matrix).reshape(1)
        sum(each.square().sum() for each in results).backward()
        return results, weights.grad

    assert_matches_cpu(program, strides=False, rtol=1e-5, atol=1e-4)


def test_batches_and_samples():
    def program(device):
        batch, dense = holes(2, 4, 5).to_sparse().to(device), torch.randn(2, 5, 4).to(device)
        mask = holes(5, 5).to_sparse_csr().to(device)
        sampled = torch.sparse.sampled_addmm(mask, dense[0], dense[1].T, beta=2, alpha=0.5)
        return torch.bmm(batch, dense), sampled.to_dense()

    assert_matches_cpu(program, strides=False)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("fill", [0, 1])
def test_conversions(layout, fill):
    made = [(holes(6, 5) * fill)]
    for device in ("cpu", "tpu"):
        start = made[0].to(device).to_sparse(layout=layout)
        made.append([start.to_sparse(layout=each).cpu() for each in LAYOUTS])
    assert_close(made[2], made[1])
    assert not deferfuse.stats().fallbacks


def test_graphs_of_new_sizes_stop_compiling():
    weight, counts = torch.randn(8, 8).to("tpu").requires_grad_(), []
    for _ in range(40):
        nodes = int(torch.randint(40, 60, ()))
        matrix, features = holes(nodes, nodes).to_sparse_csr(), torch.randn(nodes, 8)
        loss = (matrix.to("tpu") @ (features.to("tpu") @ weight)).square().mean()
        loss.backward()
        assert_close(loss.cpu(), (matrix @ (features @ weight.detach().cpu())).square().mean())
        counts.append(deferfuse.stats().compiles)
    assert counts[-1] == counts[-12] <= 16 and not deferfuse.stats().fallbacks


OTHERS = {
    "softmax": lambda x: torch.sparse.softmax(x, 1),
    "sparse times sparse": lambda x: torch.sparse.mm(x, x),
    "elementwise product": lambda x: x * x,
    "index_select": lambda x: x.index_select(0, torch.tensor([1, 0], device=x.device)),
    "blocks": lambda x: x.to_sparse_bsr(2),
    "sum of rows": lambda x: x.to_sparse_csr().sum(1, keepdim=True),
    "in place": lambda x: x.to_sparse_csr().add_(x.t().to_sparse_csr()),
    "in place, COO": lambda x: x.clone().mul_(x.t()),
}


@pytest.mark.parametrize("name", OTHERS)
def test_any_other_op_falls_back(name):
    matrix = holes(6, 6).to_sparse()
    fallbacks.forget_warnings()
    with pytest.warns(deferfuse.FallbackWarning):
        result = OTHERS[name](matrix.to("tpu"))
    assert result.device.type == "tpu"
    assert_close(result.cpu().to_dense(), OTHERS[name](matrix).to_dense())


@pytest.mark.filterwarnings("ignore::deferfuse.FallbackWarning")
def test_a_fallback_has_its_gradient():
    matrix, dense = holes(6, 5).to_sparse_csr(), torch.randn(5, 3, requires_grad=True)
    results = [torch.sparse.mm(matrix.to(each), dense.to(each), "amax") for each in ("tpu", "cpu")]
    assert_close(*(torch.autograd.grad(each.sum(), dense) for each in results))


def test_bad_arguments_raise_at_the_call():
    matrix = holes(6, 5).to_sparse()
    for dense in (torch.ones(4, 3), torch.ones(5, 3).double()):
        with pytest.raises(RuntimeError) as expected:
            matrix @ dense
        with pytest.raises(RuntimeError) as raised:
            matrix.to("tpu") @ dense.to("tpu")
        assert str(raised.value) == str(expected.value)
    with pytest.raises(RuntimeError, match="same device"):
        matrix.to("tpu") @ torch.ones(5, 3)
