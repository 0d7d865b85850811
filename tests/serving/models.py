"""Tiny random models, and what Hugging Face makes of a prompt on the CPU."""

import random
from functools import cache

import torch
import transformers

from bench import servers

_TINY = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "head_dim": 16,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "initializer_range": 0.2,
}
KINDS = {
    "llama": {},
    "qwen3": {},
    "gemma2": {
        "sliding_window": 12,
        "attn_logit_softcapping": 2.0,
        "query_pre_attn_scalar": 16,
        "hidden_act": "gelu_pytorch_tanh",
    },
    "gemma3_text": {"sliding_window": 12, "layer_types": ["sliding_attention", "full_attention"]},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
}

REFERENCES = {}  # by folder, for what Hugging Face does not load as it is


def tiny(kind, folder, **sizes):
    """Saves it with SmolLM2's tokenizer, and gives its path."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        servers.folder_of(servers.MODELS["smol"])
    )
    config = transformers.AutoConfig.for_model(
        kind, vocab_size=len(tokenizer), **_TINY | KINDS[kind] | sizes
    )
    torch.manual_seed(0)
    for part in (tokenizer, transformers.AutoModelForCausalLM.from_config(config)):
        part.save_pretrained(folder)
    return str(folder)


@cache
def reference(model):
    if model in REFERENCES:
        return REFERENCES[model]
    load = transformers.AutoModelForCausalLM.from_pretrained
    return load(model, dtype=torch.float32, attn_implementation="eager")


def greedy(model, prompt, count, **options):
    settings = {"do_sample": False, "eos_token_id": -1, "pad_token_id": 0, **options}
    tokens = torch.tensor([prompt])
    made = reference(model).generate(
        input_ids=tokens, attention_mask=torch.ones_like(tokens), max_new_tokens=count, **settings
    )
    return made[0, len(prompt) :].tolist()


def mixed_requests(count=16):
    """Prompts, of which some share a start, and how many tokens to make for each."""
    draws = random.Random(0)
    shared = [draws.randrange(100, 5000) for _ in range(40)]
    own = ([draws.randrange(100, 5000) for _ in range(draws.randint(1, 50))] for _ in range(count))
    return [(shared * (at % 3 == 0) + each, draws.randint(2, 20)) for at, each in enumerate(own)]


def scores(model, prompt):
    logits = reference(model)(torch.tensor([prompt])).logits[0, :-1]
    return logits.log_softmax(1)[range(len(logits)), prompt[1:]].tolist()
