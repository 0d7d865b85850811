"""A copy of a call that has its tensors' metadata and none of their storages.

Planning runs much of PyTorch's Python code. If that saw the real tensors, one reference cycle or
stored traceback would keep dead values live, and so change what is compiled.
"""

import torch

from deferfuse.graph.arrays import ArrayType
from deferfuse.record.host_memory import view_like
from deferfuse.record.operators import map_tensors
from deferfuse.record.signature import Call, storage_id


class _MetaDoor:
    def __init__(self, bases: dict[int, ArrayType]) -> None:
        self._bases = bases

    def holds(self, tensor: torch.Tensor) -> bool:
        return tensor.is_meta

    def base_of(self, tensor: torch.Tensor) -> ArrayType:
        return self._bases[storage_id(tensor)]


def twin_of(call: Call) -> Call:
    """Its `tensors` are on the meta device, in the same order."""
    storages = [torch.UntypedStorage(base.nbytes, device="meta") for base in call.bases]
    made: dict[int, torch.Tensor] = {}

    def twin(tensor: torch.Tensor) -> torch.Tensor:
        if not call.door.holds(tensor):
            return tensor.clone()
        if id(tensor) not in made:
            storage = storages[call.operand_of(tensor)]
            made[id(tensor)] = view_like(storage, tensor, int(tensor.storage_offset()))
        return made[id(tensor)]

    bases = {storage._cdata: base for storage, base in zip(storages, call.bases, strict=True)}
    return Call(call.operator, map_tensors(twin, call.values), _MetaDoor(bases))
