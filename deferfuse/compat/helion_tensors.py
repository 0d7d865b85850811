"""The private class in which Helion's launcher takes and gives JAX arrays."""

from typing import Any

import torch


def wrap(jax_export: Any, array: Any) -> torch.Tensor:
    return jax_export._JaxExportTensor.from_jax(array, device=torch.device("cpu"))


def unwrap(tensor: Any) -> Any:
    return tensor._jax_arr
