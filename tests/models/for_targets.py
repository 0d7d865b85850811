"""Compile three training steps, and every tiny model's forward pass, for absent chips."""

import argparse
import sys

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from bench import models, workloads
from bench.setting import Setting
from deferfuse.backends.offline.targets import TARGETS
from deferfuse.diagnostics.findings import findings
from deferfuse.diagnostics.survey import surveying
from deferfuse.diagnostics.target_reports import in_units

TRAINING_TARGETS = ("v5e", "v6e", "tpu7x")


class _Block(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.block = models.LlamaBlock(width, heads)

    def forward(self, x):
        return self.block(x, torch.arange(x.shape[1], device=x.device))


def llama_task(width=256, heads=4, length=64):
    return _Block(width, heads), [(torch.randn(2, length, width), torch.randint(8, (2, length)))]


TRAINING = {
    "gpt-step": workloads.gpt_task,
    "llama-block-step": llama_task,
    "resnet-step": workloads.resnet_task,
}


def training_step(task, target):
    """The survey of forward, backward and AdamW, once the optimizer has its state."""
    step = workloads.training(task)(Setting("tpu"))
    step().item()
    with surveying(target) as survey:
        step().item()
    return survey


def forward_pass(entry, target):
    model = entry.build().to("tpu")
    batch = tree_map_only(torch.Tensor, lambda each: each.to("tpu"), entry.batch(model.config))
    torch.tpu.synchronize()
    with surveying(target) as survey, torch.no_grad():
        # It stays alive, and so is compiled for the target, but need not run here.
        result = model(**batch)
    del result
    return survey


def problems_of(found):
    problems = [graph["problem"] for graph in found["graphs"] if graph["problem"]]
    problems += [f"{each['op']} fell back at {each['line']}" for each in found["fallbacks"]]
    return problems if found["graphs"] else ["no graph was recorded"]


def _report(name, target, survey):
    found = findings(target, survey)
    graphs, problems = found["graphs"], problems_of(found)
    seconds = sum(graph["compile_seconds"] for graph in graphs)
    cells = name, target, len(graphs), sum(graph["ops"] for graph in graphs)
    cells += in_units(found["peak_hbm_bytes"]), f"{seconds:.0f}", "; ".join(problems) or "ok"
    print("|", " | ".join(map(str, cells)), "|", flush=True)
    return not problems


def main():
    import transformers

    from tests.models.catalog import TINY

    parser = argparse.ArgumentParser("python -m tests.models.for_targets", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"some of: {' '.join(TRAINING | TINY)}")
    parser.add_argument("--target", choices=TARGETS, help="by default v6e, and three to train on")
    options = parser.parse_args()
    names = options.names or list(TRAINING | TINY)
    trainers, target = (
        [options.target] if options.target else TRAINING_TARGETS,
        options.target or "v6e",
    )
    if unknown := set(names) - set(TRAINING | TINY):
        parser.error(f"unknown models: {', '.join(sorted(unknown))}")
    transformers.logging.set_verbosity_error()
    print("| model | target | graphs | ops | peak HBM | seconds | verdict |", "|---" * 7, sep="\n")
    passed = []
    with torch.tpu.set_eager_mode(torch.tpu.EagerMode.DEFER_AND_FUSE):
        for name in names:
            torch.manual_seed(0)
            if name in TRAINING:
                survey = training_step(TRAINING[name], target)
                passed += [_report(name, each, survey) for each in trainers]
            else:
                passed.append(_report(name, target, forward_pass(TINY[name], target)))
    print(f"\n{sum(passed)} of {len(passed)} compile and fit, with no fallback.")
    return int(not all(passed))


if __name__ == "__main__":
    sys.exit(main())
