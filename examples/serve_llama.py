"""vLLM's steps for Llama 3, with random weights, to check them for a chip that is not here.

deferfuse check --target v6e --shapes-only examples/serve_llama.py
deferfuse check --target v6e --shapes-only --chips 4 examples/serve_llama.py --size 70b --fp8
"""

import argparse
import os
import tempfile
from typing import Any

from transformers import LlamaConfig

# `deferfuse check` sees only its own process.
os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
os.environ.setdefault("VLLM_HOST_IP", "127.0.0.1")

SIZES = {
    "8b": {"intermediate_size": 14336, "num_hidden_layers": 32},
    "70b": {
        "hidden_size": 8192,
        "intermediate_size": 28672,
        "num_hidden_layers": 80,
        "num_attention_heads": 64,
    },
}
_FLOAT8 = {"type": "float", "num_bits": 8}
_SCHEME = {
    "targets": ["Linear"],
    "weights": _FLOAT8 | {"strategy": "channel"},
    "input_activations": _FLOAT8 | {"strategy": "token", "dynamic": True},
}
FP8 = {
    "quant_method": "compressed-tensors",
    "format": "float-quantized",
    "config_groups": {"linear": _SCHEME},
    "ignore": ["lm_head"],
}


def engine_for(size: str, layers: int | None, is_fp8: bool, **options: Any) -> Any:
    import vllm

    configuration = LlamaConfig(
        architectures=["LlamaForCausalLM"],
        num_key_value_heads=8,
        vocab_size=128256,
        max_position_embeddings=8192,
        rope_theta=500000.0,
        **SIZES[size] | ({"num_hidden_layers": layers} if layers else {}),
    )
    if is_fp8:
        configuration.quantization_config = FP8
        options["kv_cache_dtype"] = "fp8"
    if (ranks := int(os.environ.get("WORLD_SIZE", 1))) > 1:
        options |= {
            "tensor_parallel_size": ranks,
            "distributed_executor_backend": "external_launcher",
        }
    with tempfile.TemporaryDirectory() as folder:
        configuration.save_pretrained(folder)
        return vllm.LLM(
            folder, dtype="bfloat16", load_format="dummy", skip_tokenizer_init=True, **options
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", choices=SIZES, default="8b")
    parser.add_argument("--layers", type=int)
    parser.add_argument("--fp8", action="store_true", help="for the weights and the cache")
    parser.add_argument("--tokens", type=int, default=2048, help="the most in a step")
    parser.add_argument("--cache", type=int, default=12, metavar="GIB")
    options = parser.parse_args()
    # Starting the engine records the step of each bucket, which prefill and decode share.
    engine_for(
        *(options.size, options.layers, options.fp8),
        max_num_batched_tokens=options.tokens,
        kv_cache_memory_bytes=options.cache * 2**30,
    )


if __name__ == "__main__":
    main()
