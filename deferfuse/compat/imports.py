"""Calls a function once a module has been imported."""

import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from importlib.machinery import ModuleSpec
from types import FrameType, ModuleType
from typing import Any

Hook = Callable[[ModuleType], None]

_IMPORTLIB = "importlib", "_frozen_importlib"


class _WatchedSpec(ModuleSpec):
    """Python clears a spec's `_initializing` when its module has run.

    Wrapping the loader, as wrapt does, would miss the usual case: the library imports torch, and
    so is already half run when deferfuse loads.
    """

    hook: Hook

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "_initializing" and not value:
            hook = vars(self).pop("hook")
            self.__class__ = ModuleSpec  # type: ignore[assignment]
            # An import that failed leaves no module.
            if self.name in sys.modules:
                hook(sys.modules[self.name])


def _watch(spec: ModuleSpec, hook: Hook) -> None:
    if type(spec) is ModuleSpec:
        vars(spec)["hook"] = hook
        spec.__class__ = _WatchedSpec


def when_imported_again(
    module: ModuleType, hook: Callable[[FrameType], None]
) -> Callable[[], None]:
    """Give `hook` the frame of each import of a loaded module, until the result is called.

    All that such an import does is to ask the module's spec whether it is `_initializing`.
    """
    spec = module.__spec__
    assert spec is not None

    class Asked(ModuleSpec):
        def __getattribute__(self, name: str) -> Any:
            if name == "_initializing" and not vars(self).get(name):
                frame = sys._getframe(1)
                while frame.f_back and frame.f_globals.get("__name__", "").startswith(_IMPORTLIB):
                    frame = frame.f_back
                hook(frame)
            return super().__getattribute__(name)

    spec.__class__ = Asked
    return partial(setattr, spec, "__class__", ModuleSpec)


class _Finder:
    def __init__(self, hooks: Mapping[str, Hook]) -> None:
        self._hooks = hooks

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self._hooks:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None:
                _watch(spec, self._hooks[name])
                return spec
        return None


def when_imported(hooks: Mapping[str, Hook]) -> None:
    """Give each named module to its hook: now if it is loaded, else when its import ends."""
    sys.meta_path.insert(0, _Finder(hooks))
    for name, hook in hooks.items():
        if (module := sys.modules.get(name)) is None:
            continue
        if module.__spec__ is not None and getattr(module.__spec__, "_initializing", False):
            _watch(module.__spec__, hook)
        else:
            hook(module)
