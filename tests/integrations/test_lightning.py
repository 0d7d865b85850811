"""What Lightning's Trainer and Fabric make of `accelerator="tpu"`."""

import importlib
import pickle

import pytest
import torch

from tests.support import assert_matches_cpu, run_python

DEVICE = torch.device("tpu:0")
QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}


@pytest.fixture
def lightning():
    return importlib.import_module("lightning")


@pytest.mark.parametrize("package", ["lightning.pytorch", "pytorch_lightning"])
def test_the_trainer_chooses_the_device(package):
    make = importlib.import_module(package).Trainer
    for options in ({}, {"accelerator": "tpu"}, {"accelerator": "tpu", "devices": [0]}):
        assert make(**options, **QUIET).strategy.root_device == DEVICE
    for options in ({"accelerator": "cpu"}, {"strategy": "ddp_spawn", "devices": 2}):
        assert make(**options, **QUIET).accelerator.name() == "cpu"
    trainer = make(accelerator="tpu", precision="16-mixed", **QUIET)
    assert trainer.precision_plugin.device == trainer.precision_plugin.scaler._device == "tpu"
    assert type(pickle.loads(pickle.dumps(trainer.accelerator))) is type(trainer.accelerator)


@pytest.mark.parametrize("devices", [[1], "1,2", 1.5, "many"], ids=str)
def test_devices_must_be_a_count(lightning, devices):
    with pytest.raises(ValueError, match="`devices` must be a count"):
        lightning.Trainer(accelerator="tpu", devices=devices)


def test_fabric_with_mixed_precision(fused, lightning, tmp_path):
    def program(device):
        fabric = lightning.Fabric(accelerator=device, precision="bf16-mixed")
        model, dtypes = torch.nn.Linear(4, 2), []
        model.register_forward_hook(lambda *call: dtypes.append(call[-1].dtype))
        model, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters(), lr=0.1))
        fabric.backward(model(fabric.to_device(torch.randn(3, 4))).square().mean())
        optimizer.step()
        fabric.save(tmp_path / device, {"model": model})
        assert (model.weight.device.type, dtypes) == (device, [torch.bfloat16])
        return fabric.load(tmp_path / device)["model"]

    assert_matches_cpu(program, rtol=2e-2, atol=1e-3)


@pytest.mark.long
@pytest.mark.parametrize("precision", ["32-true", "16-mixed", "bf16-true"])
def test_a_run_resumes_tests_and_loads(fused, lightning, tmp_path, precision):
    from examples.train_lightning import Classifier, stripes

    def train(epochs, checkpoint=None):
        torch.manual_seed(0)
        loader, model = torch.utils.data.DataLoader(stripes(12, 8), 4), Classifier(4)
        trainer = lightning.Trainer(
            accelerator="tpu",
            max_epochs=epochs,
            precision=precision,
            default_root_dir=tmp_path,
            callbacks=[lightning.pytorch.callbacks.DeviceStatsMonitor()],
            log_every_n_steps=1,
        )
        trainer.fit(model, loader, loader, ckpt_path=checkpoint)
        assert trainer.validate(model, loader)[0]["accuracy"] >= 0
        return trainer.checkpoint_callback.best_model_path

    whole, resumed = train(2), train(2, train(1))
    torch.testing.assert_close(
        *(Classifier.load_from_checkpoint(each).state_dict() for each in (resumed, whole))
    )


TWO_PROCESSES = """
import sys, lightning, torch, deferfuse

class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 2)

    def training_step(self, batch):
        loss = self.layer(batch).square().mean()
        self.log("loss", loss, on_epoch=True, sync_dist=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)

torch.manual_seed(0)
model, rows = Model(), torch.randn(16, 4)
expected = Model()
expected.load_state_dict(model.state_dict())
optimizer = expected.configure_optimizers()
for _ in range(3):
    optimizer.zero_grad()
    expected.layer(rows).square().mean().backward()
    optimizer.step()

trainer = lightning.Trainer(devices=2, max_epochs=3, default_root_dir=sys.argv[1])
trainer.fit(model, torch.utils.data.DataLoader(rows, 8))
torch.testing.assert_close(model.state_dict(), expected.state_dict())
assert trainer.world_size == 2 and deferfuse.stats().launches and not deferfuse.stats().fallbacks
"""


@pytest.mark.long
def test_two_processes_train_as_one_does_on_all_the_data(tmp_path):
    (tmp_path / "train.py").write_text(TWO_PROCESSES)
    # Lightning starts the other process by running the script's file again.
    code = "import os, sys; os.execv(sys.executable, [sys.executable, *sys.argv[1:]])"
    run_python(code, tmp_path / "train.py", tmp_path, TORCH_TPU_DEFER_AND_FUSE=1)
