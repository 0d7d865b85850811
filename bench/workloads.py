"""Microbenchmarks, each of one kind of work, and the table of all workloads."""

from collections.abc import Callable
from itertools import cycle
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from bench import models
from bench.large_programs import LARGE_PROGRAMS
from bench.programs import PROGRAMS
from bench.setting import BATCHES, Setting, Step, Workload
from examples.train_gpt import GPT, Shape

TINY_OPS = 1000
CHAIN_LENGTH = 2**22
STENCIL_STEPS = 100
DECODED_TOKENS = 32
DECODER = {"layers": 4, "width": 256, "heads": 4, "vocabulary": 1024}
SMALL_GPT = Shape()
GPT2 = Shape(layers=12, width=768, heads=12, length=512, batch=8, vocabulary=50257)


def tiny_input() -> torch.Tensor:
    """Near 1, so that the chain never settles and its last round still shows."""
    return 1 - torch.rand(4, 4) / 1000


def tiny_chain(setting: Setting) -> Step:
    x = tiny_input().to(setting.device)

    @setting.wrap
    def chain(y: torch.Tensor) -> torch.Tensor:
        for _ in range(TINY_OPS // 2):
            y = y * x + x
        return y

    return lambda: chain(x)


def thirteen_ops(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    z = (x * 1.5 + y) * (x - 0.25)
    z = abs(z - y * 0.5) / (x + 2.0)
    return (z * z + x) * 0.75 - y


def large_chain(setting: Setting) -> Step:
    x, y = (torch.rand(CHAIN_LENGTH).to(setting.device) for _ in range(2))
    chain = setting.wrap(thirteen_ops)
    return lambda: chain(x, y)


def norm_and_softmax(setting: Setting) -> Step:
    inputs = torch.randn(4096, 512), torch.rand(512), torch.rand(512)
    x, weight, bias = (each.to(setting.device) for each in inputs)
    function = setting.wrap(
        lambda x: (functional.layer_norm(x, (512,), weight, bias) * 0.5).softmax(-1)
    )
    return lambda: function(x)


def optimizer_step(setting: Setting) -> Step:
    parameters = []
    for value, gradient in [(torch.randn(256, 256), torch.randn(256, 256)) for _ in range(48)]:
        parameters.append(nn.Parameter(value.to(setting.device)))
        parameters[-1].grad = gradient.to(setting.device)
    optimizer = torch.optim.AdamW(parameters, fused=setting.fused_optimizer)
    update = setting.wrap(optimizer.step)

    def step() -> torch.Tensor:
        update()
        setting.mark_step()
        return parameters[-1].detach()

    return step


Task = tuple[nn.Module, list[tuple[torch.Tensor, torch.Tensor]]]


def mlp_task() -> Task:
    model = models.mlp(256)
    return model, [(torch.randn(64, 256), torch.randint(10, (64,))) for _ in range(BATCHES)]


def gpt_task(shape: Shape = SMALL_GPT) -> Task:
    tokens = torch.randint(shape.vocabulary, (BATCHES, 2, shape.batch, shape.length))
    return GPT(shape), [(inputs.clone(), labels.clone()) for inputs, labels in tokens]


def gpt2_task() -> Task:
    model, batches = gpt_task(GPT2)
    return model.bfloat16(), batches


def resnet_task() -> Task:
    model = models.resnet()
    return model, [(torch.randn(8, 3, 64, 64), torch.randint(10, (8,))) for _ in range(BATCHES)]


def training(make_task: Callable[[], Task]) -> Callable[[Setting], Step]:
    def make(setting: Setting) -> Step:
        model, batches = make_task()
        forward, stream = setting.wrap(model.to(setting.device)), cycle(batches)
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=setting.fused_optimizer)

        def step() -> torch.Tensor:
            inputs, labels = (each.to(setting.device) for each in next(stream))
            loss = functional.cross_entropy(forward(inputs).flatten(0, -2), labels.flatten())
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            setting.mark_step()
            return loss.detach()

        return step

    return make


def bert_task() -> tuple[nn.Module, torch.Tensor]:
    from transformers import BertConfig, BertModel

    # The size of BERT-small, with random weights.
    sizes = {
        "hidden_size": 512,
        "num_hidden_layers": 4,
        "num_attention_heads": 8,
        "intermediate_size": 2048,
    }
    return BertModel(BertConfig(**sizes), add_pooling_layer=False).eval(), torch.randint(
        30000, (4, 128)
    )


def bert_inference(setting: Setting) -> Step:
    model, tokens = bert_task()
    forward = setting.wrap(model.to(setting.device))
    return torch.no_grad()(lambda: forward(tokens.to(setting.device)).last_hidden_state)


def decoding(setting: Setting) -> Step:
    forward = setting.wrap(models.Decoder(**DECODER).to(setting.device))
    size = 2, 1, DECODER["heads"], 128, DECODER["width"] // DECODER["heads"]
    caches = [torch.zeros(size, device=setting.device) for _ in range(DECODER["layers"])]

    @torch.no_grad()
    def step() -> torch.Tensor:
        tokens = [1]
        for position in range(DECODED_TOKENS):
            token, place = (
                torch.tensor(each, device=setting.device) for each in ([tokens[-1:]], [position])
            )
            chosen = forward(token, place, caches).argmax()
            setting.mark_step()
            tokens.append(chosen.item())
        return torch.tensor(tokens)

    return step


def diffused(grid: torch.Tensor) -> torch.Tensor:
    """The inside of the grid, one time step later."""
    around = grid[:-2, 1:-1] + grid[2:, 1:-1] + grid[1:-1, :-2] + grid[1:-1, 2:]
    return grid[1:-1, 1:-1] * 0.2 + around * 0.2


def stencil(setting: Setting) -> Step:
    grid, advance = torch.rand(512, 512).to(setting.device), setting.wrap(diffused)

    def step() -> torch.Tensor:
        for _ in range(STENCIL_STEPS):
            grid[1:-1, 1:-1] = advance(grid)
            setting.mark_step()
        return grid

    return step


def _trained(title: str, make_task: Callable[[], Task], **options: Any) -> Workload:
    return Workload(title, training(make_task), trains=True, evolves=True, **options)


MICROBENCHMARKS = {
    "tiny": Workload("1,000 tiny ops", tiny_chain, tolerance=1e-4),
    "chain": Workload("Large elementwise chain", large_chain, reads_result=False),
    "norm": Workload("Layer norm and softmax", norm_and_softmax, reads_result=False),
    "adamw": Workload("AdamW step", optimizer_step, reads_result=False, evolves=True),
    "mlp": _trained("MLP training", mlp_task),
    "gpt": _trained("Small GPT training", gpt_task),
    "gpt2": _trained("GPT-2 124M training", gpt2_task, needs_gpu=True, tolerance=2e-2),
    "resnet": _trained("ResNet-18 training", resnet_task, tolerance=1e-2),
    "bert": Workload("BERT inference", bert_inference),
    "decode": Workload("Decoding, static cache", decoding),
    "stencil": Workload("Stencil simulation", stencil, reads_result=False, evolves=True),
}
WORKLOADS = PROGRAMS | MICROBENCHMARKS | LARGE_PROGRAMS
