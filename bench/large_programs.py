"""Whole programs at the sizes that an accelerator is used for. Their weights are random."""

import random
from collections.abc import Callable
from functools import partial
from itertools import cycle
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

from bench import programs
from bench.programs import Batch, Task
from bench.setting import BATCHES, Setting, Step, Workload

_NEW_TOKENS, _STENCIL_STEPS = 32, 20
_QWEN = {
    "hidden_size": 896,
    "intermediate_size": 4864,
    "num_hidden_layers": 24,
    "num_attention_heads": 14,
    "num_key_value_heads": 2,
    "tie_word_embeddings": True,
}
_LLAMA = {
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "tie_word_embeddings": True,
    "vocab_size": 49152,
}
_LLAMA_1B = {
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "tie_word_embeddings": True,
    "vocab_size": 128256,
    "dtype": torch.bfloat16,
}
_EXPERTS = {
    "hidden_size": 1024,
    "moe_intermediate_size": 768,
    "num_hidden_layers": 4,
    "num_attention_heads": 16,
    "num_experts": 64,
    "vocab_size": 32000,
}


def _model(task: str, kind: str, **sizes: Any) -> Any:
    import transformers

    config = transformers.AutoConfig.for_model(kind, use_cache=False, **sizes)
    return getattr(transformers, f"AutoModelFor{task}").from_config(config)


def _language_task(kind: str, rows: int, lengths: list[int], **sizes: Any) -> Task:
    model = _model("CausalLM", kind, **sizes)
    tokens = [torch.randint(model.config.vocab_size, (rows, each)) for each in lengths]
    return model, [{"input_ids": each, "labels": each} for each in tokens]


def _lora_task() -> Task:
    from peft import LoraConfig, get_peft_model

    model, batches = _language_task("qwen2", 2, [512] * BATCHES, **_QWEN)
    return get_peft_model(model, LoraConfig(task_type="CAUSAL_LM")), batches


def _masked(rows: int, length: int) -> Batch:
    mask = torch.arange(length) < torch.randint(length // 2, length + 1, (rows, 1))
    return {"input_ids": torch.randint(30000, (rows, length)), "attention_mask": mask.long()}


def _bert_task() -> Task:
    batches = [_masked(32, 256) | {"labels": torch.randint(2, (32,))} for _ in range(BATCHES)]
    return _model("SequenceClassification", "bert"), batches


def _image_task(kind: str, count: int) -> Task:
    return _model("ImageClassification", kind, num_labels=1000), [
        {"pixel_values": torch.randn(count, 3, 224, 224), "labels": torch.randint(1000, (count,))}
        for _ in range(BATCHES)
    ]


def _lstm_task() -> Task:
    batches = [{"tokens": torch.randint(1024, (64, 129))} for _ in range(BATCHES)]
    return programs.WordModel(512), batches


def _roberta(setting: Setting) -> Step:
    model = _model("SequenceClassification", "roberta", dtype=torch.bfloat16).eval()
    forward = setting.wrap(model.to(setting.device))
    return programs.inference(setting, forward, _masked(32, 256))


def _generation(setting: Setting) -> Step:
    model = _model("CausalLM", "qwen2", dtype=torch.bfloat16, **_QWEN).eval().to(setting.device)
    prompts = cycle([torch.randint(3, 30000, (1, 64)) for _ in range(BATCHES)])
    options = {"min_new_tokens": _NEW_TOKENS, "max_new_tokens": _NEW_TOKENS}
    # It reads each token, as the test for the end of a text does, whose answer a simulation lacks.
    options |= {"pad_token_id": 0, "streamer": SimpleNamespace(put=len, end=lambda: None)}
    if (compiled := setting.wrap(forward := model.forward)) is not forward:
        model.forward = compiled
        options |= {"cache_implementation": "static", "disable_compile": True}

    def step() -> torch.Tensor:
        prompt = next(prompts).to(setting.device)
        mask = torch.ones_like(prompt)
        tokens = model.generate(prompt, attention_mask=mask, use_cache=True, **options)
        setting.lap("forward")
        return tokens.cpu()

    return step


def _stencil(setting: Setting) -> Step:
    grid = [torch.rand(2048, 2048).to(setting.device)]

    @setting.wrap
    def advance(grid: torch.Tensor) -> torch.Tensor:
        for _ in range(_STENCIL_STEPS):
            around = grid[:-2, 1:-1] + grid[2:, 1:-1] + grid[1:-1, :-2] + grid[1:-1, 2:]
            grid = nn.functional.pad(grid[1:-1, 1:-1] * 0.2 + around * 0.2, (1, 1, 1, 1))
        return grid

    def step() -> torch.Tensor:
        grid[0] = advance(grid[0]).clone()
        setting.lap("forward")
        return grid[0].sum().cpu()

    return step


def _trained(
    title: str, make_task: Callable[[], Task], autocast: bool = True, **more: Any
) -> Workload:
    make = programs.training(make_task, autocast=autocast)
    return Workload(
        title, make, trains=True, needs_gpu=True, **{"tolerance": 5e-2, "warm_up": 8, **more}
    )


def _language(title: str, kind: str, size: tuple[int, int], **sizes: Any) -> Workload:
    task = partial(_language_task, kind, size[0], [size[1]] * BATCHES, **sizes)
    return _trained(title, task, autocast="dtype" not in sizes)


_LENGTHS = random.Random(0).choices(range(256, 1024), k=48)
ELEVEN = {
    "gpt2-124m": _language(
        "GPT-2, 8 x 1,024", "gpt2", (8, 1024), attn_pdrop=0, resid_pdrop=0, embd_pdrop=0
    ),
    "llama-135m": _language("Llama of 135M, 4 x 1,024", "llama", (4, 1024), **_LLAMA),
    "lora": _trained("LoRA on Qwen2 0.5B, 2 x 512", _lora_task),
    "bert-base": _trained("BERT with dropout, 32 x 256", _bert_task, tolerance=0.5),
    "vit-base": _trained("ViT-B/16, 32 images", partial(_image_task, "vit", 32)),
    "resnet-50": _trained(
        "ResNet-50, 64 images", partial(_image_task, "resnet", 64), tolerance=0.2
    ),
    "lstm-512": _trained("LSTM, 2 x 512, 64 x 128", _lstm_task, autocast=False),
    "small-policy": _trained("A policy network", programs.policy_task, autocast=False),
    "roberta": Workload("RoBERTa inference", _roberta, needs_gpu=True, tolerance=0.1, warm_up=8),
    "qwen-generate": Workload(
        "generate, Qwen2 0.5B", _generation, needs_gpu=True, tolerance=1.0, warm_up=3
    ),
    "large-stencil": Workload("20 steps of a stencil", _stencil, needs_gpu=True, warm_up=8),
}
LARGE_PROGRAMS = ELEVEN | {
    "llama-1b": _language("Llama of 1B, 2 x 2,048", "llama", (2, 2048), **_LLAMA_1B),
    "experts": _language("Qwen3-MoE, 64 experts", "qwen3_moe", (2, 1024), **_EXPERTS),
    "padded": _trained(
        "Llama, batches of varying length",
        partial(_language_task, "llama", 4, _LENGTHS, **_LLAMA | {"num_hidden_layers": 12}),
        warm_up=len(_LENGTHS),
    ),
}
