"""Whole programs, as users write them: library models, in the usual loop, with no step markers."""

import random
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from itertools import cycle
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from bench.setting import BATCHES, Setting, Step, Workload

Batch = dict[str, torch.Tensor]
Task = tuple[nn.Module, list[Batch]]

_VOCABULARY = 1024
_NEW_TOKENS = 16


def training(
    make_task: Callable[[], Task], rate: float = 3e-4, autocast: bool = False
) -> Callable[[Setting], Step]:
    """AdamW with clipping and a schedule. The model gives its loss, which each step reads."""

    def make(setting: Setting) -> Step:
        model, batches = make_task()
        forward, stream = setting.wrap(model.to(setting.device).train()), cycle(batches)
        optimizer = torch.optim.AdamW(model.parameters(), rate, fused=setting.fused_optimizer)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 100_000)
        narrow = (
            partial(torch.autocast, setting.device, torch.bfloat16) if autocast else nullcontext
        )

        def step() -> torch.Tensor:
            batch = {name: each.to(setting.device) for name, each in next(stream).items()}
            setting.lap("upload")
            with narrow():
                loss = forward(**batch)["loss"]
            setting.lap("forward")
            loss.backward()
            setting.lap("backward")
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
            setting.mark_step()
            setting.lap("update")
            return torch.tensor(loss.item())

        return step

    return make


def _llama(layers: int, width: int) -> Any:
    from transformers import LlamaConfig, LlamaForCausalLM

    heads = max(2, width // 64)
    return LlamaForCausalLM(
        LlamaConfig(
            vocab_size=min(_VOCABULARY, 8 * width),
            hidden_size=width,
            intermediate_size=3 * width,
            num_hidden_layers=layers,
            num_attention_heads=heads,
            num_key_value_heads=heads // 2,
        )
    )


def llama_task(
    layers: int, width: int, size: tuple[int, int], dtype: torch.dtype = torch.float32
) -> Task:
    model = _llama(layers, width).to(dtype)
    model.config.use_cache = False
    tokens = [torch.randint(model.config.vocab_size, size) for _ in range(BATCHES)]
    return model, [{"input_ids": each, "labels": each} for each in tokens]


def _images(size: int) -> list[Batch]:
    return [
        {"pixel_values": torch.randn(8, 3, size, size), "labels": torch.randint(10, (8,))}
        for _ in range(BATCHES)
    ]


def vit_task() -> Task:
    from transformers import ViTConfig, ViTForImageClassification

    sizes = {"hidden_size": 192, "num_attention_heads": 3, "intermediate_size": 768}
    config = ViTConfig(**sizes, num_hidden_layers=4, image_size=64, patch_size=8, num_labels=10)
    return ViTForImageClassification(config), _images(64)


def convnext_task() -> Task:
    from transformers import ConvNextConfig, ConvNextForImageClassification

    config = ConvNextConfig(hidden_sizes=[32, 64, 128, 256], depths=[2, 2, 2, 2], num_labels=10)
    return ConvNextForImageClassification(config), _images(64)


class WordModel(nn.Module):
    def __init__(self, width: int = 256) -> None:
        super().__init__()
        self.embedding = nn.Embedding(_VOCABULARY, width)
        self.layers = nn.LSTM(width, width, 2, batch_first=True)
        self.head = nn.Linear(width, _VOCABULARY)

    def forward(self, tokens: torch.Tensor) -> Batch:
        scores = self.head(self.layers(self.embedding(tokens[:, :-1]))[0])
        return {"loss": functional.cross_entropy(scores.flatten(0, 1), tokens[:, 1:].flatten())}


def lstm_task() -> Task:
    return WordModel(), [{"tokens": torch.randint(_VOCABULARY, (16, 49))} for _ in range(BATCHES)]


class Policy(nn.Module):
    """Its loss is PPO's clipped objective, with a bonus for entropy."""

    def __init__(self, width: int = 64) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(16, width), nn.Tanh(), nn.Linear(width, width), nn.Tanh(), nn.Linear(width, 4)
        )

    def forward(
        self, states: torch.Tensor, actions: torch.Tensor, before: torch.Tensor, gains: torch.Tensor
    ) -> Batch:
        choice = torch.distributions.Categorical(logits=self.layers(states))
        ratio = (choice.log_prob(actions) - before).exp()
        worth = torch.minimum(ratio * gains, ratio.clamp(0.8, 1.2) * gains)
        return {"loss": -worth.mean() - 0.01 * choice.entropy().mean()}


