"""Under torchrun, each library's two processes train as one does on all the data."""

import sys

import pytest
import torch

import deferfuse
from tests.distributed import ranks


class Model(torch.nn.Linear):
    def forward(self, features):
        return {"loss": super().forward(features).square().mean()}


def descend(model):
    return torch.optim.SGD(model.parameters(), lr=0.1)


def with_the_trainer(model, rows, folder):
    import transformers

    arguments = transformers.TrainingArguments(
        folder, num_train_epochs=3, max_grad_norm=0, lr_scheduler_type="constant"
    )
    data = [{"features": row} for row in rows]
    transformers.Trainer(model, arguments, None, data, optimizers=(descend(model), None)).train()


def with_lightning(model, rows, folder):
    import lightning

    class Module(lightning.LightningModule):
        def training_step(self, batch):
            loss = self.model(batch)["loss"]
            self.log("loss", loss, on_epoch=True, sync_dist=True)
            return loss

        def configure_optimizers(self):
            return descend(self)

    module = Module()
    module.model = model
    trainer = lightning.Trainer(accelerator="tpu", devices=2, max_epochs=3, default_root_dir=folder)
    trainer.fit(module, torch.utils.data.DataLoader(rows, 8))


def main(folder):
    for train in (with_the_trainer, with_lightning):
        torch.manual_seed(0)
        model, expected, rows = Model(4, 2), Model(4, 2), torch.randn(16, 4)
        expected.load_state_dict(model.state_dict())
        for _ in range(3):
            expected.zero_grad()
            expected(rows)["loss"].backward()
            descend(expected).step()
        deferfuse.reset_stats()
        train(model, rows, folder)
        torch.testing.assert_close(model.state_dict(), expected.state_dict(), check_device=False)
        assert deferfuse.stats().launches and not deferfuse.stats().fallbacks
        assert torch.distributed.get_backend() == "tpu_dist"
        print(train.__name__, "matches", flush=True)


@pytest.mark.long
def test_two_processes_train_as_one(tmp_path):
    module = "tests.integrations.test_processes"
    outcome = ranks.torchrun(2, "-m", module, tmp_path, TORCH_TPU_DEFER_AND_FUSE=1)
    assert outcome.code == 0 and outcome.output.count("matches") == 4, outcome.output


if __name__ == "__main__":
    main(sys.argv[1])
