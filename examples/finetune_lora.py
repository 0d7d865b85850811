"""Fine-tunes a language model on Python's manual with PEFT's LoRA and an Accelerate loop.

Accelerate finds the tpu device by itself. Needs `pip install ".[peft]"`.
"""

import argparse
import tempfile
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics

import accelerate
import peft
import torch
import transformers


def run(
    device: str,
    name: str,
    steps: int,
    report: Callable[[float], None],
    folder: Path,
    batch: int = 4,
    length: int = 64,
) -> None:
    """Train, and save the adapter's weights in `folder`."""
    accelerate.utils.set_seed(0)
    accelerator = accelerate.Accelerator(cpu=device == "cpu")
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokens = torch.tensor(tokenizer("".join(topics.values())[:100_000], verbose=False).input_ids)
    loader = torch.utils.data.DataLoader(
        tokens.unfold(0, length, length), batch, shuffle=True, drop_last=True
    )
    model = peft.get_peft_model(
        transformers.AutoModelForCausalLM.from_pretrained(name),
        peft.LoraConfig(task_type="CAUSAL_LM", r=8, lora_alpha=16, target_modules="all-linear"),
    )
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], 1e-3)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)

    model.train()
    epochs = (rows for _ in range(steps) for rows in loader)
    for _, rows in zip(range(steps), epochs, strict=False):
        loss = model(input_ids=rows, labels=rows, use_cache=False).loss
        accelerator.backward(loss)
        accelerator.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        report(loss.item())
    accelerator.unwrap_model(model).save_pretrained(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["tpu", "cpu"], default="tpu")
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--output", type=Path, help="a folder in which to keep the adapter")
    options = parser.parse_args()
    torch.tpu.eager_mode = torch.tpu.EagerMode.DEFER_AND_FUSE

    def report(loss: float) -> None:
        print(f"loss {loss:.4f}", flush=True)

    with tempfile.TemporaryDirectory() as scratch:
        run(options.device, options.model, options.steps, report, options.output or Path(scratch))


if __name__ == "__main__":
    main()
