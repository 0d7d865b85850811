"""Entries whose results are not unique or not defined, and the part of them that is."""

# Two orders of rounding differ from each other by more than either does from the truth. So a
# result also passes if, measured from a float64 run in units of the tolerance, its worst element
# is within 1, or within this many times the CPU's own worst.
ROUNDING_FACTOR = 4
ROUNDING = "differs by the order of rounding: judged against a float64 run"
RANDOM = "draws random numbers: sizes, dtypes and strides are compared"
_UNINITIALIZED = "holds uninitialized memory: sizes, dtypes and strides are compared"


def _nothing(results, sample):
    return []


def _kept_elements(results, sample):
    count = min(results[0].numel(), sample.arguments[0].numel())
    return [results[0].as_strided((count,), (1,))]


def _eigenvalues_and_magnitudes(results, sample):
    return [results[0], results[1].abs()]


def _singular_values_and_product(results, sample):
    left, values, right = results
    right = right.mH if sample.entry.name == "svd" else right
    count = values.shape[-1]
    return [values, (left[..., :count] * values.unsqueeze(-2)) @ right[..., :count, :]]


def _argument(sample, position, name, default):
    given = sample.arguments[position:]
    return given[0] if given else sample.keywords.get(name, default)


def _selected(sample, indices, dim):
    """What the indices point at, and how many of them differ. Ties may be broken either way."""
    return [sample.arguments[0].gather(dim, indices), indices.sort(dim).values.diff(dim=dim) != 0]


def _top_values(results, sample):
    values, indices = results
    if values.dim() == 0:
        return results
    dim = _argument(sample, 2, "dim", -1)
    chosen, distinct = _selected(sample, indices, dim)
    ordered = values if _argument(sample, 4, "sorted", True) else values.sort(dim).values
    return [ordered, chosen == values, distinct]


def _sorted_values(results, sample):
    if sample.keywords.get("stable") or results[-1].dim() == 0:
        return results
    return [*results[:-1], *_selected(sample, results[-1], _argument(sample, 1, "dim", -1))]


def _value_at_index(dim_position):
    def defined(results, sample):
        source = sample.arguments[0]
        if len(results) == 1 or source.dim() == 0:
            return results
        values, indices = results
        dim = _argument(sample, dim_position, "dim", -1)
        indices = indices if indices.dim() == source.dim() else indices.unsqueeze(dim)
        return [values, source.gather(dim, indices)]

    return defined


_TIES = "any index of an equal value is right: the values at the indices are compared"
_PHASES = "vectors are unique up to a phase: "
_EMPTY = ("empty", "empty_like", "empty_strided", "empty_permuted", "new_empty")
# For each entry: why, and a function from its flat results on the CPU to what is compared.
DEFINED_PARTS = {
    **dict.fromkeys((*_EMPTY, "new_empty_strided"), (_UNINITIALIZED, _nothing)),
    **dict.fromkeys(("resize_", "resize_as_"), ("new elements are uninitialized", _kept_elements)),
    **dict.fromkeys(
        ("linalg.eig", "linalg.eigh"),
        (_PHASES + "their magnitudes are compared", _eigenvalues_and_magnitudes),
    ),
    **dict.fromkeys(
        ("svd", "linalg.svd"),
        (_PHASES + "the values and the product are compared", _singular_values_and_product),
    ),
    "topk": (_TIES, _top_values),
    **dict.fromkeys(("sort", "argsort"), (_TIES, _sorted_values)),
    "kthvalue": (_TIES, _value_at_index(2)),
    **dict.fromkeys(("median", "nanmedian", "mode"), (_TIES, _value_at_index(1))),
}


def defined_part(results, sample):
    """`results` are the op's own, flat and on the CPU."""
    if sample.entry.full_name not in DEFINED_PARTS or not results:
        return results
    return DEFINED_PARTS[sample.entry.full_name][1](results, sample)
