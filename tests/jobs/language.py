"""Small language models from transformers."""

import random

import torch
import transformers

from tests.jobs.training import train

_SIZES = {"vocab_size": 2000, "hidden_size": 256, "num_attention_heads": 4}


def generate(run):
    """A new prompt length each time."""
    config = transformers.LlamaConfig(num_hidden_layers=6, intermediate_size=688, **_SIZES)
    model = transformers.LlamaForCausalLM(config).to(run.device).eval()
    options = {"max_new_tokens": 16, "min_new_tokens": 16, "do_sample": False, "pad_token_id": 0}
    for length in random.Random(0).sample(range(4, 4 + 2 * run.steps), run.steps):
        prompt = torch.randint(3, config.vocab_size, (1, length)).to(run.device)
        tokens = model.generate(prompt, attention_mask=torch.ones_like(prompt), **options)
        run.report(sum(tokens[0, length:].tolist()))


def experts(run):
    """Qwen3-MoE at fixed shapes. Only the number of tokens that each expert gets varies."""
    config = transformers.Qwen3MoeConfig(
        num_hidden_layers=2,
        num_key_value_heads=2,
        num_experts=8,
        num_experts_per_tok=2,
        moe_intermediate_size=128,
        **_SIZES,
    )
    model = transformers.Qwen3MoeForCausalLM(config)

    def loss_of_a_batch():
        tokens = torch.randint(100, (4, 32)).to(run.device)
        return model(tokens, labels=tokens).loss

    train(run, model, loss_of_a_batch, 1e-2)


def _batch_of_texts(chance, rows, longest):
    """Padded to its longest row, as a tokenizer pads it."""
    lengths = torch.tensor([chance.randint(8, longest) for _ in range(rows)])
    mask = torch.arange(lengths.max()) < lengths[:, None]
    tokens = torch.randint(3, _SIZES["vocab_size"], mask.shape) * mask
    return {"input_ids": tokens, "attention_mask": mask.long()}


def padded_batches(run):
    """BERT is fine-tuned on batches whose lengths vary."""
    no_dropout = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    config = transformers.BertConfig(
        num_hidden_layers=4, intermediate_size=1024, **no_dropout, **_SIZES
    )
    model, chance = transformers.BertForSequenceClassification(config), random.Random(0)

    def loss_of_a_batch():
        batch = _batch_of_texts(chance, 8, 160) | {"labels": torch.randint(2, (8,))}
        return model(**{name: each.to(run.device) for name, each in batch.items()}).loss

    train(run, model, loss_of_a_batch, 1e-3)


def t5(run):
    """An evaluation that generates from each batch."""
    sizes = {"d_model": 256, "d_kv": 64, "d_ff": 1024, "num_layers": 3, "num_heads": 4}
    config = transformers.T5Config(
        vocab_size=_SIZES["vocab_size"], decoder_start_token_id=0, **sizes
    )
    model = transformers.T5ForConditionalGeneration(config).to(run.device).eval()
    chance = random.Random(0)
    for _ in range(run.steps):
        batch = {name: each.to(run.device) for name, each in _batch_of_texts(chance, 4, 48).items()}
        run.report(model.generate(**batch, max_new_tokens=12, min_new_tokens=12).sum().item())


def whisper(run):
    """Transcribing with three beams, to another count of tokens each time."""
    name, chance = "openai/whisper-tiny", random.Random(0)
    config = transformers.AutoConfig.from_pretrained(
        name, encoder_layers=2, decoder_layers=2, max_source_positions=100
    )
    model = transformers.WhisperForConditionalGeneration(config).to(run.device).eval()
    for _ in range(run.steps):
        features = torch.randn(2, config.num_mel_bins, 200).to(run.device)
        tokens = model.generate(features, num_beams=3, max_new_tokens=chance.randint(4, 12))
        run.report(tokens.sum().item())
