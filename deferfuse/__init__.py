"""Makes eager PyTorch run like compiled code. docs/api.md lists the public names."""

from deferfuse import tpu as _tpu
from deferfuse.inspection import reset_stats, stablehlo, stats
from deferfuse.record.block import defer_and_fuse

__all__ = ["defer_and_fuse", "reset_stats", "stablehlo", "stats"]

_tpu._register()