def policy_task() -> Task:
    def batch(size: int = 256) -> Batch:
        states, actions = torch.randn(size, 16), torch.randint(4, (size,))
        before, gains = torch.full((size,), 0.25).log(), torch.randn(size) + actions
        return {"states": states, "actions": actions, "before": before, "gains": gains}

    return Policy(), [batch() for _ in range(BATCHES)]


def inference(setting: Setting, forward: Callable[..., Any], batch: Batch) -> Step:
    @torch.no_grad()
    def step() -> torch.Tensor:
        sent = {name: each.to(setting.device) for name, each in batch.items()}
        setting.lap("upload")
        logits = forward(**sent).logits
        setting.lap("forward")
        return logits.cpu()

    return step


def encoder_inference(setting: Setting) -> Step:
    from transformers import BertConfig, BertForSequenceClassification

    sizes = {"hidden_size": 256, "num_attention_heads": 4, "intermediate_size": 1024}
    model = BertForSequenceClassification(BertConfig(**sizes, num_hidden_layers=4)).eval()
    forward = setting.wrap(model.to(setting.device))
    tokens, mask = (
        torch.randint(30000, (8, 128)),
        torch.arange(128) < torch.randint(64, 128, (8, 1)),
    )
    return inference(setting, forward, {"input_ids": tokens, "attention_mask": mask.long()})


def generation(setting: Setting) -> Step:
    """Each prompt has another length, of the 48 that there are. Half of them are the warm-up."""
    model = _llama(6, 256).eval().to(setting.device)
    model.forward = setting.wrap(model.forward)
    lengths = random.Random(0).sample(range(8, 56), 48)
    prompts = cycle([torch.randint(3, _VOCABULARY, (1, length)) for length in lengths])
    options = {"min_new_tokens": _NEW_TOKENS, "max_new_tokens": _NEW_TOKENS, "pad_token_id": 0}

    def step() -> torch.Tensor:
        prompt = next(prompts).to(setting.device)
        tokens = model.generate(prompt, attention_mask=torch.ones_like(prompt), **options)
        return tokens[0, -_NEW_TOKENS:].cpu()

    return step


def _trained(title: str, make_task: Callable[[], Task], tolerance: float = 1e-3) -> Workload:
    return Workload(title, training(make_task), trains=True, evolves=True, tolerance=tolerance)


PROGRAMS = {
    "deep": _trained("Llama, 12 layers of width 16", partial(llama_task, 12, 16, (2, 16))),
    "llama": _trained("Llama, width 256", partial(llama_task, 4, 256, (8, 64))),
    "bfloat16": _trained(
        "Llama, width 256, bfloat16", partial(llama_task, 4, 256, (8, 64), torch.bfloat16), 1e-2
    ),
    "vit": _trained("ViT", vit_task),
    "convnext": _trained("ConvNeXt", convnext_task),
    "lstm": _trained("LSTM", lstm_task),
    "policy": _trained("Policy network", policy_task),
    "encoder": Workload("Encoder inference", encoder_inference),
    "generate": Workload("generate, new prompt lengths", generation, warm_up=24),
}
# On a processor without instructions for it, native eager is so slow that it would carry a mean.
WITHOUT_BFLOAT16 = [name for name in PROGRAMS if name != "bfloat16"]
