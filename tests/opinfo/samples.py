"""The installed PyTorch's OpInfo entries, their samples, and copies of those on either device."""

import random
import sys
from collections import Counter
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import torch
from torch.testing._internal.common_utils import noncontiguous_like

# That import forbids setting `torch.backends`' flags, which other tests in the process go on to do.
torch.backends.flags_frozen.__globals__["__allow_nonbracketed_mutation_flag"] = True

# Entries whose second argument PyTorch wants on the CPU, whatever the device of the first.
_HOST_ARGUMENT = {"tensor_split"}


@cache
def entries():
    from torch.testing._internal.common_methods_invocations import op_db

    # The wrapper restores the generator, which would hide that a sample drew random numbers.
    for name, module in list(sys.modules.items()):
        if name.startswith("torch.testing._internal") and "wrapper_set_seed" in vars(module):
            module.wrapper_set_seed = lambda op, *arguments, **keywords: op(*arguments, **keywords)
    return {entry.full_name: entry for entry in op_db}


def map_leaves(function, value):
    if isinstance(value, dict):
        return {name: map_leaves(function, item) for name, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map_leaves(function, item) for item in value)
    return function(value)


def map_tensors(function, value):
    return map_leaves(lambda leaf: function(leaf) if torch.is_tensor(leaf) else leaf, value)


def leaves(value):
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return [leaf for item in value for leaf in leaves(item)]
    return [value]


def tensors(value):
    return [leaf for leaf in leaves(value) if torch.is_tensor(leaf)]


def _whole_storage(tensor):
    return torch.empty(0, dtype=tensor.dtype).set_(tensor.untyped_storage())


def _copier(originals, device):
    """A function that copies these tensors with their strides, offsets and shared memory."""
    users = Counter(
        each.untyped_storage()._cdata for each in originals if each.layout == torch.strided
    )
    storages, copies = {}, {}

    def copy_data(tensor):
        if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_meta:
            return tensor if tensor.is_meta else tensor.to(device, copy=True)
        storage = tensor.untyped_storage()
        is_plain = tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg()
        if is_plain and users[storage._cdata] == 1 and storage.nbytes() == tensor.nbytes:
            return tensor.to(device, copy=True)
        if storage._cdata not in storages:
            storages[storage._cdata] = _whole_storage(tensor).to(device, copy=True)
        view = storages[storage._cdata].view(tensor.dtype)
        view = view.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
        view = view.conj() if tensor.is_conj() else view
        return (view._neg_view() if tensor.is_neg() else view).detach()

    def copy(tensor):
        if id(tensor) not in copies:
            copies[id(tensor)] = copy_data(tensor.detach()).requires_grad_(tensor.requires_grad)
        return copies[id(tensor)]

    return copy


@dataclass(frozen=True)
class Sample:
    entry: object
    number: int
    arguments: tuple
    keywords: dict
    # Reduces the results to the part whose gradient is defined.
    differentiable_part: object
    broadcasts_input: bool

    @classmethod
    def of(cls, entry, number, sample):
        # Some generators go on to change the lists and dictionaries that they have yielded.
        parts = map_leaves(lambda leaf: leaf, ((sample.input, *sample.args), sample.kwargs))
        return cls(entry, number, *parts, sample.output_process_fn_grad, sample.broadcasts_input)

    def tensors(self):
        return tensors((self.arguments, self.keywords))

    def _map(self, function):
        arguments, keywords = map_leaves(function, (self.arguments, self.keywords))
        return replace(self, arguments=arguments, keywords=keywords)

    def to(self, device):
        copy = _copier(self.tensors(), device)
        moved = self._map(lambda leaf: copy(leaf) if torch.is_tensor(leaf) else leaf)
        if "device" in self.keywords or (self.entry.is_factory_function and not self.tensors()):
            moved.keywords["device"] = device
        if self.entry.name in _HOST_ARGUMENT:
            arguments = (moved.arguments[0], *self.arguments[1:])
            return replace(moved, arguments=arguments)
        return moved

    def pending(self):
        """In a block, give each storage a deferred write that changes no value."""
        for tensor in self.tensors():
            if tensor.layout == torch.strided and tensor.is_cpu and not tensor.is_quantized:
                whole = _whole_storage(tensor)
                if whole.dtype in (torch.uint16, torch.uint32, torch.uint64):
                    whole = whole.view(torch.uint8)  # the CPU cannot flip them
                whole.copy_(whole.flip(0).flip(0))
        return self

    def noncontiguous(self):
        def spread(leaf):
            is_dense = torch.is_tensor(leaf) and leaf.layout == torch.strided
            return noncontiguous_like(leaf) if is_dense else leaf

        return self._map(spread)

    def in_double_precision(self):
        def wider(dtype):
            if dtype.is_complex:
                return torch.complex128
            return torch.float64 if dtype.is_floating_point else dtype

        def widen(leaf):
            if torch.is_tensor(leaf):
                return leaf.detach().to(wider(leaf.dtype)).requires_grad_(leaf.requires_grad)
            return wider(leaf) if isinstance(leaf, torch.dtype) else leaf

        return self._map(widen)

    def __str__(self):
        def describe(leaf):
            if not torch.is_tensor(leaf):
                return leaf
            strided = leaf.layout == torch.strided and not leaf.is_contiguous()
            kind = str(leaf.dtype).removeprefix("torch.")
            return f"{kind}{list(leaf.shape)}{leaf.stride() if strided else ''}"

        shown = self._map(describe)
        parts = [*map(str, shown.arguments), *(f"{k}={v}" for k, v in shown.keywords.items())]
        return f"#{self.number}({', '.join(parts)})".replace("'", "")


def _seed_generators(seed):
    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)


def samples_of(entry, dtype, seed, requires_grad=False):
    _seed_generators(seed)
    made = entry.sample_inputs_func(entry, "cpu", dtype, requires_grad)
    return [Sample.of(entry, number, sample) for number, sample in enumerate(made)]


def error_samples_of(entry, seed):
    if entry.error_inputs_func is None:
        return []
    _seed_generators(seed)
    made = entry.error_inputs_func(entry, "cpu")
    return [Sample.of(entry, number, each.sample_input) for number, each in enumerate(made)]


def choose(items, count, seed):
    if count is None or len(items) <= count:
        return items
    return [items[index] for index in sorted(random.Random(seed).sample(range(len(items)), count))]
