"""vLLM's quantized linear layers, on deferfuse's products."""

from typing import Any

from deferfuse.compat import patches
from deferfuse.serving import quantized


class DeferfuseProducts:
    """vLLM makes a kernel for each layer, and logs its name. Nothing calls this one."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        pass

    def input_quant_key(self) -> None:
        """The layer before must not quantize its result for it."""


def register() -> None:
    for chooser in patches.VLLM_KERNELS:
        chooser.replace(lambda _: lambda *arguments, **keywords: DeferfuseProducts)
    for rearranges, multiplies in patches.VLLM_QUANTIZED:
        rearranges.replace(lambda _: quantized.prepare)
        multiplies.replace(lambda _: quantized.multiply)
