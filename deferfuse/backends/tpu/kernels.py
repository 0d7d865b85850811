"""The TPU's kernels."""

from jax import lax

from deferfuse.backends.tpu import flash_attention, long_division, paged_attention, products
from deferfuse.numerics.kernels import Build, Kernel

KERNELS = [
    Kernel("attend", flash_attention.suits, flash_attention.forward),
    Kernel("attend_backward", flash_attention.suits, flash_attention.backward),
    Kernel("attend_to_pages", paged_attention.suits, paged_attention.attend),
    Kernel("attend_in_strips", paged_attention.suits_strips, paged_attention.attend_in_strips),
    Kernel("matrix_product", products.is_int64, products.sum_of_outer_products),
    Kernel(lax.div_p, long_division.is_wide, long_division.quotient),
    Kernel(lax.rem_p, long_division.is_wide, long_division.remainder),
]


def kernels_for(build: Build) -> list[Kernel]:
    return KERNELS
