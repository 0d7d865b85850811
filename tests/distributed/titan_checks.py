"""TorchTitan 0.3's own entry point, against its model in one process on the CPU."""

import os
import sys
import tempfile
from itertools import islice
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from torch.nn import functional
from torch.nn.attention.flex_attention import AuxOutput, create_mask

import deferfuse
from tests.distributed import ranks

sys.path.append(str(ranks.ROOT / "examples/distributed"))

STEPS = 5


def attend_in_full(query, key, value, *, block_mask, scale, enable_gqa, **unused):
    """The CPU's FlexAttention has no backward pass."""
    mask = create_mask(block_mask.mask_mod, len(query), 1, *block_mask.seq_lengths, "cpu")
    options = {"scale": scale, "enable_gqa": enable_gqa}
    return functional.scaled_dot_product_attention(query, key, value, mask, **options), AuxOutput()


def on_the_cpu(trainer, weights, batches, rates):
    from torchtitan.components.optimizer.optimizer import register_moe_load_balancing_hook
    from torchtitan.models.common.attention import FlexAttention

    FlexAttention.compiled_flex_attn = staticmethod(attend_in_full)
    model = trainer.model_config.build()
    model.init_weights(buffer_device=torch.device("cpu"))
    model.load_state_dict(weights)
    [group] = next(iter(trainer.optimizers)).param_groups
    options = {name: group[name] for name in ("betas", "eps", "weight_decay")}
    optimizer = torch.optim.AdamW(model.parameters(), **options)
    alone = mock.Mock(ep_enabled=False, get_optional_mesh=lambda _: None)
    register_moe_load_balancing_hook(optimizer, [model], alone)
    for parts, rate in zip(zip(*batches, strict=True), rates, strict=True):
        tokens, positions, labels = map(torch.cat, zip(*parts, strict=True))
        with torch.compiler.set_stance("force_eager"):
            masks = model.get_attention_masks(positions=positions)
        logits = model(tokens, positions=positions, attention_masks=masks)
        loss = functional.cross_entropy(logits.flatten(0, 1), labels.flatten())
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), trainer.config.training.max_norm)
        optimizer.param_groups[0]["lr"] = rate
        optimizer.step()
        optimizer.zero_grad()
        yield loss.item()


def watched(train, trainer):
    [model], batches, logged = trainer.model_parts, [], []
    whole = {
        name: getattr(each, "full_tensor", each.clone)()
        for name, each in model.state_dict().items()
    }
    weights, generate = {name: each.cpu() for name, each in whole.items()}, trainer.batch_generator

    def batch_generator(loader):
        for inputs, labels in generate(loader):
            batches.append((inputs["input"], inputs["positions"], labels))
            yield inputs, labels

    def log(step, loss, *others, extra_metrics):
        [rate] = (each for name, each in extra_metrics.items() if name.startswith("lr"))
        logged.append((loss, rate, deferfuse.stats().compiles))

    trainer.batch_generator, trainer.metrics_processor.log = batch_generator, log
    train(trainer)
    losses, rates, compiles = zip(*logged, strict=True)
    assert next(model.parameters()).device.type == "tpu" and dist.get_backend() == "tpu_dist"
    assert losses[-1] < 0.9 * losses[0] and compiles[-3] == compiles[-1], (losses, compiles)
    dist.all_gather_object(everyones := [None] * dist.get_world_size(), batches)
    return trainer, weights, everyones[:: trainer.parallel_dims.tp], rates, losses


def check_the_debug_model():
    import train_titan
    from torchtitan import train

    original, seen = train.Trainer.train, []
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(
            train.Trainer, "train", lambda self: seen.extend(watched(original, self))
        ),
        mock.patch.object(dist, "destroy_process_group"),
    ):
        sys.argv[1:] = train_titan.arguments(Path(folder))
        sys.argv += [f"--training.steps={STEPS}", "--training.seq_len=256"]
        sys.argv += os.environ["TEST_OPTIONS"].split()
        train.main()
    if dist.get_rank() == 0:
        *run, losses = seen
        expected = list(islice(on_the_cpu(*run), STEPS))
        print(losses, expected)
        # TorchTitan's experts compute in bfloat16 whatever is asked for.
        is_narrow = "tensor_parallel" not in os.environ["TEST_OPTIONS"]
        torch.testing.assert_close(
            list(losses[:STEPS]), expected, rtol=1e-2 if is_narrow else 1e-4, atol=0
        )


def start():
    torch.tpu.eager_mode = torch.tpu.EagerMode.DEFER_AND_FUSE


if __name__ == "__main__":
    ranks.run_checks(globals(), start)
