"""Runs one job, and prints a line of JSON for each step."""

import argparse
import contextlib
import importlib
import json
import os
import sys
import time

import torch

from tests.jobs.catalog import JOBS, Step
from tests.jobs.run import Run


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.jobs", description=__doc__)
    parser.add_argument("name", choices=JOBS)
    parser.add_argument("device", choices=("cpu", "tpu"))
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--pretrained", action="store_true", help="tune the whole of SmolLM2")
    parser.add_argument("--strict", action="store_true", help="in place of DeferAndFuse")
    parser.add_argument("--explain", action="store_true", help="say at the end what compiled")
    parser.add_argument("--keep", action="store_true", help="use the user's cache of executables")
    options = parser.parse_args()
    os.environ["DEFERFUSE_USER_CACHE"] = str(int(options.keep))
    on_device = options.device == "tpu"
    if on_device:
        import deferfuse

        modes = torch.tpu.EagerMode
        torch.tpu.eager_mode = modes.DEFER_NEVER if options.strict else modes.DEFER_AND_FUSE
    job = getattr(importlib.import_module(f"tests.jobs.{JOBS[options.name].module}"), options.name)
    output, start = sys.stdout, time.perf_counter()

    def report(number):
        nonlocal start
        # This waits for the compiles under way, which so count towards the step's time.
        stats = deferfuse.stats() if on_device else None
        counts = (
            (stats.compiles + stats.tier2_hits + stats.tier3_hits, sorted(stats.fallbacks))
            if stats
            else (0, [])
        )
        step = Step(number, time.perf_counter() - start, *counts)
        print(json.dumps(step._asdict()), file=output, flush=True)
        start = time.perf_counter()

    torch.manual_seed(0)
    with contextlib.redirect_stdout(sys.stderr):
        job(Run(options.device, options.steps, report, options.pretrained))
        if on_device and options.explain:
            print(deferfuse.explain())


if __name__ == "__main__":
    main()
