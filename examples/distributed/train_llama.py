"""Llama 3 from its configuration, with random weights: with LoRA, FSDP2 or tensor parallelism.

It is made to be checked on a small machine:
deferfuse check --target v6e --shapes-only --chips 8 examples/distributed/train_llama.py
"""

import argparse
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from transformers import AutoModelForCausalLM, LlamaConfig

# Width, hidden width, layers, heads, heads for keys, vocabulary.
SIZES = {
    "tiny": (128, 256, 2, 4, 2, 512),
    "8B": (4096, 14336, 32, 32, 8, 128256),
    "70B": (8192, 28672, 80, 64, 8, 128256),
}
COLUMNS = (
    "self_attn.q_proj",
    "self_attn.k_proj",
    "self_attn.v_proj",
    "mlp.gate_proj",
    "mlp.up_proj",
)
ROWS = ("self_attn.o_proj", "mlp.down_proj")


def configuration(size: str) -> LlamaConfig:
    width, hidden, layers, heads, key_heads, vocabulary = SIZES[size]
    return LlamaConfig(
        hidden_size=width,
        intermediate_size=hidden,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=key_heads,
        vocab_size=vocabulary,
        max_position_embeddings=8192,
        rope_theta=500000.0,
        use_cache=False,
    )


def shard(model: nn.Module, tensor_parallel: int) -> None:
    shape = dist.get_world_size() // tensor_parallel, tensor_parallel
    ranks = torch.tpu.distributed.topology_aware_mesh(shape)
    mesh = dist.DeviceMesh("tpu", ranks, mesh_dim_names=("data", "tensor"))
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    for layer in model.model.layers:
        if tensor_parallel > 1:
            plan = {name: ColwiseParallel() for name in COLUMNS}
            plan |= {name: RowwiseParallel() for name in ROWS}
            parallelize_module(layer, mesh["tensor"], plan)
        fully_shard(layer, mesh=mesh["data"], mp_policy=policy)
    for part in (model.model.embed_tokens, model.lm_head, model):
        fully_shard(part, mesh=mesh["data"], mp_policy=policy)


def build(options: argparse.Namespace) -> nn.Module:
    """No chip ever holds the whole of a sharded model."""
    with torch.device("meta"):
        dtype = torch.bfloat16 if options.lora else torch.float32
        model = AutoModelForCausalLM.from_config(configuration(options.size), dtype=dtype)
    if options.checkpointing:
        model.activation_checkpointing_enable()
    if dist.is_initialized():
        shard(model, options.tensor_parallel)
    model.to_empty(device="tpu")
    model.init_weights()
    if options.lora:
        from peft import LoraConfig, get_peft_model

        model = get_peft_model(model, LoraConfig(r=16, target_modules=["q_proj", "v_proj"]))
    return model.train()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", choices=SIZES, default="8B")
    parser.add_argument("--lora", action="store_true", help="on one chip")
    parser.add_argument("--tensor-parallel", type=int, default=1, metavar="CHIPS")
    parser.add_argument("--checkpointing", action="store_true")
    parser.add_argument("--length", type=int, default=2048)
    parser.add_argument("--steps", type=int, default=2)
    options = parser.parse_args()
    torch.tpu.eager_mode = torch.tpu.EagerMode.DEFER_AND_FUSE
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        if options.lora:
            parser.error("--lora is for one chip")
        dist.init_process_group("tpu_dist")
    model = build(options)
    trained = [each for each in model.parameters() if each.requires_grad]
    # One foreach op takes the tensors of only one mesh.
    groups: dict[object, list[nn.Parameter]] = {}
    for each in trained:
        groups.setdefault(getattr(each, "device_mesh", None), []).append(each)
    optimizer = torch.optim.AdamW([{"params": each} for each in groups.values()], lr=1e-4)
    for _ in range(options.steps):
        tokens = torch.randint(model.config.vocab_size, (1, options.length)).to("tpu")
        with torch.autocast("tpu", torch.bfloat16):
            loss = model(input_ids=tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"loss {loss.item():.4f}", flush=True)
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
