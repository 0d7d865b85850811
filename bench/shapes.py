"""Generation and training on changing lengths, beside native eager: `python -m bench.shapes`."""

import argparse
import copy
import random
import statistics
import time
from collections.abc import Callable, Iterator

import torch
import transformers

import deferfuse

_TOKENS = 100
_PROMPTS = ("The history of the city of Paris begins", "Once upon a time there was")
Work = Callable[[int], object]  # given which prompt or which pass over the data


def generation(name: str) -> Iterator[Work]:
    """For the CPU, then for the device."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    original = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    options = {"max_new_tokens": _TOKENS, "min_new_tokens": _TOKENS, "do_sample": False}
    for model in (original, copy.deepcopy(original).to("tpu")):

        def work(turn: int, model: transformers.PreTrainedModel = model) -> object:
            prompt = tokenizer(_PROMPTS[min(turn, 1)], return_tensors="pt").to(model.device)
            return model.generate(**prompt, **options, pad_token_id=tokenizer.eos_token_id).tolist()

        yield work


def training() -> Iterator[Work]:
    """A BERT of two layers and width 256, on batches of 8 at each length from 10 to 109."""
    sizes = {"hidden_size": 256, "intermediate_size": 1024, "num_attention_heads": 4}
    dropouts = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    config = transformers.BertConfig(vocab_size=2000, num_hidden_layers=2, **sizes, **dropouts)
    original = transformers.BertForSequenceClassification(config)
    batches = [torch.randint(2000, (8, length)) for length in range(10, 110)]
    random.Random(0).shuffle(batches)
    for model in (original, copy.deepcopy(original).to("tpu")):
        optimizer = torch.optim.AdamW(model.parameters(), 1e-5)

        def work(turn: int, model=model, optimizer=optimizer) -> object:
            losses = []
            for batch in batches:
                tokens = batch.to(model.device)
                loss = model(tokens, labels=tokens[:, 0] % 2).loss
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
                losses.append(loss.item())
            return losses

        yield work


WORKLOADS = {
    "distilgpt2": (lambda: generation("distilbert/distilgpt2"), 20),
    "smollm2": (lambda: generation("HuggingFaceTB/SmolLM2-135M-Instruct"), 20),
    "bert": (training, 12),
}


def _turn(contenders: list[Work], turn: int) -> tuple[float, float, int]:
    """The CPU's seconds, the device's, and its compiles."""
    seconds, results = [], []
    deferfuse.reset_stats()
    for work in contenders:
        start = time.perf_counter()
        results.append(torch.tensor(work(turn)))
        seconds.append(time.perf_counter() - start)
    tolerance = 1e-3 if results[0].is_floating_point() else 0
    torch.testing.assert_close(results[1], results[0], rtol=tolerance, atol=0)
    return seconds[0], seconds[1], deferfuse.stats().compiles


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.shapes", description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    torch.manual_seed(0)
    torch.tpu.eager_mode = torch.tpu.EagerMode.DEFER_AND_FUSE
    print("| Workload | Compiles (target) | First run | Second run's compiles | Native, warm "
          "| deferfuse, warm | Against native |\n|---|---|---|---|---|---|---|")  # fmt: skip
    for name in options.workloads:
        make, most = WORKLOADS[name]
        contenders = list(make())
        (_, cold, compiles), (_, _, later) = _turn(contenders, 0), _turn(contenders, 1)
        turns = [_turn(contenders, 2) for _ in range(options.rounds)]
        native, ours = (statistics.median(turn[at] for turn in turns) for at in (0, 1))
        print(
            f"| {name} | {compiles} ({most}) | {cold:.0f} s | {later} | {native:.2f} s "
            f"| {ours:.2f} s | {native / ours:.2f}x |",
            flush=True,
        )


if __name__ == "__main__":
    main()
