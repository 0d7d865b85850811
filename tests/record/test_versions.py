"""A write advances a tensor's version exactly where it does on the CPU.

For most ops the dispatcher sees to that, and the OpInfo sweep compares them. These are the others.
"""

import contextlib
import warnings
from functools import cache

import pytest
import torch

import deferfuse
from deferfuse.ops import schemas
from deferfuse.record.operators import tensors_in

_NUMBERS = {"float": 0.5, "bool": False, "int": 0, "number": 2.0, "List[number]": [2.0, 3.0]}
_NUMBERS |= {"List[int]": [1, 1]}


@cache
def writers():
    names = (name for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::"))
    unseen = (
        name
        for name in names
        if not torch._C._dispatch_has_kernel_for_dispatch_key(name, "ADInplaceOrView")
    )
    ops = map(schemas.find_op, sorted(unseen))
    return [op for op in ops if op._schema.is_mutable and not schemas.is_composite(op)]


def arguments_of(op, device):
    def make(name, kind):
        if kind == "List[Tensor]":
            shape = () if name == "state_steps" else (1, 2) if "split" in op.name() else (2,)
            count = 0 if name == "max_exp_avg_sqs" else 2
            return [torch.ones(shape).to(device) for _ in range(count)]
        if name == "scalars" and kind == "Tensor":
            return torch.ones(2)
        if kind == "Tensor":
            return torch.ones((2, 2) if name == "self" else ()).to(device)
        return _NUMBERS[kind]

    given = (each for each in op._schema.arguments if not each.has_default_value())
    return {each.name: make(each.name, str(each.type)) for each in given}


def outcome(op, device, scope=contextlib.nullcontext, are_inference_tensors=False):
    with torch.inference_mode(are_inference_tensors):
        arguments = arguments_of(op, device)
    with scope():
        try:
            op(**arguments)
        except (RuntimeError, IndexError) as error:
            return "refused" if "inference tensor" in str(error) else None
    tensors = tensors_in([*arguments.values()])
    return "ran" if are_inference_tensors else [each._version > 0 for each in tensors]


@pytest.mark.parametrize("are_inference_tensors", [False, True])
@pytest.mark.parametrize("in_block", [False, True])
def test_ops_that_the_dispatcher_does_not_count(fused, in_block, are_inference_tensors):
    way = ("cpu", deferfuse.defer_and_fuse) if in_block else ("tpu", contextlib.nullcontext)
    compared, differing = 0, {}
    # Each block is a compile.
    for op in writers()[:: 9 if in_block else 1]:
        with contextlib.suppress(KeyError), warnings.catch_warnings(action="ignore"):
            if expected := outcome(op, "cpu", are_inference_tensors=are_inference_tensors):
                compared += 1
                if (actual := outcome(op, *way, are_inference_tensors)) != expected:
                    differing[op.name()] = actual, expected
    assert not differing and compared > (10 if in_block else 140)


def view_of_a_foreach_write(device, wrap=lambda function: function):
    leaf = torch.ones(3, device=device, requires_grad=True)
    hidden = leaf * 1
    part = hidden[:2]
    wrap(lambda each: torch._foreach_mul_([each], 3.0))(hidden)
    part.sum().backward()
    return leaf.grad.tolist()


def test_a_views_gradient_follows_a_foreach_write(mode):
    assert view_of_a_foreach_write("tpu") == [3, 3, 0]


def test_it_does_in_a_block_and_in_a_compiled_graph():
    with deferfuse.defer_and_fuse():
        assert view_of_a_foreach_write("cpu") == [3, 3, 0]
    assert view_of_a_foreach_write("tpu", torch.compile(backend="tpu")) == [3, 3, 0]


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.Adam])
@pytest.mark.parametrize("device", ["tpu", "cpu"])
def test_a_backward_pass_through_weights_that_have_changed_raises(kind, device):
    with deferfuse.defer_and_fuse():
        critic = torch.nn.Linear(3, 2).to(device)
        score = critic(torch.ones(3, device=device, requires_grad=True)).sum()
        score.backward(retain_graph=True)
        kind(critic.parameters(), 0.5).step()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            score.backward()


def test_a_replayed_backward_pass_counts_its_sums_into_gradients(fused):
    weight, versions = torch.ones(3, device="tpu", requires_grad=True), []
    for _ in range(6):
        (weight * weight).sum().backward()
        versions.append(weight.grad._version)
        torch.tpu.synchronize()
    assert deferfuse.stats().replays and versions == sorted(set(versions))
