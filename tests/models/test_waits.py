"""The host decides every index check of the catalog's models, so that none is waited for."""

import pytest
import torch
from torch.utils._pytree import tree_map_only

import deferfuse
from deferfuse.graph.cuts import Reason
from deferfuse.record.cuts import CutPolicy
from deferfuse.runtime.journal import journal
from tests.models.catalog import TINY

pytestmark = pytest.mark.usefixtures("fused")

GENERATORS = [
    name
    for name, each in TINY.items()
    if each.architecture.endswith(("CausalLM", "LMHeadModel", "Generation"))
]


def mostly_long(names, quick):
    return [pytest.param(name, marks=[] if name in quick else pytest.mark.long) for name in names]


def on_the_device(name):
    model = TINY[name].build()
    batch = tree_map_only(torch.Tensor, lambda each: each.to("tpu"), TINY[name].batch(model.config))
    return model.to("tpu"), batch


def waits():
    return [line for reason, line in journal.cuts if reason is Reason.CHECK]


@pytest.fixture
def left_to_the_device(monkeypatch):
    """The lines of those checks."""
    lines, expect = [], CutPolicy.expect_check
    monkeypatch.setattr(
        CutPolicy, "expect_check", lambda *call: lines.append(call[1]) or expect(*call)
    )
    return lines


@pytest.mark.parametrize(
    "name", mostly_long(TINY, {"llama", "qwen3-moe", "t5", "roberta", "wav2vec2"})
)
def test_training_waits_for_no_check(name, left_to_the_device):
    model, batch = on_the_device(name)
    model.train()(**batch).loss.backward()
    assert not left_to_the_device and not waits()
    # DETR matches its boxes on the host.
    assert not deferfuse.stats().materializations or name == "detr", deferfuse.explain()
    assert deferfuse.stats().recorded_ops and not deferfuse.stats().fallbacks


@pytest.mark.smoke
@pytest.mark.parametrize("samples", [False, True], ids=["greedy", "sampling"])
@pytest.mark.parametrize("name", mostly_long(GENERATORS, {"qwen3-moe"}))
def test_generate_waits_for_no_check(name, samples, left_to_the_device):
    model, batch = on_the_device(name)
    del batch["labels"]
    # With a padding token this large, a sum of ranges would leave the vocabulary.
    options = {"pad_token_id": model.config.vocab_size - 1, "do_sample": samples}
    tokens = model.generate(**batch, max_new_tokens=3, min_new_tokens=3, **options).cpu()
    assert tokens.shape[1] >= 3 and not deferfuse.stats().fallbacks
    assert not waits()
    # Only the device can check the probabilities, and the read of each step covers that.
    assert len(set(left_to_the_device)) <= samples, left_to_the_device
