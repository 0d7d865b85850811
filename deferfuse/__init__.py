"""Makes eager PyTorch run like compiled code. docs/api.md lists the public names."""

import _deferfuse_autoload as _autoload
from deferfuse import integrations as _integrations
from deferfuse import tpu as _tpu
from deferfuse.diagnostics.inspection import (
    compile_for,
    explain,
    reset_stats,
    stablehlo,
    stats,
)
from deferfuse.diagnostics.scopes import exact_shapes, no_recompile
from deferfuse.errors import (
    CacheWarning,
    CompileError,
    ConfigurationError,
    DeviceUnavailableError,
    FallbackWarning,
    RecompileError,
    RecompileWarning,
)
from deferfuse.frontends.block.scope import defer_and_fuse
from deferfuse.frontends.device import request as _request
from deferfuse.record import native as _native

__all__ = [
    "CacheWarning",
    "CompileError",
    "ConfigurationError",
    "DeviceUnavailableError",
    "FallbackWarning",
    "RecompileError",
    "RecompileWarning",
    "compile_for",
    "defer_and_fuse",
    "exact_shapes",
    "explain",
    "no_recompile",
    "reset_stats",
    "stablehlo",
    "stats",
]

_native.load()
if _autoload.is_loading:
    _request.wait()
_tpu._register()
_integrations.install()
