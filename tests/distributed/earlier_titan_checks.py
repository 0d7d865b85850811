"""The trainer of TorchTitan 0.2, against its model in one process on the CPU."""

import os
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn import functional

import deferfuse
from tests.distributed import ranks

sys.path.append(str(ranks.ROOT / "examples/distributed"))

STEPS = 5


def on_the_cpu(trainer, weights, batches, rates):
    model = trainer.train_spec.model_cls(trainer.model_args)
    model.load_state_dict(weights)
    job = trainer.job_config
    options = {"betas": (job.optimizer.beta1, job.optimizer.beta2), "eps": job.optimizer.eps}
    optimizer = torch.optim.AdamW(
        model.parameters(), weight_decay=job.optimizer.weight_decay, **options
    )
    for parts, rate in zip(zip(*batches, strict=True), rates, strict=True):
        tokens, labels = map(torch.cat, zip(*parts, strict=True))
        loss = functional.cross_entropy(model(tokens).flatten(0, 1), labels.flatten())
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), job.training.max_norm)
        optimizer.param_groups[0]["lr"] = rate
        optimizer.step()
        optimizer.zero_grad()
        yield loss.item()


def check_the_debug_model():
    import train_titan
    from torchtitan import train

    with tempfile.TemporaryDirectory() as folder:
        given = [*train_titan.arguments(Path(folder)), *os.environ.get("TEST_OPTIONS", "").split()]
        given += [f"--training.steps={STEPS}", "--training.seq_len=16"]
        trainer = train.Trainer(train.ConfigManager().parse_args(given))
        [model], batches, logged = trainer.model_parts, [], []
        weights = {name: each.full_tensor().cpu() for name, each in model.state_dict().items()}
        generate = trainer.batch_generator

        def watched(loader):
            for inputs, labels in generate(loader):
                batches.append((inputs["input"].cpu(), labels.cpu()))
                yield inputs, labels

        def log(step, loss, *others, extra_metrics):
            logged.append((loss, extra_metrics["lr"], deferfuse.stats().compiles))

        trainer.batch_generator, trainer.metrics_processor.log = watched, log
        trainer.train()
        trainer.close()
    losses, rates, compiles = zip(*logged, strict=True)
    assert next(model.parameters()).device.type == "tpu" and dist.get_backend() == "tpu_dist"
    dist.all_gather_object(everyones := [None] * dist.get_world_size(), batches)
    if dist.get_rank() == 0:
        expected = list(on_the_cpu(trainer, weights, everyones, rates))
        print(losses, expected)
        # Its parameters are gathered as bfloat16.
        torch.testing.assert_close(list(losses), expected, rtol=1e-2, atol=0)
    assert losses[-1] < 0.9 * losses[0] and compiles[1] == compiles[-1], (losses, compiles)


def start():
    torch.tpu.eager_mode = torch.tpu.EagerMode.DEFER_AND_FUSE


if __name__ == "__main__":
    ranks.run_checks(globals(), start)
