"""Small programs over a batch and a length that both vary."""

import torch
import torch.nn.functional as F


def _attend(x, **options):
    heads = x.unflatten(2, (2, 2)).transpose(1, 2)
    return F.scaled_dot_product_attention(heads, heads.sin(), heads.cos(), **options)


def _written(x):
    y = x.clone()
    y[:, 1:, ::2] += x[:, :-1, :2]
    y[:, -1] = 3
    return y


def _labels(x):
    return (x.detach()[..., 0] > 0).long() + (x.detach()[..., 1] > 0).long()


def _lengths(x):
    return torch.arange(x.shape[1], device=x.device)


def _table(x, *shape):
    return torch.linspace(-1, 1, torch.Size(shape).numel()).reshape(shape).to(x.device)


# Each takes a tensor of shape (batch, length, 4).
PROGRAMS = {
    "sums": lambda x: (x.sum(), x.sum(1), x.sum((0, 2)), (x.sin() + 1.1).prod(1) / 1e6),
    "means": lambda x: (x.mean(), x.mean(1), x.var(1), x.std(), x / x.shape[1]),
    "extrema": lambda x: (x.amax(1), (-x.abs()).max(), x.abs().min(1)[1], x.argmax()),
    "truth": lambda x: ((x > -9).all(), (x > 9).any(1), (x > 0).sum(1), x.isnan().any()),
    "norms": lambda x: (x.norm(), x.logsumexp(1), F.normalize(x, dim=1)),
    "softmax": lambda x: (x.softmax(1), x.log_softmax(1), x.softmax(2)),
    "layer_norm": lambda x: (F.layer_norm(x, [4]), F.layer_norm(x, x.shape[1:])),
    "batch_norm": lambda x: F.batch_norm(x.transpose(1, 2), None, None, training=True),
    "products": lambda x: (x @ x.mT, x.mT @ x, F.linear(x, _table(x, 3, 4), _table(x, 3))),
    "attention": lambda x: (_attend(x), _attend(x, is_causal=True)),
    "masked_attention": lambda x: _attend(x, attn_mask=_lengths(x) <= _lengths(x)[:, None] + 1),
    "cat": lambda x: (torch.cat([x, x[:, :1] * 2], 1), torch.cat([x, -x], 1), torch.stack([x, -x])),
    "slices": lambda x: (
        x[:, 1:] * 2,
        x[:, :-1] + 1,
        x[:, -1] * 3,
        x[-1, :, ::2] * 2,
        x[..., 1] * 2,
    ),
    "writes": _written,
    "reshapes": lambda x: (
        x.flatten() * 2,
        x.transpose(0, 1).reshape(-1, 2).cumsum(0),
        x.reshape(4, -1).softmax(1),
        x.mT.flatten(1).flip(1),
    ),
    "sort": lambda x: (*x.sort(1), *x.sort(1, descending=True), x.double().argsort(1)),
    "topk": lambda x: (*x.topk(2, 1), *x.flatten().topk(3, largest=False)),
    "scans": lambda x: (x.cumsum(1), x.flip(1).cumsum(1), x.roll(1, 1)),
    "triangles": lambda x: ((x @ x.mT).tril(), (x @ x.mT).triu(1).sum(1)),
    "padding": lambda x: (F.pad(x, (0, 0, 1, 2), value=2.0), x.repeat(1, 2, 1)),
    "embedding": lambda x: F.embedding(_labels(x), _table(x, 3, 4) * x.mean()),
    "gathers": lambda x: (
        x.gather(1, x.detach().argsort(1)),
        x.gather(2, _labels(x)[..., None]),
        x[:, _lengths(x).flip(0)],
    ),
    "scatters": lambda x: (
        _table(x, 3, 4).index_add(0, _labels(x).flatten(), x.flatten(0, 1)),
        x.scatter(2, _labels(x)[..., None], 5.0),
    ),
    "losses": lambda x: (
        F.cross_entropy(x.flatten(0, 1), _labels(x).flatten(), ignore_index=1),
        F.cross_entropy(x.mT, _labels(x), label_smoothing=0.1),
        F.mse_loss(x, x.detach().cos()),
    ),
    "positions": lambda x: x + _table(x, 200, 4)[: x.shape[1]] + _lengths(x)[:, None],
    "convolution": lambda x: F.conv1d(x.mT, _table(x, 3, 4, 3) * x.mean(), padding=1).relu(),
    "strided_convolution": lambda x: F.conv1d(x.mT, _table(x, 3, 4, 11) * x.mean(), None, 2, 5),
}


# Each keeps the shape, so they can be stacked.
LAYERS = {
    "centre": lambda x: x - x.mean(1, keepdim=True),
    "softmax": lambda x: x.softmax(1) * x.shape[1],
    "linear": lambda x: F.linear(x, _table(x, 4, 4).sin()).tanh(),
    "attention": lambda x: _attend(x, is_causal=True).transpose(1, 2).flatten(2) + x,
    "shift": lambda x: torch.cat([x[:, 1:], x[:, :1]], 1),
    "scramble": lambda x: x.transpose(0, 1).reshape(x.shape),
    "scan": lambda x: x.flip(1).cumsum(1).sin(),
    "sort": lambda x: x.sort(1)[0],
    "write": _written,
    "dropout": lambda x: F.dropout(x, 0.2) + x,
}


def run(program, batch, length, device):
    """The program's results, and the gradient of a mixture of them."""
    generator = torch.Generator().manual_seed(batch * 1000 + length)
    torch.manual_seed(length)
    x = torch.randn(batch, length, 4, generator=generator).to(device).requires_grad_()
    results = program(x)
    results = list(results) if isinstance(results, tuple) else [results]
    scores = [each.sin().mean() for each in results if each.requires_grad]
    gradients = torch.autograd.grad(sum(scores), x) if scores else ()
    return [each.detach() for each in (*results, *gradients)]
