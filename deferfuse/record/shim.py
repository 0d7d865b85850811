"""Builds the C++ shim against the installed torch, once, and loads it."""

import contextlib
import fcntl
import hashlib
import importlib.util
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path
from types import ModuleType

import torch

from deferfuse import config
from deferfuse.errors import DeviceUnavailableError

_SOURCES = Path(__file__).with_name("csrc")
_SUPPORTED = ((2, 11), (2, 14))
_WITHOUT_IT = "Without it, `with deferfuse.defer_and_fuse():` runs its ops one by one."


def check_torch_version() -> None:
    release = tuple(int(part) for part in str(torch.__version__).split(".")[:2])
    oldest, newest = _SUPPORTED
    if not oldest <= release <= newest:
        low, high = (".".join(map(str, bound)) for bound in _SUPPORTED)
        raise DeviceUnavailableError(
            f"deferfuse supports torch {low} to {high}, but {torch.__version__} is installed. "
            f"Install one of those, for example with `pip install 'torch=={high}.*'`."
        )


def _xla_headers() -> Path:
    """Found without importing jaxlib, which a program that never uses the device is spared."""
    package = importlib.util.find_spec("jaxlib")
    if package is None or package.origin is None:
        raise DeviceUnavailableError("The tpu device needs jaxlib. Install it: `pip install jax`.")
    return Path(package.origin).with_name("include")


def library_path() -> Path:
    """Where the shim for this torch, this XLA, this Python and these sources is kept."""
    digest = hashlib.sha256(f"{torch.version.git_version}{sysconfig.get_platform()}".encode())
    for source in (*sorted(_SOURCES.rglob("*.[ch]*")), _xla_headers() / "xla/ffi/api/c_api.h"):
        digest.update(source.read_bytes())
    name = f"torch-{torch.__version__}-{sys.implementation.cache_tag}-{digest.hexdigest()[:16]}"
    return _cache_folder() / name / "deferfuse_shim.so"


def _cache_folder() -> Path:
    with contextlib.suppress(OSError, RuntimeError):
        folder = config.user_cache_folder() / "shim"
        folder.mkdir(parents=True, exist_ok=True)
        if os.access(folder, os.W_OK) or any(folder.iterdir()):
            return folder
    # Containers often run with no home. What is loaded from here must be the user's own.
    folder = Path(tempfile.gettempdir()) / f"deferfuse-shim-{os.getuid()}"
    folder.mkdir(mode=0o700, exist_ok=True)
    if folder.lstat().st_uid != os.getuid():
        raise PermissionError(f"{folder} belongs to another user")
    return folder


def _command(output: Path) -> list[str]:
    compiler = config.compiler()
    if shutil.which(compiler[0]) is None:
        raise DeviceUnavailableError(
            f"The tpu device needs a C++ compiler once, and `{compiler[0]}` was not found. "
            "Install one (`apt install g++`), or name it in the CXX variable. " + _WITHOUT_IT
        )
    # It takes a while to import, and a shim that is built already does not need it.
    from torch.utils import cpp_extension

    headers = [*cpp_extension.include_paths(), sysconfig.get_path("include"), _xla_headers()]
    return [
        *compiler,
        *("-std=c++20", "-O2", "-DNDEBUG", "-w", "-shared", "-fPIC", "-fvisibility=hidden"),
        f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
        *(f"-isystem{folder}" for folder in headers),
        str(_SOURCES / "shim.cpp"),
        *(f"-L{folder}" for folder in cpp_extension.library_paths()),
        *("-lc10", "-ltorch_cpu", "-ltorch_python"),
        *("-o", str(output)),
    ]


def _is_whole(library: Path) -> bool:
    """It ends with the hash of the rest. Loading one that was cut short would kill the process."""
    data, size = library.read_bytes() if library.exists() else b"", hashlib.sha256().digest_size
    return hashlib.sha256(data[:-size]).digest() == data[-size:]


def _build(library: Path) -> None:
    library.parent.mkdir(parents=True, exist_ok=True)
    # The kernel drops this lock when its holder dies, so a killed build leaves nothing stale.
    with open(library.with_name("lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if _is_whole(library):
            return
        for leftover in library.parent.glob("*.partial"):
            leftover.unlink()
        partial = library.with_name(f"{os.getpid()}.partial")
        command = _command(partial)
        print(
            f"deferfuse: building the tpu device for torch {torch.__version__}. "
            "This happens once, and takes under a minute.",
            file=sys.stderr,
        )
        result = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if result.returncode != 0 or not partial.exists():
            raise DeviceUnavailableError(
                f"`{command[0]}` could not build the tpu device. It needs a C++20 compiler (g++ 11 "
                "or later; set CXX to choose) and Python's headers (`apt install python3-dev`). "
                f"{_WITHOUT_IT}\n{result.stderr[-2000:]}"
            )
        with partial.open("ab") as file:
            file.write(hashlib.sha256(partial.read_bytes()).digest())
        partial.replace(library)


def load() -> ModuleType:
    """Return the shim, building it first if need be."""
    check_torch_version()
    try:
        library = library_path()
        if not _is_whole(library):
            _build(library)
    except OSError as error:
        raise DeviceUnavailableError(
            f"The tpu device could not be built: {error}. Set XDG_CACHE_HOME to a writable folder."
        ) from error
    specification = importlib.util.spec_from_file_location("deferfuse_shim", library)
    assert specification is not None and specification.loader is not None
    try:
        module = importlib.util.module_from_spec(specification)
        specification.loader.exec_module(module)
    except ImportError as error:
        raise DeviceUnavailableError(
            f"The tpu device could not be loaded: {error}. Delete {library.parent} to rebuild it."
        ) from error
    return module
