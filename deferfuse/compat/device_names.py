"""Changes to `torch.device`, which is written in C++ and takes no patch in the usual way."""

import ctypes
import gc
from typing import Any

from deferfuse.errors import DeviceUnavailableError

# c10::Device::Device(const std::string&)
_PARSER = "_ZN3c106DeviceC1ERKNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEE"


def parse_cuda_as_device(shim: Any) -> None:
    """Hundreds of functions take a device's name. Wrapping them would slow each call, and a
    `TorchFunctionMode` every op. They share one parser, whose calls the shim redirects."""
    for library in ("/libtorch_python.so", "/libtorch_cpu.so"):
        if not shim.parse_cuda_as_device(library, _PARSER):
            raise DeviceUnavailableError(
                'With this build of torch, "cuda" cannot mean the tpu device. '
                'Change it to "tpu" in the script, and run that with python.'
            )


def set_on_builtin(kind: type, name: str, value: Any) -> None:
    (members,) = gc.get_referents(vars(kind))
    members[name] = value
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(kind))
