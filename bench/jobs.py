"""The real programs of tests/jobs, beside native eager: `python -m bench.jobs`.

A job's whole time runs from its first line to its last. The cold run starts with an empty cache of
the user's, and the warm run with what the cold one left. Steady speed is that of the last third.
"""

import argparse
import sys
import tempfile
from pathlib import Path

from deferfuse import config
from tests.jobs.catalog import JOBS, assert_same_numbers, last_third, late_compiles, run_apart

_HEADINGS = (
    "Job",
    "Compiles",
    "In the last third",
    "Native, s",
    "Cold, s",
    "Warm, s",
    "Warm against native (target at most 1.5x)",
    "Steady speed",
    "On the CPU",
)


def _empty_cache(folder: Path) -> dict[str, str]:
    """The variables for a cache with no executables. The shim and the models stay at hand."""
    usual = config.user_cache_folder()
    (folder / usual.name).mkdir()
    for kept in (usual / "shim", usual.parent / "huggingface"):
        kept.mkdir(parents=True, exist_ok=True)
        (folder / kept.relative_to(usual.parent)).symlink_to(kept)
    return {"XDG_CACHE_HOME": str(folder)}


def _row(name: str, steps: int, flags: list[str]) -> list[object]:
    runs = [run_apart(name, "cpu", steps, *flags)]
    with tempfile.TemporaryDirectory() as folder:
        cache = _empty_cache(Path(folder))
        runs += (run_apart(name, "tpu", steps, "--keep", *flags, **cache) for _ in ("cold", "warm"))
    native, cold, warm = runs
    for ours in (cold, warm):
        assert_same_numbers(name, ours, native)
    whole = [sum(step.seconds for step in each) for each in runs]
    steady = [sum(step.seconds for step in last_third(each)) for each in (native, warm)]
    return [
        name,
        cold[-1].compiles,
        late_compiles(cold),
        *(f"{each:.2f}" for each in whole),
        f"{whole[2] / whole[0]:.2f}x",
        f"{steady[0] / steady[1]:.2f}x",
        ", ".join(cold[-1].fallbacks) or "nothing",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.jobs", description=__doc__)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--pretrained", action="store_true", help="tune the whole of SmolLM2")
    parser.add_argument("--strict", action="store_true", help="in place of DeferAndFuse")
    options = parser.parse_args()
    if options.steps < 3:
        parser.error("a last third needs at least 3 steps")
    flags = [f"--{name}" for name in ("pretrained", "strict") if getattr(options, name)]
    print(f"| {' | '.join(_HEADINGS)} |\n{'|---' * len(_HEADINGS)}|", flush=True)
    failed = []
    for name in options.jobs:
        if missing := JOBS[name].missing:
            print(f"Left out {name}, which needs {' and '.join(missing)}.", file=sys.stderr)
            continue
        try:
            print("|", *(f"{each} |" for each in _row(name, options.steps, flags)), flush=True)
        except (AssertionError, RuntimeError) as error:
            print(f"{name} failed. {error}", file=sys.stderr)
            failed.append(name)
    sys.exit(f"Failed: {', '.join(failed)}" if failed else None)


if __name__ == "__main__":
    main()
