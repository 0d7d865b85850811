"""Draws a loop that repeats one step until it is launched ahead and replayed, and then changes one
thing, for one step or for good."""

import copy
import random
from typing import NamedTuple

import torch
from torch import nn, optim
from torch.nn import functional
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint

WIDTH, ROWS, CLASSES, DATA = 6, 9, 4, 256
# A region is first launched ahead in its fourth round, and after a miss it must earn that again.
STEADY_STEPS = 9


class _Twice(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return gradient * 2


def _in_a_view(layer, x):
    y = layer.linear(x)
    y[:, :2].mul_(layer.first[:2]).tanh_()
    return y


def _attention(layer, x):
    heads = layer.linear(x).unflatten(1, (3, 1, 2)).permute(1, 2, 0, 3)[:, None]
    return x + functional.scaled_dot_product_attention(*heads, is_causal=True)[0, 0].repeat(1, 3)


_LAYERS = {
    "linear": lambda layer, x: layer.linear(x).tanh(),
    "in place": lambda layer, x: layer.linear(x).mul_(layer.number).sigmoid_(),
    "in a view": _in_a_view,
    "shared": lambda layer, x: layer.linear(layer.linear(x).sin()) + x,
    "joined": lambda layer, x: x * torch.cat([layer.first, layer.second]),
    "summed": lambda layer, x: x + (layer.first + layer.second).repeat(2),
    "layer norm": lambda layer, x: functional.layer_norm(x, [WIDTH], layer.linear.bias),
    "batch norm": lambda layer, x: layer.norm(x),
    "gated": lambda layer, x: torch.mul(*layer.linear(x).chunk(2, 1)).repeat(1, 2).clamp(-2, 2),
    "sorted": lambda layer, x: layer.linear(x).sort(1).values.cumsum(1) * layer.number / WIDTH,
    "attention": _attention,
    "scalar": lambda layer, x: functional.leaky_relu(layer.linear(x), layer.number / 4),
    "dropout": lambda layer, x: functional.dropout(layer.linear(x), 0.25, layer.training),
}
# The large eps keeps these from scaling up a gradient that is only rounding.
_OPTIMIZERS = {
    "SGD": lambda each: optim.SGD(each, 0.02, momentum=0.5),
    "AdamW": lambda each: optim.AdamW(each, 0.01, eps=1e-2),
    "one by one": lambda each: optim.Adam(each, 0.01, eps=1e-2, foreach=False),
    "fused": lambda each: optim.Adam(each, 0.01, eps=1e-2, fused=True),
}


class _Layer(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.kind, self.number, self.wrap = kind, 0.75, lambda function, x: function(x)
        self.linear, self.norm = nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH)
        self.first, self.second = (nn.Parameter(torch.randn(WIDTH // 2)) for _ in "12")

    def forward(self, x):
        return self.wrap(lambda x: _LAYERS[self.kind](self, x), x)


class _Run:
    """A job's state, on which the changes work."""

    def __init__(self, job, device):
        self.job, self.device, self.seen = job, device, []
        self.layers = nn.Sequential(*map(_Layer, job.layers))
        self.table, self.head = nn.Embedding(ROWS, WIDTH), nn.Linear(WIDTH, CLASSES)
        # Enough small tensors for the optimizer's state to share a buffer.
        self.shifts = nn.ParameterList(torch.randn(WIDTH) / 10 for _ in range(job.shifts))
        self.model = nn.ModuleList([self.layers, self.table, self.head, self.shifts])
        self.model.to(device, job.dtype)
        self.optimizer = _OPTIMIZERS[job.optimizer](self.model.parameters())
        self.data = torch.randn(DATA, WIDTH, dtype=job.dtype).to(device)
        self.carried = self.data[:1].clone()
        self.size, self.start, self.stride, self.weight = 8, 0, 1, 0.5
        self.is_swapped = self.keeps_gradients = False
        self.backward, self.after_upload, self.after_forward = torch.Tensor.backward, None, None

    def _loss(self):
        size = self.size + (torch.randint(12, ()).item() if self.job.is_padded else 0)
        sent = [torch.randn(size, WIDTH, dtype=self.job.dtype).to(self.device) for _ in "12"]
        self.first, self.second = sent[::-1] if self.is_swapped else sent
        self.tokens, labels = (torch.randint(n, (size,)).to(self.device) for n in (ROWS, CLASSES))
        self.start = (self.start + self.stride) % (DATA // 2)
        x = self.data[self.start : self.start + size] * self.table(self.tokens)
        if self.after_upload:
            self.after_upload()
        x = x + self.first - self.second / 2 + self.carried + sum(self.shifts)
        self.hidden = self.layers(x).tanh()
        return functional.cross_entropy(self.head(self.hidden), labels) * self.weight

    def step(self):
        if self.job.loop in ("inference", "decoding"):
            with torch.no_grad():
                self.seen.append(self._loss().item())
                if self.job.loop == "decoding":
                    self.carried = self.hidden.mean(0, keepdim=True)
            return
        for _ in range(3 if self.job.loop == "accumulation" else 1):
            loss = self._loss()
            if self.after_forward:
                self.after_forward()
            self.backward(loss)
        nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad(set_to_none=not self.keeps_gradients)
        self.seen.append(loss.item())


def _setting(name, value, owner=lambda run: run):
    def change(run):
        old = getattr(owner(run), name)
        setattr(owner(run), name, value(run) if callable(value) else value)
        return lambda: setattr(owner(run), name, old)

    return change


def _once(action):
    return lambda run: (action(run), lambda: None)[1]


def _hook(register):
    return lambda run: register(run).remove


def _first(run):
    return run.layers[0]


def _twice_with_the_graph(loss):
    loss.backward(retain_graph=True)
    loss.backward()


def _twice_without_it(loss):
    loss.backward()
    loss.backward()


def _in_anomaly_mode(loss):
    with torch.autograd.set_detect_anomaly(True):
        loss.backward()


def _from_a_moving_seed(run):
    def backward(loss):
        pair = torch.stack([loss, loss / 2]).select_scatter(loss.square(), 0, 1)
        pair.backward(run.data[run.start, :2])

    return backward


def _reload(run):
    run.optimizer.load_state_dict(copy.deepcopy(run.optimizer.state_dict()))


def _edit_state(run):
    for state in list(run.optimizer.state.values())[-2:]:
        run.seen += [each.mul_(0.5).sum().item() for each in state.values() if each.ndim]


CHANGES = {
    "the loss's weight": _setting("weight", 0.25),
    "a layer's number": _setting("number", 0.5, _first),
    "the rate": _once(lambda run: run.optimizer.param_groups[0].update(lr=0.005)),
    "the seed": _once(lambda run: torch.manual_seed(7)),
    "the batch's size": _setting("size", 5),
    "the slice's stride": _setting("stride", 3),
    "the uploads' order": _setting("is_swapped", True),
    "the data": _setting("data", lambda run: run.data.flip(0)),
    "a weight's storage": _setting(
        "data", lambda run: run.head.weight.data / 2, lambda run: run.head.weight
    ),
    "a weight's strides": _setting(
        "data", lambda run: run.head.weight.data.T.contiguous().T, lambda run: run.head.weight
    ),
    "a weight's value": _once(lambda run: run.head.bias.data.copy_(torch.ones(CLASSES))),
    "a frozen weight": _setting("requires_grad", False, lambda run: run.table.weight),
    "evaluation": lambda run: run.model.eval().train,
    "kept gradients": _setting("keeps_gradients", True),
    "a weight's hook": _hook(lambda run: run.head.weight.register_hook(lambda each: each * 3)),
    "a hook after the sum": _hook(
        lambda run: run.head.bias.register_post_accumulate_grad_hook(
            lambda each: run.seen.append(each.grad.sum().item())
        )
    ),
    "a module's hook": _hook(
        lambda run: run.head.register_full_backward_hook(lambda _, given, __: (given[0] / 2,))
    ),
    "an activation's hook": _setting(
        "after_forward", lambda run: lambda: run.hidden.register_hook(torch.neg)
    ),
    "a custom function": _setting("wrap", lambda run: lambda f, x: _Twice.apply(f(x)), _first),
    "checkpointing": _setting(
        "wrap", lambda run: lambda f, x: checkpoint(f, x, use_reentrant=False), _first
    ),
    "a write to the batch": _setting("after_upload", lambda run: lambda: run.first.mul_(2)),
    "a write to a weight": _setting("after_upload", lambda run: lambda: run.head.bias.data.add_(1)),
    "a read in mid-step": _setting(
        "after_upload", lambda run: lambda: run.seen.append(run.first.sum().item())
    ),
    "an unseen write": _setting("after_forward", lambda run: lambda: run.hidden.data.mul_(0.5)),
    "an unseen index": _setting("after_forward", lambda run: lambda: run.tokens.data.zero_()),
    "a modified tensor": _setting("after_forward", lambda run: lambda: run.hidden.detach().mul_(2)),
    "a kept graph": _setting("backward", lambda run: _twice_with_the_graph),
    "a freed graph": _setting("backward", lambda run: _twice_without_it),
    "anomaly mode": _setting("backward", lambda run: _in_anomaly_mode),
    "a seed of its own": _setting(
        "backward", lambda run: lambda loss: loss.backward(loss.detach() / 2)
    ),
    "a moving seed": _setting("backward", _from_a_moving_seed),
    "some inputs": _setting(
        "backward", lambda run: lambda loss: loss.backward(inputs=[run.head.weight])
    ),
    "a loaded state": _once(_reload),
    "an edited state": _once(_edit_state),
    "a synchronize": _once(lambda run: torch.tpu.synchronize()),
}


class Job(NamedTuple):
    loop: str
    layers: list[str]
    optimizer: str
    dtype: torch.dtype
    shifts: int
    is_padded: bool
    changes: list[tuple[str, bool]]  # each with whether it lasts

    @property
    def follows_the_cpu(self):
        """The CPU draws other masks, and in float32 many steps add up their rounding."""
        return "dropout" not in self.layers and self.dtype == torch.float64


def draw(seed):
    generator = random.Random(seed)
    is_padded = seed % 5 == 4
    changes = generator.sample(list(CHANGES), 2 if is_padded else 4)
    return Job(
        generator.choice(
            ("training", "training", "training", "accumulation", "inference", "decoding")
        ),
        generator.choices(list(_LAYERS), k=generator.randint(1, 3)),
        generator.choice(list(_OPTIMIZERS)),
        generator.choice((torch.float64, torch.float64, torch.float32)),
        generator.choice((1, 1, 34)),
        is_padded,
        [(name, generator.random() < 0.3) for name in changes],
    )


def run(job, seed, device, scope):
    """All that the loop read or raised, and all that it holds at its end."""
    torch.manual_seed(seed)
    state = _Run(job, device)

    def steps(count):
        for _ in range(count):
            try:
                with scope():
                    state.step()
            except RuntimeError as error:
                if not any(each in str(error) for each in ("modified by an in", "a second time")):
                    raise
                state.seen.append(-1.0)

    steps(STEADY_STEPS)
    for name, lasts in job.changes:
        undo = CHANGES[name](state)
        steps(1)
        if not lasts:
            undo()
        steps(STEADY_STEPS)
    held = {
        "seen": state.seen,
        "weights and buffers": dict(state.model.state_dict()),
        "gradients": [each.grad for each in state.model.parameters()],
        "optimizer": state.optimizer.state_dict()["state"],
    }
    return tree_map_only(torch.Tensor, torch.Tensor.cpu, held)
