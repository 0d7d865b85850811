"""When a result from the device counts as the CPU's."""

import torch
from torch.testing._comparison import default_tolerances
from torch.testing._internal.common_device_type import precisionOverride, toleranceOverride

from tests.opinfo.definedness import ROUNDING_FACTOR
from tests.support import significant_strides

# Tolerances that an OpInfo declares for these suites are about other backends.
_OTHER_BACKENDS = ("Consistency", "Inductor", "Cuda", "NNC", "Jit", "MPS")


class Mismatch(Exception):
    pass


def _declared_overrides(entry, dtype):
    for decorator in entry.decorators:
        if not hasattr(decorator, "decorators"):
            yield decorator
        elif (
            decorator.device_type in (None, "cpu")
            and (decorator.dtypes is None or dtype in decorator.dtypes)
            and not any(word in (decorator.cls_name or "") for word in _OTHER_BACKENDS)
            and decorator.active_if is True
        ):
            yield from decorator.decorators


def tolerances(entry, dtype):
    """`assert_close`'s (rtol, atol), or what the entry declares for the CPU if that is wider."""
    relative, absolute = default_tolerances(dtype)
    for override in _declared_overrides(entry, dtype):
        if isinstance(override, toleranceOverride) and dtype in override.d:
            relative = max(relative, override.d[dtype].rtol)
            absolute = max(absolute, override.d[dtype].atol)
        elif isinstance(override, precisionOverride) and dtype in override.d:
            absolute = max(absolute, override.d[dtype])
    return relative, absolute


def compare_metadata(got, wanted):
    if not torch.is_tensor(wanted) or not torch.is_tensor(got):
        if type(got) is not type(wanted):
            raise Mismatch(f"a {type(got).__name__} for a {type(wanted).__name__}")
        return
    for name in ("dtype", "shape", "layout", "requires_grad"):
        if getattr(got, name) != getattr(wanted, name):
            raise Mismatch(f"{name} {getattr(got, name)} for {getattr(wanted, name)}")
    has_strides = wanted.layout == torch.strided and wanted.numel()
    if has_strides and significant_strides(got) != significant_strides(wanted):
        raise Mismatch(f"strides {got.stride()} for {wanted.stride()} of {list(got.shape)}")


def compare_values(entry, got, wanted):
    if isinstance(wanted, float | complex):
        got, wanted = torch.tensor(got), torch.tensor(wanted)
    if not torch.is_tensor(wanted):
        if got != wanted:
            raise Mismatch(f"{got!r} for {wanted!r}")
        return
    relative, absolute = tolerances(entry, wanted.dtype)
    try:
        torch.testing.assert_close(got, wanted, rtol=relative, atol=absolute, equal_nan=True)
    except AssertionError as error:
        text = " ".join(str(error).split()[3:]).replace("Greatest ", "").replace(" difference", "")
        raise Mismatch(text) from None


def differs_by_rounding(entry, got, wanted, exact):
    if not torch.is_tensor(wanted) or not (wanted.is_floating_point() or wanted.is_complex()):
        return False
    if exact.shape != wanted.shape or exact.dtype == wanted.dtype:
        return False
    relative, absolute = tolerances(entry, wanted.dtype)
    agrees = torch.isclose(got, wanted, relative, absolute, equal_nan=True)

    def errors(values):
        return (values.to(exact.dtype) - exact).abs() / (absolute + relative * exact.abs())

    worst_on_cpu = errors(wanted).nan_to_num(0, posinf=0).max().item()
    agrees |= torch.isclose(got, exact.to(got.dtype), 0, 0, equal_nan=True)
    return bool((agrees | (errors(got) <= max(1, ROUNDING_FACTOR * worst_on_cpu))).all())
