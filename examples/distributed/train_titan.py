"""TorchTitan's Llama 3 debug model: torchrun --nproc_per_node=2 examples/distributed/train_titan.py

Needs `pip install ".[torchtitan]"`. TorchTitan finds the device and its backend by itself, so this
only makes a tokenizer and some text, which its package lacks. Other arguments are TorchTitan's,
such as `--parallelism.tensor_parallel_degree 2` or `--module` and `--config`.
"""

import json
import os
import runpy
import sys
import tempfile
from pathlib import Path

# The data is local, but `datasets` would still report its use.
os.environ.setdefault("HF_HUB_OFFLINE", "1")

import torch
from tokenizers import AddedToken, Tokenizer, models, pre_tokenizers

WORDS = [f"w{number}" for number in range(16)]


def arguments(folder: Path) -> list[str]:
    """Write a tokenizer and rows of counting into `folder`, and return the job's arguments."""
    marks = {"bos_token": "<s>", "eos_token": "</s>"}
    vocabulary = {word: number for number, word in enumerate([*marks.values(), *WORDS])}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token="</s>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens([AddedToken(mark) for mark in marks.values()])
    for name in ("tokenizer", "text"):
        (folder / name).mkdir()
    tokenizer.save(str(folder / "tokenizer/tokenizer.json"))
    (folder / "tokenizer/tokenizer_config.json").write_text(json.dumps(marks))
    rows = [json.dumps({"text": " ".join((WORDS * 10)[start % 7 :])}) for start in range(500)]
    (folder / "text/train.jsonl").write_text("\n".join(rows))
    options = {
        "module": "llama3",
        "config": "llama3_debugmodel",
        "hf_assets_path": folder / "tokenizer",
        "dump_folder": folder / "outputs",
        "dataloader.dataset_path": folder / "text",
        "training.steps": 10,
        "training.seq_len": 64,
        "training.local_batch_size": 2,
        "lr_scheduler.warmup_steps": 2,
        "metrics.log_freq": 1,
    }
    return [f"--{name}={value}" for name, value in options.items()]


if __name__ == "__main__":
    torch.tpu.eager_mode = torch.tpu.EagerMode.DEFER_AND_FUSE
    with tempfile.TemporaryDirectory() as scratch:
        sys.argv[1:] = [*arguments(Path(scratch)), *sys.argv[1:]]
        runpy.run_module("torchtitan.train", run_name="__main__")
