"""Makes eager PyTorch run like compiled code. docs/api.md lists the public names."""

from deferfuse import integrations as _integrations
from deferfuse import tpu as _tpu
from deferfuse.diagnostics.inspection import (
    compile_for,
    explain,
    no_recompile,
    reset_stats,
    stablehlo,
    stats,
)
from deferfuse.errors import (
    CacheWarning,
    CompileError,
    ConfigurationError,
    DeviceUnavailableError,
    FallbackWarning,
    RecompileError,
    RecompileWarning,
)
from deferfuse.record.block import defer_and_fuse
from deferfuse.record.exact_shapes import exact_shapes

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

_tpu._register()
_integrations.install()
