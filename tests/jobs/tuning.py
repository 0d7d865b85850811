"""TRL's trainers, on SmolLM2 in bfloat16 and on made-up texts of many lengths."""

import random
import tempfile
from functools import partial

import datasets
import torch
import transformers
import trl

from tests.jobs.texts import texts

_NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
_BATCH = 4
_SMALL = {
    "num_hidden_layers": 2,
    "hidden_size": 192,
    "intermediate_size": 512,
    "num_attention_heads": 3,
    "num_key_value_heads": 1,
}


def _model(run):
    if run.pretrained:
        return transformers.AutoModelForCausalLM.from_pretrained(_NAME, dtype=torch.bfloat16)
    config = transformers.AutoConfig.from_pretrained(_NAME, **_SMALL)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def _train(run, trainer, config, columns, figure, **arguments):
    class Reporter(transformers.TrainerCallback):
        def on_log(self, args, state, control, logs, **others):
            if figure in logs:
                run.report(logs[figure])

    with tempfile.TemporaryDirectory() as folder:
        settings = config(
            folder,
            max_steps=run.steps,
            per_device_train_batch_size=_BATCH,
            # Random weights in bfloat16 would round a smaller update away.
            learning_rate=2e-5 if run.pretrained else 5e-4,
            bf16=True,
            use_cpu=run.device == "cpu",
            logging_steps=1,
            save_strategy="no",
            disable_tqdm=True,
        )
        made = trainer(
            args=settings,
            train_dataset=datasets.Dataset.from_dict(columns),
            processing_class=transformers.AutoTokenizer.from_pretrained(_NAME),
            callbacks=[Reporter()],
            **arguments,
        )
        made.train()
        assert made.model.device.type == run.device


def sft(run):
    columns = {"text": texts(_BATCH * run.steps, 64, seed=0)}
    _train(run, trl.SFTTrainer, trl.SFTConfig, columns, "loss", model=_model(run))


def dpo(run):
    names = ("prompt", "chosen", "rejected")
    columns = {name: texts(_BATCH * run.steps, 20, seed) for seed, name in enumerate(names)}
    model, reference = _model(run), _model(run)
    reference.load_state_dict(model.state_dict())
    # The loss stays near log 2, whatever the model computes.
    _train(
        run, trl.DPOTrainer, trl.DPOConfig, columns, "grad_norm", model=model, ref_model=reference
    )


def grpo(run):
    model, chance = _model(run), random.Random(0)

    def steer(tokens, scores):
        """The devices' generators differ, so the host makes one token all but certain."""
        end, choices = model.config.eos_token_id, range(1000, 1005)
        favoured = torch.tensor([[chance.choice([end, *choices])] for _ in range(len(tokens))])
        return scores.scatter(1, favoured.to(scores.device), 1e4)

    def reward(completion_ids, **others):
        return [sum(tokens) % 97 / 97 for tokens in completion_ids]

    model.generate = partial(model.generate, logits_processor=[steer])
    config = partial(trl.GRPOConfig, num_generations=2, max_completion_length=12)
    columns = {"prompt": texts(_BATCH * run.steps, 24, seed=0)}
    # The advantages, and so the loss, sum to about zero.
    _train(run, trl.GRPOTrainer, config, columns, "grad_norm", model=model, reward_funcs=reward)
