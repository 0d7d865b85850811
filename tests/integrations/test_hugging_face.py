"""Loading onto the device with safetensors and transformers, and the Trainer's other options."""

import pytest
import safetensors.torch
import torch

import deferfuse
from tests.support import assert_matches_cpu


@pytest.mark.parametrize("device", ["tpu", "tpu:0", torch.device("tpu"), 0], ids=repr)
def test_safetensors_loads_onto_the_device(fused, tmp_path, device):
    saved = {"matrix": torch.randn(3, 4).bfloat16(), "count": torch.tensor(3)}
    safetensors.torch.save_file(saved, tmp_path / "file")
    loaded = safetensors.torch.load_file(tmp_path / "file", device=device)
    with safetensors.safe_open(tmp_path / "file", "pt", device) as file:
        assert isinstance(file, safetensors.safe_open)
        loaded["rows"], saved["rows"] = file.get_slice("matrix")[1:], saved["matrix"][1:]
    assert {each.device for each in loaded.values()} == {torch.device("tpu:0")}
    torch.testing.assert_close(loaded, saved, check_device=False)


def test_safetensors_refuses_devices_that_do_not_exist(tmp_path):
    safetensors.torch.save_file({"one": torch.ones(1)}, tmp_path / "file")
    with pytest.raises(ValueError, match="tpu:1 does not exist"):
        safetensors.torch.load_file(tmp_path / "file", device="tpu:1")
    with pytest.raises(safetensors.SafetensorError, match="tpus is invalid"):
        safetensors.torch.load_file(tmp_path / "file", device="tpus")
    assert safetensors.torch.load_file(tmp_path / "file")["one"].is_cpu


@pytest.mark.parametrize("placement", ["tpu", "auto", {"": 0}], ids=str)
def test_from_pretrained_with_a_device_map(fused, tmp_path, placement):
    import transformers

    from bench import checkpoints

    name = checkpoints.gpt2(tmp_path, 16, 1)

    def program(device):
        model = transformers.AutoModelForCausalLM.from_pretrained(
            name, device_map="cpu" if device == "cpu" else placement
        )
        assert {each.device.type for each in model.state_dict().values()} == {device}
        assert model.lm_head.weight is model.transformer.wte.weight
        with torch.no_grad():
            return model(torch.randint(100, (2, 5)).to(device)).logits

    assert_matches_cpu(program)


def test_the_trainer_evaluates_every_batch_with_the_same_executables(fused, tmp_path):
    import transformers

    class Model(torch.nn.Linear):
        def forward(self, features, labels):
            logits = super().forward(features)
            return {"loss": torch.nn.functional.cross_entropy(logits, labels), "logits": logits}

    def program(device):
        rows = [{"features": torch.randn(4), "labels": index % 3} for index in range(48)]
        arguments = transformers.TrainingArguments(tmp_path, use_cpu=device == "cpu")
        outcome = transformers.Trainer(Model(4, 3), arguments).predict(rows)
        return torch.tensor(outcome.predictions), torch.tensor(outcome.metrics["test_loss"])

    assert_matches_cpu(program)
    assert (deferfuse.stats().launches, deferfuse.stats().compiles) == (6, 1)


@pytest.mark.long
@pytest.mark.parametrize(
    ("options", "tolerance"),
    [
        ({"gradient_accumulation_steps": 2, "gradient_checkpointing": True}, 1e-4),
        ({"bf16": True, "dataloader_num_workers": 1, "skip_memory_metrics": False}, 2e-2),
        ({"optim": "adafactor", "label_smoothing_factor": 0.1, "auto_find_batch_size": True}, 1e-4),
    ],
    ids=["accumulation", "bf16", "adafactor"],
)
def test_the_trainer_trains_evaluates_and_keeps_the_best(fused, tmp_path, options, tolerance):
    import transformers

    from bench import checkpoints
    from examples.finetune_distilbert import labelled_lines

    name = checkpoints.distilbert(tmp_path / "model", 16, 1)
    lines = labelled_lines(transformers.AutoTokenizer.from_pretrained(name), 8)

    def program(device):
        arguments = transformers.TrainingArguments(
            tmp_path / device,
            use_cpu=device == "cpu",
            num_train_epochs=2,
            eval_strategy="epoch",
            save_strategy="epoch",
            load_best_model_at_end=True,
            **options,
        )
        trainer = transformers.Trainer(
            transformers.AutoModelForSequenceClassification.from_pretrained(name),
            arguments,
            train_dataset=lines[:48],
            eval_dataset=lines[48:72],
            compute_metrics=lambda outcome: {"spread": outcome.predictions.std()},
        )
        loss = trainer.train().training_loss
        assert trainer.model.device.type == device
        return torch.tensor([loss, trainer.predict(lines[72:96]).metrics["test_loss"]])

    assert_matches_cpu(program, rtol=tolerance, atol=0)
