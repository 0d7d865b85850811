"""The GPU's kernels."""

from jax import lax

from deferfuse.backends.cuda import (
    cudnn_attention,
    flash_attention,
    groups,
    paged_attention,
    products,
    recurrence,
    scatters,
)
from deferfuse.compat.jax_internals import ragged_dot_general_p
from deferfuse.numerics.groups import by_tiles, is_grouped_product
from deferfuse.numerics.kernels import Build, Kernel

CUDNN = [
    Kernel("attend", cudnn_attention.suits, cudnn_attention.forward),
    Kernel("attend_backward", cudnn_attention.suits, cudnn_attention.backward),
]
TRITON = [
    Kernel("attend", flash_attention.suits, flash_attention.forward),
    Kernel("attend_backward", flash_attention.suits, flash_attention.backward),
    Kernel("attend_to_pages", paged_attention.suits, paged_attention.attend),
    Kernel("recur", recurrence.suits, recurrence.forward),
    Kernel("recur_backward", recurrence.suits, recurrence.backward),
    Kernel(ragged_dot_general_p, groups.suits, groups.grouped_product),
]
FLOAT8 = [Kernel("attend_to_pages", paged_attention.suits_with_float8, paged_attention.attend)]
PLAIN = [
    Kernel("final_product", products.is_for_cublas, products.narrow_product),
    Kernel("convolve", products.is_narrow, products.narrow_convolution),
    Kernel(ragged_dot_general_p, is_grouped_product, by_tiles),
]
DETERMINISTIC = [Kernel(lax.scatter_p, scatters.may_race, scatters.last_wins)]


def kernels_for(build: Build) -> list[Kernel]:
    capability = float(build.device.compute_capability)
    recent = (CUDNN + TRITON) * (capability >= 8) + FLOAT8 * (capability >= 8.9)
    return recent + PLAIN + DETERMINISTIC * build.is_deterministic
