"""`torch.tpu.compiler`: options for XLA."""

import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

from deferfuse.config import EXCESS_PRECISION
from deferfuse.record import startup
from deferfuse.runtime import options as store

__all__ = ["custom_compiler_options"]

# TorchTPU's names for two options that are not XLA flags.
_LEVELS = ("xla_optimization_level", "xla_memory_fitting_level")
_EFFORTS = {"O0": 9, "O1": 19, "O2": 29, "O3": 39}  # as XLA numbers them

_lock = threading.RLock()
_global: dict[str, Any] = {}
_scopes: dict[object, dict[str, Any]] = {}  # the open ones, oldest first


def _publish() -> None:
    merged = dict(_global)
    for scope in _scopes.values():
        merged.update(scope)
    chosen = tuple(sorted(merged.items()))
    if startup.is_started():
        from deferfuse.runtime.runtime import runtime

        runtime.choose_options(chosen)
    else:
        store.chosen = chosen


def _allows_excess_precision() -> bool:
    return EXCESS_PRECISION in _global


def _allow_excess_precision(allowed: bool) -> None:
    if not isinstance(allowed, bool):
        raise TypeError(f"allow_excess_precision must be True or False, not {allowed!r}.")
    with _lock:
        _global.clear()
        _global.update({EXCESS_PRECISION: True} if allowed else {})
        _publish()


@lru_cache(maxsize=1024, typed=True)
def _tried(name: str, value: Any) -> tuple[str, Any]:
    """The option as XLA takes it. It is tried now: at a later read, an op would take the blame."""
    startup.start()
    from deferfuse.runtime.compiling import building

    option = name, value
    if name in _LEVELS:
        if value not in _EFFORTS:
            raise ValueError(f"{name} must be one of {', '.join(_EFFORTS)}, not {value!r}.")
        option = name.removeprefix("xla_"), _EFFORTS[value]
    try:
        building.compile_smallest((option,))
    except Exception as error:
        raise ValueError(f"The compiler refuses the option {name}={value!r}: {error}") from None
    return option


def _checked(options: Mapping[str, Any]) -> dict[str, Any]:
    if not isinstance(options, Mapping):
        raise TypeError(f"Compiler options are a dict of names and values, not {options!r}.")
    for name, value in options.items():
        if not isinstance(name, str) or not isinstance(value, bool | int | float | str):
            raise TypeError(
                "A compiler option is a name with a bool, a number or a string, "
                f"not {name!r}: {value!r}."
            )
    return dict(_tried(name, value) for name, value in options.items())


@contextmanager
def custom_compiler_options(options: Mapping[str, bool | int | float | str]) -> Iterator[None]:
    """Compile what any thread materializes inside with these XLA options. Scopes nest."""
    checked, scope = _checked(options), object()
    try:
        with _lock:
            _scopes[scope] = checked
            _publish()
        yield
    finally:
        with _lock:
            _scopes.pop(scope, None)
            _publish()
