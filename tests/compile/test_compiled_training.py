"""Forward graphs, backward graphs and optimizer steps."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import deferfuse
from examples.train_gpt import GPT, Shape
from tests.compile.support import assert_is_one_node, compiled_on, cost_of
from tests.support import assert_matches_cpu, on_device


def test_the_small_gpt_is_one_graph_forward_and_one_backward():
    shape = Shape(layers=2, width=16, heads=2, length=8, batch=2, vocabulary=32)
    reference = GPT(shape)
    model = copy.deepcopy(reference).to("tpu")
    inputs, labels = torch.randint(shape.vocabulary, (2, shape.batch, shape.length))

    def loss_of(model, inputs, labels):
        return functional.cross_entropy(model(inputs).flatten(0, 1), labels.flatten())

    expected = loss_of(reference, inputs, labels)
    expected.backward()
    run, batch = compiled_on("tpu", loss_of), (inputs.to("tpu"), labels.to("tpu"))
    for _ in range(2):
        model.zero_grad()
        seed = torch.ones(()).to("tpu")
        deferfuse.reset_stats()
        loss = run(model, *batch)
        assert deferfuse.stats().launches == 1
        loss.backward(seed)
        cost = deferfuse.stats()
        assert (cost.recorded_ops, cost.launches, cost.fallbacks) == (2, 2, {})
    assert cost.compiles == 0
    torch.testing.assert_close(loss.cpu(), expected)
    for got, wanted in zip(model.parameters(), reference.parameters(), strict=True):
        torch.testing.assert_close(got.grad.cpu(), wanted.grad)


def test_batch_statistics_channels_last_and_steps_that_end_by_themselves(fused):
    def program(device):
        layers = nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.Flatten()
        model = nn.Sequential(*layers).to(device, memory_format=torch.channels_last)
        run, x = compiled_on(device, model), torch.randn(2, 2, 4, 4).to(device)
        for _ in range(3):
            result = run(x)
            result.mul_(2).square().mean().backward()
        return result, [each.grad for each in model.parameters()], list(model.buffers())

    assert_matches_cpu(program, rtol=1e-4, atol=1e-4)
    assert deferfuse.stats().materializations["training step"] == 2


def test_autocast_inside_and_outside_the_graph(fused):
    def program(device):
        model, x = nn.Linear(8, 8).to(device), torch.randn(4, 8).to(device)

        def function(x):
            first = model(x)
            with torch.autocast(device, enabled=False):
                return first, model(x)

        with torch.autocast(device):
            narrow, wide = compiled_on(device, function)(x)
        assert (narrow.dtype, wide.dtype) == (torch.bfloat16, torch.float32)
        (narrow.float().sum() + wide.sum()).backward()
        return narrow, wide, model.weight.grad

    assert_matches_cpu(program, rtol=2e-2, atol=2e-2)


def test_draws_are_those_of_eager_code_also_when_recomputed(fused):
    def inner(x):
        return functional.dropout(x.sin(), 0.5) * torch.rand_like(x)

    def function(x):
        return checkpoint(inner, x + torch.randn(32, device=x.device), use_reentrant=False) * x

    def steps(function):
        torch.manual_seed(2**63 + 5)
        results = []
        for _ in range(2):
            x.grad = None
            y = function(x)
            y.backward(gradient)
            results += [y.detach().cpu(), x.grad.cpu()]
        return results, torch.tpu.get_rng_state()

    x, gradient, run = on_device(32).requires_grad_(), on_device(32), compiled_on("tpu", function)
    results, state = steps(run)
    torch.testing.assert_close((results, state), steps(function))
    assert not torch.equal(results[0], results[2])
    x.grad = None
    assert cost_of(lambda: run(x).backward(gradient)).recorded_ops == 2


@pytest.mark.parametrize(
    "make",
    [
        lambda parameters: torch.optim.AdamW(parameters, lr=torch.tensor(0.1)),
        lambda parameters: torch.optim.SGD(parameters, lr=0.1, momentum=0.9),
    ],
    ids=["AdamW", "SGD"],
)
def test_a_compiled_optimizer_step_with_a_schedule(make):
    steps = {}

    def program(device):
        parameters = [nn.Parameter(torch.randn(shape).to(device)) for shape in ((3, 4), (4,))]
        optimizer = make(parameters)
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        step = compiled_on(device, optimizer.step, fullgraph=False)
        for _ in range(5):
            for parameter in parameters:
                parameter.grad = torch.randn(parameter.shape).to(device)
            step()
            schedule.step()
        steps[device] = step, optimizer
        return parameters, [list(each.values()) for each in optimizer.state.values()]

    assert_matches_cpu(program)
    assert_is_one_node(steps["tpu"][0])


def test_a_jax_op_is_part_of_the_node_with_its_gradient():
    import jax

    @torch.tpu.pallas.jax_op("compile_tests::swish")
    def swish(x: jax.Array, slope: float) -> jax.Array:
        return x * jax.nn.sigmoid(slope * x)

    x, gradient = on_device(8).requires_grad_(), on_device(8)
    run = compiled_on("tpu", lambda x: swish(x + 1, 2.0) * 3)
    result = run(x)
    result.backward(gradient)
    reference = x.detach().cpu().requires_grad_()
    expected = (reference + 1) * (2 * (reference + 1)).sigmoid() * 3
    expected.backward(gradient.cpu())
    torch.testing.assert_close((result.cpu(), x.grad.cpu()), (expected, reference.grad))
    cost = deferfuse.stats()
    assert (cost.recorded_ops, cost.launches, cost.fallbacks) == (2, 2, {})
