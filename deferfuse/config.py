"""Every environment variable that deferfuse reads or sets.

They are read on first use of the device, not at import, so that a bad value cannot break
`import torch`.
"""

import contextlib
import os
import re
import shlex
from collections.abc import Iterator, Mapping
from pathlib import Path

from deferfuse.errors import ConfigurationError

DEVICE_NAME = "tpu"  # on every platform
EXCESS_PRECISION = "xla_allow_excess_precision"
BACKEND_NAME = "tpu_dist"
PLATFORMS = ("tpu", "cuda", "cpu")
CHOSEN_CHIPS = ("TPU_VISIBLE_DEVICES", "TPU_VISIBLE_CHIPS")
# libtpu has two names for each, and Kubernetes and Ray set the second for a whole host.
SLICE_BOUNDS = ("TPU_PROCESS_BOUNDS", "TPU_HOST_BOUNDS")
CHIP_BOUNDS = ("TPU_CHIPS_PER_PROCESS_BOUNDS", "TPU_CHIPS_PER_HOST_BOUNDS")
_TRUE = ("1", "true", "t", "yes", "y", "on")
_TIER3_ROOT = "TORCH_TPU_TIER3_COMPILATION_CACHE_ROOT"
_FALSE = ("0", "false", "f", "no", "n", "off")
_UNITS = {"": 1, "k": 2**10, "m": 2**20, "g": 2**30, "t": 2**40}


def _text(name: str) -> str:
    text = os.environ.get(name, "").strip()
    # Environment files and Windows shells pass quotes along.
    if len(text) >= 2 and text[0] == text[-1] and text[0] in "'\"":
        return text[1:-1].strip()
    return text


def _refuse(name: str, expected: str) -> ConfigurationError:
    return ConfigurationError(f"{name}={os.environ[name]!r} is not valid. Set it to {expected}.")


def _boolean(name: str, default: bool) -> bool:
    text = _text(name).lower()
    if not text:
        return default
    if text not in _TRUE + _FALSE:
        raise _refuse(name, "1 or 0 (also true/false, yes/no, on/off)")
    return text in _TRUE


def parse_size(text: str) -> int | None:
    match = re.fullmatch(r"(\d+(?:\.\d+)?)\s*([kmgt]?)(?:i?b)?", text.strip().lower())
    return int(float(match[1]) * _UNITS[match[2]]) if match else None


def _size(name: str, default: int) -> int:
    size = parse_size(_text(name)) if _text(name) else default
    if size is None:
        raise _refuse(name, "a size such as 500MB or 2GiB")
    return size


def has_own_variable() -> bool:
    return any(_text(name) for name in os.environ if name.startswith(("TORCH_TPU_", "DEFERFUSE_")))


def cuda_packages() -> list[str]:
    """Nothing, unless `deferfuse run` has started this process or one before it."""
    return _text("DEFERFUSE_CUDA_FOR").replace(",", " ").split()


def variables_to_run(package: str | None) -> dict[str, str]:
    """What `deferfuse run` sets, for a script or for a module of this package."""
    return {
        "DEFERFUSE_CUDA_FOR": ",".join([package or "__main__", *cuda_packages()]),
        "TORCH_TPU_DEFER_AND_FUSE": _text("TORCH_TPU_DEFER_AND_FUSE") or "1",
        "TORCH_DEVICE_BACKEND_AUTOLOAD": "1",
    }


def defer_and_fuse() -> bool:
    return _boolean("TORCH_TPU_DEFER_AND_FUSE", False)


def launch_blocking() -> bool:
    return _boolean("TORCH_TPU_LAUNCH_BLOCKING", False)


def fast_path() -> bool:
    return _boolean("DEFERFUSE_FAST_PATH", True)


def dynamic_shapes() -> bool:
    return _boolean("DEFERFUSE_DYNAMIC_SHAPES", True)


def platform() -> str | None:
    text = _text("DEFERFUSE_PLATFORM").lower()
    if text and text not in PLATFORMS:
        raise _refuse("DEFERFUSE_PLATFORM", "one of " + ", ".join(PLATFORMS))
    return text or None


def may_use_gpu() -> bool:
    return _text("DEFERFUSE_PLATFORM").lower() in ("", "cuda")


def world_size() -> int:
    text = _text("WORLD_SIZE") or "1"
    if not text.isdecimal():
        raise _refuse("WORLD_SIZE", "the number of processes")
    return int(text)


def local_rank() -> int | None:
    text = _text("LOCAL_RANK")
    if text in ("", "-1"):  # libraries write -1 for a process that is on its own
        return None
    if not text.isdecimal():
        raise _refuse("LOCAL_RANK", "this process's number on its machine")
    return int(text)


def claim_local_rank(index: int) -> None:
    if local_rank() is None:
        os.environ["LOCAL_RANK"] = str(index)


def local_world_size() -> int:
    text = _text("LOCAL_WORLD_SIZE")
    return int(text) if text.isdecimal() else (local_rank() or 0) + 1


def visible_gpus() -> list[str]:
    """Nothing, unless the user or a launcher has chosen some."""
    return [each for each in _text("CUDA_VISIBLE_DEVICES").split(",") if each.strip()]


def is_a_process_for_each_chip() -> bool:
    """Whether libtpu's own variables describe a slice so. Kubernetes's have one for each host."""
    sizes = _text("TPU_CHIPS_PER_PROCESS_BOUNDS").replace(" ", "").split(",")
    return is_set("TPU_PROCESS_ADDRESSES") and set(sizes) == {"1"}


