"""Fine-tuning with FSDP2 through Hugging Face gives the losses of one process on the CPU."""

import json
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import deferfuse
from tests.distributed import ranks
from tests.support import run_python

STEPS = 6


def tiny_llama():
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=50, num_hidden_layers=2, use_cache=False, **sizes)
    return transformers.LlamaForCausalLM(config), torch.randint(50, (4, 12))


def with_the_trainer(folder, resumes=None, **options):
    """Each step has all the rows, in whatever order."""
    import transformers

    model, rows = tiny_llama()
    steps = {"max_steps": STEPS, "save_steps": 3, "logging_steps": 1, "learning_rate": 1e-2}
    arguments = transformers.TrainingArguments(folder, disable_tqdm=True, **steps, **options)
    data = [{"input_ids": row, "labels": row} for row in rows]
    trainer = transformers.Trainer(model, arguments, train_dataset=data)
    trainer.train(resumes)
    trainer.save_model(f"{folder}/final")
    return trainer, [each["loss"] for each in trainer.state.log_history if "loss" in each]


def with_accelerate(folder, **options):
    """It saves halfway, trains on, and then repeats the second half from what it saved."""
    import accelerate

    accelerator, (model, rows) = accelerate.Accelerator(**options), tiny_llama()
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), 1e-2))
    rows = rows.chunk(accelerator.num_processes)[accelerator.process_index].to(accelerator.device)
    losses = []
    for step in range(STEPS):
        if step in (2, 4):
            (accelerator.save_state if step == 2 else accelerator.load_state)(folder)
        accelerator.backward(loss := model(rows, labels=rows).loss)
        accelerator.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(accelerator.reduce(loss.detach(), "mean").item())
    return model, losses


def main(way, folder):
    from accelerate import FullyShardedDataParallelPlugin
    from torch.distributed.tensor import DTensor

    if way == "accelerate":
        plugin = FullyShardedDataParallelPlugin(
            fsdp_version=2, auto_wrap_policy="transformer_based_wrap"
        )
        model, losses = with_accelerate(folder, fsdp_plugin=plugin)
    else:
        options = {"fsdp": True, "fsdp_config": {"version": 2}, "fp16": way == "fp16"}
        trainer, losses = with_the_trainer(folder, per_device_train_batch_size=2, **options)
        model, saved = trainer.model, f"{folder}/checkpoint-3"
        again = with_the_trainer(f"{folder}/again", saved, per_device_train_batch_size=2, **options)
        assert again[1] == pytest.approx(losses, rel=1e-5)
    weight = model.model.layers[0].mlp.up_proj.weight
    assert isinstance(weight, DTensor) and weight.to_local().shape == (24, 32) and weight.is_tpu
    assert not deferfuse.stats().fallbacks
    Path(folder, f"losses{torch.distributed.get_rank()}").write_text(json.dumps(losses))


@pytest.mark.parametrize(
    "way",
    [
        pytest.param("trainer", marks=pytest.mark.smoke),
        pytest.param("fp16", marks=pytest.mark.long),
        pytest.param("accelerate", marks=pytest.mark.long),
    ],
)
def test_two_ranks_save_and_resume(way, tmp_path):
    module = "tests.integrations.test_sharding"
    ended = ranks.torchrun(2, "-m", module, way, tmp_path, TORCH_TPU_DEFER_AND_FUSE=1)
    assert ended.code == 0, ended.output
    alone = "with_accelerate(folder, cpu=True)" if way == "accelerate" else ALONE
    code = f"from {module} import *; folder = sys.argv[1]; print({alone}[1])"
    expected = json.loads(run_python(code, tmp_path / "cpu").output.splitlines()[-1])
    losses = json.loads((tmp_path / "losses0").read_text())
    assert losses == pytest.approx(expected, rel=1e-2 if way == "fp16" else 1e-4)
    if way == "trainer":
        weights = (
            load_file(tmp_path / each / "model.safetensors") for each in ("final", "cpu/final")
        )
        torch.testing.assert_close(*weights, rtol=0, atol=1e-3)


@pytest.mark.long
def test_the_example_loads_its_weights_on_one_rank(tmp_path):
    tiny_llama()[0].save_pretrained(tmp_path)
    script = ranks.ROOT / "examples/distributed/finetune_fsdp.py"
    ended = ranks.torchrun(
        2, script, "--model", tmp_path, "--length=8", "--output", tmp_path / "out"
    )
    assert ended.code == 0 and "FallbackWarning" not in ended.output, ended.output
    before, after = (
        load_file(tmp_path / each / "model.safetensors") for each in (".", "out/checkpoint-2")
    )
    torch.testing.assert_close(after, before, rtol=0, atol=2e-4)  # two steps of 5e-5
    assert not torch.equal(after["lm_head.weight"], before["lm_head.weight"])


ALONE = "with_the_trainer(folder, use_cpu=True, per_device_train_batch_size=4)"


@pytest.mark.smoke
def test_float16_on_one_device(tmp_path):
    code = """
        from tests.integrations.test_sharding import *
        trainer, losses = with_the_trainer(sys.argv[1], fp16=True)
        assert trainer.accelerator.scaler.get_scale() > 1 and trainer.model.device.type == "tpu"
        assert trainer.accelerator.mixed_precision == "fp16" and not deferfuse.stats().fallbacks
        assert losses == pytest.approx(with_the_trainer(sys.argv[1], use_cpu=True)[1], rel=1e-2)
    """
    run_python(code, tmp_path, TORCH_TPU_DEFER_AND_FUSE=1)


if __name__ == "__main__":
    main(*sys.argv[1:])
