"""The size of the result, for common ops that do not just copy sizes from their arguments.

Each rule is for a call that the CPU has accepted, and gets views in place of tensors. It may be
traced, and must then take another branch for any sizes that the CPU would refuse, unless they are
equal or ordered in another way. It returns None for a call that it does not cover, and a list
if the results differ in their sizes.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from deferfuse.compat.torch_internals import Op
from deferfuse.graph.arrays import Sizes, View, dense_strides
from deferfuse.graph.traces import Traced
from deferfuse.ops.nn.spatial import per_axis
from deferfuse.ops.registry import Arguments, aten


def _joined(call: Arguments) -> Sizes:
    # A tensor of shape (0,) may be joined to tensors of any shape.
    shapes = [each.shape for each in call["tensors"] if each.shape != (0,)] or [(0,)]
    axis = call["dim"] % len(shapes[0])
    return *shapes[0][:axis], sum(shape[axis] for shape in shapes), *shapes[0][axis + 1 :]


def _stacked(call: Arguments) -> Sizes:
    shape = call["tensors"][0].shape
    axis = call["dim"] % (len(shape) + 1)
    return *shape[:axis], len(call["tensors"]), *shape[axis:]


def _repeated(call: Arguments) -> Sizes:
    shape, repeats = call["self"].shape, call["repeats"]
    shape = (1,) * (len(repeats) - len(shape)) + shape
    return tuple(size * times for size, times in zip(shape, repeats, strict=True))


def _padded(call: Arguments, name: str = "pad") -> Sizes | None:
    shape, pads = list(call["self"].shape), call[name]
    for place, pad in enumerate(pads):
        shape[-1 - place // 2] += pad
    return tuple(shape) if all(pad >= 0 for pad in pads) else None


def _counted(call: Arguments) -> Sizes | None:
    start, end, step = call.get("start", 0), call["end"], call.get("step", 1)
    is_whole = all(type(each) in (int, Traced) for each in (start, end, step))
    is_exact = call["dtype"] in (None, torch.int32, torch.int64, torch.float32, torch.float64)
    if is_whole and is_exact and step > 0 and 0 <= start < end < 2**24:
        return ((end - start + step - 1) // step,)
    return None


def _windows(sizes: Sizes, kernel: Sequence[int], call: Arguments) -> Sizes | None:
    """How many windows fit along each axis, unless none does."""
    options = call["stride"] or kernel, call["padding"], call.get("dilation", [1])
    counts = []
    for size, *window in zip(sizes, *(per_axis(each, len(sizes)) for each in (kernel, *options))):  # noqa: B905
        width, stride, padding, dilation = window
        if (room := size + 2 * padding - dilation * (width - 1)) < 1:
            return None
        counts.append((room - 1) // stride + 1)
    return tuple(counts)


def _is_row_major(view: View) -> bool:
    return view.strides == dense_strides(view.shape, range(len(view.shape)))


def _convolved(call: Arguments) -> Sizes | None:
    """With other layouts, the sizes would choose the CPU's kernel, and the kernel the result's."""
    source, weight, bias = call["input"], call["weight"], call.get("bias")
    outputs, inputs, *kernel = weight.shape
    fits = source.shape[1] == inputs * call["groups"] and not outputs % call["groups"]
    fits = fits and (bias is None or bias.shape == (outputs,))
    if call["transposed"] or not (fits and _is_row_major(source) and _is_row_major(weight)):
        return None
    counts = _windows(source.shape[2:], kernel, call)
    return counts and (source.shape[0], outputs, *counts)


def _pooled(call: Arguments) -> Sizes | None:
    shape = call["self"].shape
    counts = None if call["ceil_mode"] else _windows(shape[-2:], call["kernel_size"], call)
    return counts and (*shape[:-2], *counts)


def _pooled_backward(call: Arguments) -> Sizes | None:
    shape = _pooled(call)
    fits = all(call[name].shape == shape for name in ("grad_output", "indices") if name in call)
    return call["self"].shape if fits else None


def _convolved_backward(call: Arguments) -> list[Sizes] | None:
    weight = call["weight"].shape
    fits = call["grad_output"].shape == _convolved(call)
    return [call["input"].shape, weight, weight[:1]] if fits else None


def _replicated(call: Arguments) -> Sizes | None:
    return _padded(call, "padding") if _is_row_major(call["self"]) else None


def _reflected(call: Arguments) -> Sizes | None:
    fits = all(pad < call["self"].shape[-1 - at // 2] for at, pad in enumerate(call["padding"]))
    return _replicated(call) if fits else None


def _with_length(call: Arguments, length: Callable[[int], int | None]) -> Sizes | None:
    """For a transform along one axis."""
    shape, axis = call["self"].shape, call["dim"][0]
    found = length(shape[axis]) if len(call["dim"]) == 1 else None
    return None if found is None else (*shape[:axis], found, *shape[axis + 1 :])


def _half_spectrum(call: Arguments) -> Sizes | None:
    return _with_length(call, lambda size: size // 2 + 1 if call["onesided"] else size)


def _real_signal(call: Arguments) -> Sizes | None:
    length = call["last_dim_size"]
    return _with_length(call, lambda size: length if size == length // 2 + 1 else None)


def _overlap_added(call: Arguments) -> Sizes | None:
    shape, size = tuple(call["input_sizes"]), call["size"]
    if not shape or shape[axis := call["dim"] % len(shape)] < size:
        return None
    count = (shape[axis] - size) // call["step"] + 1
    fits = call["grad_in"].shape == (*shape[:axis], count, *shape[axis + 1 :], size)
    return shape if fits else None


# These check all that the CPU does, so sizes may be ordered in any way. Their numbers stay fixed.
WINDOWS: dict[Op, Callable[[Arguments], Any]] = {
    aten.convolution.default: _convolved,
    aten.convolution_backward.default: _convolved_backward,
    aten.max_pool2d_with_indices.default: _pooled,
    aten.max_pool2d_with_indices_backward.default: _pooled_backward,
    aten.avg_pool2d.default: _pooled,
    aten.avg_pool2d_backward.default: _pooled_backward,
    **{getattr(aten, f"reflection_pad{rank}d").default: _reflected for rank in (1, 2, 3)},
    **{getattr(aten, f"replication_pad{rank}d").default: _replicated for rank in (1, 2, 3)},
    aten._fft_c2c.default: lambda call: _with_length(call, lambda size: size),
    aten._fft_r2c.default: _half_spectrum,
    aten._fft_c2r.default: _real_signal,
    aten.unfold_backward.default: _overlap_added,
}
RULES: dict[Op, Callable[[Arguments], Any]] = {
    **WINDOWS,
    aten.cat.default: _joined,
    aten.stack.default: _stacked,
    aten.repeat.default: _repeated,
    aten.constant_pad_nd.default: _padded,
    aten.isin.Tensor_Tensor: lambda call: call["elements"].shape,
    **dict.fromkeys((aten.arange.default, aten.arange.start, aten.arange.start_step), _counted),
}
