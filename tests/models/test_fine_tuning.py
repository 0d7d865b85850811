"""Real weights, fine-tuned as a user would, past a batch with a bad token."""

import copy

import pytest
import torch
import transformers

import deferfuse

NAME = "distilbert/distilgpt2"
TEXTS = [
    ["The runtime records each op, and runs nothing yet.", "A read ends the region."],
    ["Dead ops are dropped before anything is compiled.", "Numbers are inputs."],
    ["This batch is given a token that the model lacks.", "It is skipped."],
    ["The schedule and the scaler go on from where they were.", "So does Adam."],
    ["In the end the weights are those of the processor.", "Nothing is undone."],
]
BAD_STEP = 2


def fine_tune(model, batches, device):
    model.to(device).train()
    # With the usual eps, Adam scales up gradients that are only rounding, such as a key bias's.
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, eps=1e-6)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, 1, 8)
    scaler = torch.amp.GradScaler(device, growth_interval=3)
    losses, cuts = [], set()
    for batch in batches:
        inputs = {name: each.to(device) for name, each in batch.items()}
        deferfuse.reset_stats()
        try:
            loss = model(**inputs).loss
        except IndexError:
            losses.append(None)
            continue
        cuts |= deferfuse.stats().materializations.keys()
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        schedule.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        assert not deferfuse.stats().fallbacks
    counts = {int(state["step"]) for state in optimizer.state.values()}
    return losses, cuts, (counts, scaler.state_dict(), schedule.get_last_lr())


@pytest.mark.smoke
def test_distilgpt2_ends_at_the_cpus_weights(fused):
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME, pad_token="<|endoftext|>")
    options = {"padding": "max_length", "max_length": 16, "return_tensors": "pt"}
    batches = [dict(tokenizer(texts, **options)) for texts in TEXTS]
    for batch in batches:
        batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    batches[BAD_STEP]["input_ids"][0, 3] = len(tokenizer)
    # The device draws other masks than the CPU.
    no_dropout = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}
    start = transformers.AutoModelForCausalLM.from_pretrained(NAME, **no_dropout)
    on_cpu, on_device = copy.deepcopy(start), copy.deepcopy(start)
    expected_losses, _, expected_state = fine_tune(on_cpu, batches, "cpu")
    losses, cuts, state = fine_tune(on_device, batches, "tpu")

    assert losses.pop(BAD_STEP) is None is expected_losses.pop(BAD_STEP)
    assert state == expected_state
    assert losses == pytest.approx(expected_losses, rel=1e-4)
    assert cuts <= {"leftovers"}  # the scaler's update, before the forward pass
    torch.testing.assert_close(on_device.state_dict(), on_cpu.state_dict(), check_device=False)
    assert (on_cpu.lm_head.weight - start.lm_head.weight).abs().max() > 1e-4
