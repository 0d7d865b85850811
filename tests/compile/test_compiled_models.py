"""Hugging Face models under the backend, against the CPU."""

from dataclasses import astuple

import pytest
import torch

from tests.models.catalog import TINY, Tiny
from tests.models.comparison import compare

pytestmark = [pytest.mark.long, pytest.mark.usefixtures("fused")]


class Compiled(Tiny):
    def build(self):
        model = super().build()
        eager = type(model).forward
        compiled = torch.compile(eager, backend="tpu")

        def forward(self, **batch):
            return (compiled if self.device.type == "tpu" else eager)(self, **batch)

        model.__class__ = type(type(model).__name__, (type(model),), {"forward": forward})
        return model


@pytest.mark.parametrize("name", ["llama", "qwen3-moe", "bert", "t5", "resnet", "swin"])
def test_a_tiny_model_gives_the_cpus_outputs_and_gradients(name):
    result = compare(Compiled(*astuple(TINY[name])))
    assert result.passes, result


def test_generation_with_a_growing_cache_gives_the_cpus_tokens():
    model, prompt = TINY["gpt2"].build(), torch.randint(3, 96, (1, 5))
    settings = {"max_new_tokens": 8, "min_new_tokens": 8, "do_sample": False}
    expected = model.generate(prompt, **settings)
    model.to("tpu").forward = torch.compile(model.forward, backend="tpu")
    assert torch.equal(model.generate(prompt.to("tpu"), **settings).cpu(), expected)


def test_generation_with_a_static_cache_which_transformers_compiles_by_itself():
    model, prompt = TINY["llama"].build(), torch.randint(3, 96, (1, 5))
    settings = {"max_new_tokens": 6, "min_new_tokens": 6, "cache_implementation": "static"}
    expected = model.generate(prompt, **settings)
    assert torch.equal(model.to("tpu").generate(prompt.to("tpu"), **settings).cpu(), expected)
    assert torch._dynamo.utils.counters["aot_autograd"]["ok"]
