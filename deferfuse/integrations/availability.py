"""Transformers remembers which devices there are, and may look before the program has asked."""

from types import ModuleType

from deferfuse.frontends.device import request


def adapt(module: ModuleType) -> None:
    def forget() -> None:
        for name, function in vars(module).copy().items():
            if "torch" in name and hasattr(function, "cache_clear"):
                function.cache_clear()

    request.when_asked(forget)
