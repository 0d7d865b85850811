"""The CPU platform's kernels."""

from functools import partial

from jax import lax

from deferfuse.backends.cpu import attention, convolution_forms, convolutions, lines, narrow, sums
from deferfuse.compat.jax_internals import ragged_dot_general_p
from deferfuse.numerics import groups
from deferfuse.numerics.kernels import Build, Kernel, always

FORMS = [
    Kernel("convolve", convolution_forms.has_apart_windows, convolution_forms.by_patches),
    Kernel("convolve", convolution_forms.is_small, convolution_forms.by_unfolding),
    Kernel("scaled_product", always, narrow.scaled_product),
    Kernel(lax.reduce_sum_p, always, sums.staged_sum),
    Kernel(ragged_dot_general_p, groups.is_grouped_product, groups.by_tiles),
]
# These call record/csrc/cpu/kernels.h.
LIBRARY = [
    Kernel(lax.conv_general_dilated_p, convolutions.suits_library, convolutions.convolve),
    Kernel("attend_to_pages", attention.suits_library, attention.attend),
    Kernel("store_in_pages", attention.is_widened_by_xla, attention.store),
    Kernel(lax.sort_p, lines.sort_suits_library, lines.sort),
    Kernel(lax.top_k_p, lines.top_k_suits_library, lines.top_k),
    Kernel(lax.scatter_add_p, lines.scatter_suits_library, lines.scatter_add),
    Kernel(lax.cumsum_p, lines.suit_library, partial(lines.running, "cumsum")),
    Kernel(lax.cumprod_p, lines.suit_library, partial(lines.running, "cumprod")),
]


def kernels_for(build: Build) -> list[Kernel]:
    return FORMS + LIBRARY * build.is_local
