"""Fine-tunes DistilBERT with Hugging Face's Trainer, then resumes from a checkpoint.

The Trainer finds the tpu device by itself. The task is to tell code from prose in Python's manual.
Needs `pip install ".[transformers]"`.
"""

import argparse
import tempfile
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics

import torch
import transformers

Report = Callable[[float], None]


class Reporter(transformers.TrainerCallback):
    def __init__(self, report: Report) -> None:
        self.report = report

    def on_log(self, args, state, control, logs, **_) -> None:
        if "loss" in logs:
            self.report(logs["loss"])


def labelled_lines(tokenizer, length: int) -> list[dict]:
    lines = [line for line in "".join(topics.values()).splitlines() if len(line.strip()) > 20]
    lines = lines[::4]
    # Every batch has one shape, so one executable serves them all.
    tokens = tokenizer(lines, padding="max_length", truncation=True, max_length=length)
    return [
        {"input_ids": ids, "attention_mask": mask, "label": int(line.startswith("   "))}
        for line, ids, mask in zip(lines, tokens.input_ids, tokens.attention_mask, strict=True)
    ]


def run(
    device: str,
    name: str,
    steps: int,
    report: Report,
    folder: Path,
    resume: bool = False,
    batch: int = 8,
    length: int = 32,
) -> None:
    """Train, with a checkpoint in `folder` half way. With `resume`, start from that checkpoint."""
    transformers.set_seed(0)
    arguments = transformers.TrainingArguments(
        folder,
        use_cpu=device == "cpu",
        max_steps=steps,
        per_device_train_batch_size=batch,
        dataloader_drop_last=True,
        logging_steps=1,
        save_steps=steps // 2,
        disable_tqdm=True,
    )
    trainer = transformers.Trainer(
        transformers.AutoModelForSequenceClassification.from_pretrained(name, num_labels=2),
        arguments,
        train_dataset=labelled_lines(transformers.AutoTokenizer.from_pretrained(name), length),
        callbacks=[Reporter(report)],
    )
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train(str(folder / f"checkpoint-{steps // 2}") if resume else None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["tpu", "cpu"], default="tpu")
    parser.add_argument("--model", default="distilbert/distilbert-base-uncased")
    parser.add_argument("--steps", type=int, default=20)
    options = parser.parse_args()
    torch.tpu.eager_mode = torch.tpu.EagerMode.DEFER_AND_FUSE

    losses, resumed = [], []
    with tempfile.TemporaryDirectory() as folder:
        run(options.device, options.model, options.steps, losses.append, Path(folder))
        print("Losses: ", *(f"{loss:.4f}" for loss in losses))
        run(options.device, options.model, options.steps, resumed.append, Path(folder), True)
        print("Resumed:", *(f"{loss:.4f}" for loss in resumed))
    torch.testing.assert_close(resumed, losses[options.steps // 2 :], rtol=1e-3, atol=1e-4)
    print("The resumed run has the same losses.")


if __name__ == "__main__":
    main()
