"""TorchTPU's `torch.tpu.optimizers`, against `torch.optim` on the CPU."""

import copy

import pytest
import torch
from torch.tpu.optimizers import AdamW, Muon, Sgd, SingleTraceTrainer

import deferfuse

SGD = {"lr": 0.1, "momentum": 0.8, "dampening": 0.3, "weight_decay": 0.1, "maximize": True}
PAIRS = {
    "adamw": (
        AdamW(0.01, beta1=0.8, amsgrad=True, use_bfloat16_moments=False),
        lambda weights: torch.optim.AdamW(weights, 0.01, (0.8, 0.999), amsgrad=True),
    ),
    "sgd": (Sgd(**SGD), lambda weights: torch.optim.SGD(weights, **SGD)),
    "muon": (Muon(0.01), lambda weights: torch.optim.Muon(weights, 0.01)),
}


@pytest.mark.parametrize("name", PAIRS)
def test_a_step_is_one_launch_and_is_pytorchs(name):
    ours, theirs = PAIRS[name]
    model, inputs, targets = torch.nn.Linear(6, 4, bias=False), torch.randn(8, 6), torch.randn(8, 4)
    trainer = SingleTraceTrainer(copy.deepcopy(model).to("tpu"), ours)
    batch, reference = (inputs.to("tpu"), targets.to("tpu")), theirs(model.parameters())
    step = trainer.make_compiled_train_step(*batch)
    # Muon's iteration is in bfloat16.
    close = {"atol": 1e-3, "rtol": 0} if name == "muon" else {}
    for _ in range(3):
        deferfuse.reset_stats()
        found = step(*batch)
        (loss := torch.nn.functional.mse_loss(model(inputs), targets)).backward()
        reference.step()
        reference.zero_grad()
        torch.testing.assert_close(found.cpu(), loss, **close)
    stats = deferfuse.stats()
    assert (stats.launches, stats.compiles, stats.fallbacks) == (1, 0, {})
    torch.testing.assert_close(trainer.params["weight"].cpu(), model.weight, **close)
    assert trainer.param_group.opt_steps["weight"].item() == 3


def test_a_step_leaves_its_arguments_alone_and_skips_an_overflow(fused):
    weights, flag = {"w": torch.ones(2, device="tpu")}, torch.zeros((), device="tpu")
    optimizer = AdamW(0.5, 0, found_inf=flag)
    group = optimizer.init_param_group(weights)
    after = optimizer(group, weights)
    assert after.params["w"].tolist() == pytest.approx([0.5, 0.5], 1e-4) and weights[
        "w"
    ].tolist() == [
        1,
        1,
    ]
    assert after.opt_state_m["w"].dtype == torch.bfloat16 and not group.opt_state_m["w"].any()
    flag += 1
    assert optimizer(group, weights).params["w"].tolist() == [1, 1]
    assert optimizer.defaults["lr"] == 0.5
    with pytest.raises(ValueError, match="Invalid learning rate"):
        Sgd(-1)


def test_with_no_optimizer_a_step_leaves_gradients():
    model = torch.nn.Linear(2, 1).to("tpu")
    trainer = SingleTraceTrainer(model, compute_loss_fn=lambda m, args, named: m(**named).sum())
    inputs = {"input": torch.tensor([[1.0, 2.0]], device="tpu")}
    trainer.make_compiled_train_step(inputs)(inputs)
    assert model.weight.grad.tolist() == [[1, 2]]