def launch_variables() -> dict[str, str]:
    """Those that are set of the variables that describe a job. Whoever uses one checks it."""
    names = (
        *("TORCH_TPU_TOPOLOGY", "TORCH_TPU_SLICEBUILDER_ADDRESSES", "WORLD_SIZE", "RANK"),
        *("TORCH_TPU_BASE_PORT", "TORCH_TPU_DEVICES_PER_HOST"),
        *("NNODES", "NODE_RANK", "MASTER_ADDR", "MASTER_PORT", "JOB_COMPLETION_INDEX"),
        *("TPU_WORKER_HOSTNAMES", "TPU_WORKER_ID", "TPU_TOPOLOGY", *CHOSEN_CHIPS),
    )
    return {name: _text(name) for name in names if _text(name)}


def export(variables: Mapping[str, str]) -> None:
    os.environ.update(variables)


def suggest(variables: Mapping[str, str]) -> None:
    """Export those that are not set."""
    export({name: value for name, value in variables.items() if name not in os.environ})


def own_variables() -> list[str]:
    """Those that are set, for a launcher that does not pass the environment on."""
    return [name for name in os.environ if name.startswith(("DEFERFUSE_", "TORCH_TPU_"))]


@contextlib.contextmanager
def overriding(variables: Mapping[str, str | None]) -> Iterator[None]:
    """Like `defaults`, but these also replace what is set. None unsets."""
    hidden = {name: os.environ.pop(name) for name in variables if name in os.environ}
    try:
        with defaults({name: value for name, value in variables.items() if value is not None}):
            yield
    finally:
        os.environ.update(hidden)


def handshake_stage() -> str:
    variable = "TORCH_TPU_SPMD_HANDSHAKE_STAGE"
    text = _text(variable).upper()
    if text.lower() in ("", *_FALSE):
        return "OFF"
    if text not in ("COMPILE_STAGE", "DISPATCH_STAGE"):
        raise _refuse(variable, "OFF, COMPILE_STAGE or DISPATCH_STAGE")
    return text


def profile_folder() -> str:
    return _text("TORCH_TPU_PROFILER_OUTPUT_DIR")


def profile_session() -> str:
    variable = "TORCH_TPU_XPROF_SESSION_ID"
    if not re.fullmatch(r"(\w[\w.:-]*)?", _text(variable)):
        raise _refuse(variable, "a name of letters, digits, dots and dashes")
    return _text(variable)


def network_interface() -> str | None:
    """The interface through which ranks on several hosts talk, if the user has named one."""
    return _text("GLOO_SOCKET_IFNAME").partition(",")[0] or None


def tier1_size() -> int:
    return _size("DEFERFUSE_TIER1_SIZE", 2**30)


def tier2_size() -> int:
    return _size("DEFERFUSE_TIER2_SIZE", 2**30)


def tier3_size() -> int:
    return _size("DEFERFUSE_TIER3_SIZE", 10 * 2**30)


def user_cache_size() -> int:
    """0 if the user has turned it off, or tier 3, whose place it takes."""
    is_on = _boolean("DEFERFUSE_USER_CACHE", True) and not _text(_TIER3_ROOT)
    return _size("DEFERFUSE_USER_CACHE_SIZE", 2 * 2**30) if is_on else 0


def kv_cache_size() -> int | None:
    return _size("DEFERFUSE_KV_CACHE_SIZE", 0) or None


def tier2_name(default: str | None) -> str | None:
    variable = "TORCH_TPU_TIER2_COMPILATION_CACHE"
    text = _text(variable)
    if text.lower() in ("disabled", *_FALSE):
        return None
    if text and (not re.fullmatch(r"[\w.@+ -]{1,200}", text) or not text.strip(".")):
        raise _refuse(variable, "a name of letters, digits, dots and dashes, or `disabled`")
    return text or default


def tier3_root() -> str | None:
    """A URL, or an absolute path."""
    variable = _TIER3_ROOT
    text = _text(variable).removeprefix("file://")
    if text.lower() in ("", "disabled", *_FALSE):
        return None
    protocol, separator, rest = text.partition("://")
    if not separator and not re.match(r"\w{2,}:/", text):
        return os.path.abspath(os.path.expanduser(text))
    import fsspec

    if protocol.lower().rpartition("::")[2] not in fsspec.available_protocols() or not rest:
        raise _refuse(
            variable, "a folder, or a URL such as gs://bucket/folder or s3://bucket/folder"
        )
    return f"{protocol.lower()}://{rest}"


def compiler() -> list[str]:
    """The command that builds the shim."""
    return shlex.split(_text("CXX")) or ["c++"]


def user_cache_folder() -> Path:
    return Path(_text("XDG_CACHE_HOME") or "~/.cache").expanduser() / "deferfuse"


def libtpu_flags() -> str:
    return _text("LIBTPU_INIT_ARGS")


def xla_flags() -> str:
    return f"{_text('XLA_FLAGS')} {libtpu_flags()}"


def prepare_gcsfs() -> dict[str, str]:
    """Keep gcsfs from sending usage reports, and return the options to open it with."""
    os.environ.setdefault("GCSFS_NO_TELEMETRY", "1")
    # A search for credentials would ask a metadata server.
    return {"token": "anon"} if _text("STORAGE_EMULATOR_HOST") else {}


def keep_libtpu_offline() -> None:
    """Without a chip, libtpu would ask a cloud metadata server where it is."""
    os.environ.setdefault("TPU_SKIP_MDS_QUERY", "1")


def is_set(*names: str) -> bool:
    """Whether the user has set any of these variables of another library's."""
    return any(map(_text, names))


def environment() -> dict[str, str]:
    return dict(os.environ)


@contextlib.contextmanager
def defaults(variables: Mapping[str, str]) -> Iterator[None]:
    """Set those that are not set, while a library loads. Child processes must not inherit them."""
    added = {name: value for name, value in variables.items() if name not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            os.environ.pop(name, None)
