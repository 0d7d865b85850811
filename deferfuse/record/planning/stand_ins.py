"""A copy of a call that has its tensors' metadata and none of their storages.

Planning runs much of PyTorch's Python code. If that saw the real tensors, one reference cycle or
stored traceback would keep dead values live, and so change what is compiled.
"""

import torch

from deferfuse.compat.torch_internals import storage_id
from deferfuse.record.call import NUMBER, Call
from deferfuse.record.host_memory import view_like
from deferfuse.record.operators import map_tensors


class StandIn:
    """Its `tensors` view the operands, on the meta device. Any CPU tensor is read as a number."""

    def __init__(self, call: Call) -> None:
        self.operator, self.bases = call.operator, call.bases
        self.tensors: list[torch.Tensor] = []
        self._operands: dict[int, int] = {}
        storages = [torch.UntypedStorage(base.nbytes, device="meta") for base in call.bases]
        roles, made = iter(call.roles), {}

        def replace(tensor: torch.Tensor) -> torch.Tensor:
            if (role := next(roles)) == NUMBER:
                return tensor.clone()
            if id(tensor) not in made:
                made[id(tensor)] = view_like(storages[role], tensor, int(tensor.storage_offset()))
            self.tensors.append(made[id(tensor)])
            self._operands[storage_id(self.tensors[-1])] = role
            return self.tensors[-1]

        self.values = map_tensors(replace, call.values)

    def operand_of(self, tensor: torch.Tensor) -> int:
        return self._operands[storage_id(tensor)]
