"""Generation and training on changing lengths, beside native eager: `python -m bench.shapes`.

Each contender has a process of its own, and the native one has no device.
"""

import argparse
import os
import random
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from typing import NamedTuple

import torch

_PROMPTS = ("The history of the city of Paris begins", "Once upon a time there was")
Work = Callable[[int], list]  # given how many runs came before


def generation(name: str, device: str, steps: int) -> Work:
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(device)
    options = {"max_new_tokens": steps, "min_new_tokens": steps, "do_sample": False}

    def work(turn: int) -> list:
        prompt = tokenizer(_PROMPTS[min(turn, 1)], return_tensors="pt").to(device)
        return model.generate(**prompt, **options, pad_token_id=tokenizer.eos_token_id).tolist()

    return work


def training(device: str, steps: int) -> Work:
    """A BERT of two layers and width 256, on batches of 8 at each length from 10 up."""
    import transformers

    sizes = {"hidden_size": 256, "intermediate_size": 1024, "num_attention_heads": 4}
    dropouts = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    config = transformers.BertConfig(vocab_size=2000, num_hidden_layers=2, **sizes, **dropouts)
    model = transformers.BertForSequenceClassification(config).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5)
    batches = [torch.randint(2000, (8, length)) for length in range(10, 10 + steps)]
    random.Random(0).shuffle(batches)

    def work(turn: int) -> list:
        losses = []
        for batch in batches:
            tokens = batch.to(device)
            loss = model(tokens, labels=tokens[:, 0] % 2).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
        return losses

    return work


WORKLOADS = {
    "distilgpt2": (partial(generation, "distilbert/distilgpt2"), 20),
    "smollm2": (partial(generation, "HuggingFaceTB/SmolLM2-135M-Instruct"), 20),
    "bert": (training, 12),
}


class Run(NamedTuple):
    results: list
    seconds: float
    compiles: int  # so far


def _runs(name: str, device: str, count: int, steps: int) -> list[Run]:
    if device == "tpu":
        import deferfuse

        torch.tpu.eager_mode = torch.tpu.EagerMode.DEFER_AND_FUSE
    torch.manual_seed(0)
    work, runs = WORKLOADS[name][0](device, steps), []
    for turn in range(count):
        start = time.perf_counter()
        results, seconds = work(turn), time.perf_counter() - start
        runs.append(Run(results, seconds, deferfuse.stats().compiles if device == "tpu" else 0))
    return runs


def _apart(name: str, device: str, count: int, steps: int) -> list[Run]:
    os.environ["TORCH_DEVICE_BACKEND_AUTOLOAD"] = str(int(device == "tpu"))
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        return process.submit(_runs, name, device, count, steps).result()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.shapes", description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=2, help="warm runs")
    parser.add_argument("--steps", type=int, default=100, help="tokens or batches in a run")
    options = parser.parse_args()
    print("| Workload | Compiles (target) | First run | Second run's compiles | Native, warm "
          "| deferfuse, warm | Against native |\n|---|---|---|---|---|---|---|")  # fmt: skip
    for name in options.workloads:
        sizes = 2 + options.rounds, options.steps
        native, ours = (_apart(name, device, *sizes) for device in ("cpu", "tpu"))
        got, wanted = (torch.tensor([run.results for run in runs[1:]]) for runs in (ours, native))
        tolerance = 1e-3 if wanted.is_floating_point() else 0
        torch.testing.assert_close(got, wanted, rtol=tolerance, atol=0)
        torch.testing.assert_close(ours[0].results, native[0].results, rtol=tolerance, atol=0)
        warm = [statistics.median(run.seconds for run in runs[2:]) for runs in (native, ours)]
        first, second = ours[:2]
        print(
            f"| {name} | {first.compiles} ({WORKLOADS[name][1]}) | {first.seconds:.0f} s "
            f"| {second.compiles - first.compiles} | {warm[0]:.2f} s | {warm[1]:.2f} s "
            f"| {warm[0] / warm[1]:.2f}x |",
            flush=True,
        )


if __name__ == "__main__":
    main()
