"""Ray Train takes the device for a worker that holds a `TPU`, once it finds TorchTPU's package."""

from types import ModuleType

from deferfuse.compat import patches


def adapt(module: ModuleType) -> None:
    patches.RAY_AVAILABLE.replace(lambda _: lambda manager: True, module)
    # Importing torch has registered the process group's backend.
    patches.RAY_BACKEND.replace(lambda _: classmethod(lambda manager: None), module)
