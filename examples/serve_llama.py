"""vLLM's steps for Llama-3-8B, with random weights, to check them for a chip that is not here.

deferfuse check --target v6e --shapes-only examples/serve_llama.py
"""

import argparse
import os
import tempfile

from transformers import LlamaConfig

# `deferfuse check` sees only its own process.
os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"


def main() -> None:
    import vllm

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--tokens", type=int, default=2048, help="the most in a step")
    parser.add_argument("--cache", type=int, default=12, metavar="GIB")
    options = parser.parse_args()
    configuration = LlamaConfig(
        architectures=["LlamaForCausalLM"],
        intermediate_size=14336,
        num_hidden_layers=options.layers,
        num_key_value_heads=8,
        vocab_size=128256,
        max_position_embeddings=8192,
        rope_theta=500000.0,
    )
    with tempfile.TemporaryDirectory() as folder:
        configuration.save_pretrained(folder)
        # Starting the engine records the step of each bucket, which prefill and decode share.
        vllm.LLM(
            folder,
            dtype="bfloat16",
            load_format="dummy",
            skip_tokenizer_init=True,
            max_num_batched_tokens=options.tokens,
            kv_cache_memory_bytes=options.cache * 2**30,
        )


if __name__ == "__main__":
    main()
