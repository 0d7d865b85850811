"""Compare models from transformers with the CPU, forward and backward, in float32."""

import argparse
import sys
import time
import traceback

import torch
import transformers

from tests.models.catalog import PRETRAINED, TINY
from tests.models.comparison import TOLERANCE, compare

_MODES = torch.tpu.EagerMode.__members__
_COLUMNS = ("model", "outputs", "gradients", "ops", "launches", "seconds", "verdict")


def _parse():
    parser = argparse.ArgumentParser("python -m tests.models", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"some of: {' '.join(TINY | PRETRAINED)}")
    parser.add_argument(
        "--pretrained", action="store_true", help="the models with real weights, which download"
    )
    parser.add_argument("--mode", choices=_MODES, default="DEFER_AND_FUSE")
    options = parser.parse_args()
    if unknown := set(options.names) - set(TINY | PRETRAINED):
        parser.error(f"unknown models: {', '.join(sorted(unknown))}")
    return options


def _print_row(name, *cells):
    *figures, verdict = cells
    print(
        f"| {name:22}", *(f"{each:>9}" for each in figures), f"{verdict} |", sep=" | ", flush=True
    )


def _verdict(result):
    if result.passes and result.gradient_error > TOLERANCE:
        return f"ok: gradients are {result.float64_gradient_error:.1e} from the CPU's in float64"
    if result.passes:
        return "ok"
    if result.stats.fallbacks:
        return f"FAIL: fell back for {', '.join(result.stats.fallbacks)}"
    return f"FAIL: {result.worst_tensor}"


def _check(name):
    start = time.monotonic()
    try:
        result = compare((TINY | PRETRAINED)[name])
    except Exception as error:
        traceback.print_exc()
        _print_row(name, *[""] * (len(_COLUMNS) - 2), f"FAIL: {type(error).__name__}")
        return False
    errors = f"{result.output_error:.1e}", f"{result.gradient_error:.1e}"
    counts = result.stats.recorded_ops, result.stats.launches
    _print_row(name, *errors, *counts, f"{time.monotonic() - start:.1f}", _verdict(result))
    return result.passes


def main():
    options = _parse()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    names = options.names or list(PRETRAINED if options.pretrained else TINY)
    _print_row(*_COLUMNS)
    _print_row(*["---"] * len(_COLUMNS))
    with torch.tpu.set_eager_mode(_MODES[options.mode]):
        passed = sum(map(_check, names))
    print(f"\n{passed} of {len(names)} are within {TOLERANCE:g} of the CPU, with no fallback.")
    return int(passed < len(names))


if __name__ == "__main__":
    sys.exit(main())
