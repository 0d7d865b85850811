"""Tokamax's attention and ragged dot on `tpu` tensors. It needs the `tokamax` extra.

python examples/tokamax_kernels.py
deferfuse check --target v6e examples/tokamax_kernels.py
"""

import jax
import tokamax
import torch
from torch.nn.functional import scaled_dot_product_attention
from torch.testing import assert_close


# Tokamax takes its Mosaic kernels on a TPU, and plain JAX elsewhere.
@torch.tpu.pallas.jax_op("tokamax::attention")
def attention(
    query: jax.Array, key: jax.Array, value: jax.Array, causal: bool = False
) -> jax.Array:
    """Arrays are (batch, position, head, feature)."""
    return tokamax.dot_product_attention(query, key, value, is_causal=causal)


@torch.tpu.pallas.jax_op("tokamax::ragged_dot")
def ragged_dot(tokens: jax.Array, experts: jax.Array, counts: jax.Array) -> jax.Array:
    """Multiply the first `counts[0]` tokens by the first expert's matrix, and so on."""
    return tokamax.ragged_dot(tokens, experts, counts)


def with_tokamax(query, key, value, experts, counts):
    attended = attention(query, key, value, causal=True)
    return ragged_dot(attended.flatten(0, 2), experts, counts)


def with_pytorch(query, key, value, experts, counts):
    by_head = (each.transpose(1, 2) for each in (query, key, value))
    attended = scaled_dot_product_attention(*by_head, is_causal=True).transpose(1, 2)
    groups = attended.flatten(0, 2).split(counts.tolist())
    return torch.cat([group @ expert for group, expert in zip(groups, experts, strict=True)])


def step(layer, device):
    """The layer's result, and the gradients of its four inputs."""
    torch.manual_seed(0)
    inputs = [*torch.randn(3, 1, 128, 2, 128), torch.randn(3, 128, 128) / 12]
    leaves = [each.to(device).requires_grad_() for each in inputs]
    result = layer(*leaves, torch.tensor([100, 0, 156], dtype=torch.int32).to(device))
    return result, *torch.autograd.grad(result.square().mean(), leaves)


def main():
    with torch.tpu.set_eager_mode(torch.tpu.EagerMode.DEFER_AND_FUSE):
        results = step(with_tokamax, "tpu")
    # A TPU multiplies float32 in bfloat16 by default.
    assert_close(results, step(with_pytorch, "cpu"), check_device=False, atol=0.05, rtol=0.05)
    print("Tokamax's attention, ragged dot and gradients match PyTorch's.")


if __name__ == "__main__":
    main()
