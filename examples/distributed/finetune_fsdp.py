"""Fine-tunes a causal language model with Hugging Face's Trainer, sharded by FSDP2:

torchrun --nproc_per_node=8 examples/distributed/finetune_fsdp.py --model FOLDER

Without `--model` it has the sizes of Llama 3 and no values, which is enough for
deferfuse check --target h100 --shapes-only --chips 8 examples/distributed/finetune_fsdp.py
"""

import argparse

import torch
from train_llama import SIZES, configuration
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="a folder or a name on the hub")
    parser.add_argument("--size", choices=SIZES, default="8B")
    parser.add_argument("--length", type=int, default=2048)
    parser.add_argument("--steps", type=int, default=2)
    parser.add_argument("--output", default="finetuned")
    options = parser.parse_args()
    torch.tpu.eager_mode = torch.tpu.EagerMode.DEFER_AND_FUSE
    # These come before the model, so that only rank 0 reads the weights.
    arguments = TrainingArguments(
        options.output,
        fsdp=True,
        fsdp_config={"version": 2, "cpu_ram_efficient_loading": bool(options.model)},
        bf16=True,
        max_steps=options.steps,
        per_device_train_batch_size=1,
        logging_nan_inf_filter=False,
        save_strategy="steps" if options.model else "no",
    )
    if options.model:
        model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    else:
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(configuration(options.size))
        model.to_empty(device="cpu")
    rows = torch.randint(model.config.vocab_size, (64, options.length))
    data = [{"input_ids": row, "labels": row} for row in rows]
    Trainer(model, arguments, train_dataset=data).train()


if __name__ == "__main__":
    main()
