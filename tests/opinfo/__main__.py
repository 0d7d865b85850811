"""Compare the tpu device with the CPU on PyTorch's OpInfo samples."""

import argparse
import json
import sys
from dataclasses import asdict
from fnmatch import fnmatchcase
from itertools import chain
from pathlib import Path

import torch

from tests.opinfo import products, report, samples, workers
from tests.opinfo.checks import CHECKS, OTHER_CHECKS, Result, Settings


def _parse():
    parser = argparse.ArgumentParser("python -m tests.opinfo", description=__doc__)
    add = parser.add_argument

    def words(text):
        return tuple(text.split(","))

    add("entries", nargs="*", default=["*"], help="names or globs, such as add 'linalg.*'")
    add("--dtypes", type=words, default="float32,bfloat16,int64,bool", help="comma-separated")
    add("--checks", type=words, default=CHECKS, help=f"some of {','.join(CHECKS + OTHER_CHECKS)}")
    add("--samples", type=int, help="a seeded choice of this many for each check (default: all)")
    add("--choose", type=int, help="a seeded choice of this many (entry, dtype) pairs")
    add("--seed", type=int, default=0)
    add("--jobs", type=int, default=1, help="worker processes")
    add("--timeout", type=float, default=600, help="seconds for one entry in one dtype")
    add("--in-process", action="store_true", help="no workers, as a debugger needs")
    add("--plan-only", action="store_true", help="compare sizes, dtypes, strides and errors only")
    add("--large", action="store_true", help="infer every call's results as for a large call")
    add("--padded", action="store_true", help="pad one size of each sample, where that can be")
    add("--block", action="store_true", help="use CPU tensors in a defer_and_fuse block")
    add("--autocast", action="store_true", help="run under autocast to bfloat16")
    add("--products", action="store_true", help="only matrix products, with large samples")
    add("--interpreted", choices=("all", "forward", "backward"), help="run these steps with ATen")
    add("--json", type=Path, help="write every result to this file, as it comes")
    add("--resume", action="store_true", help="keep the results in that file, and run the others")
    add("--remarks", action="store_true", help="list the exceptions too, as Markdown")
    add("-v", "--verbose", action="store_true", help="show every failing sample")
    options = parser.parse_args()
    if options.resume and not options.json:
        parser.error("--resume needs --json")
    if unknown := set(options.checks) - {*CHECKS, *OTHER_CHECKS}:
        parser.error(f"unknown checks: {', '.join(unknown)}")
    for name in options.dtypes:
        if not isinstance(getattr(torch, name, None), torch.dtype):
            parser.error(f"{name} is not a dtype")
    return options


def _tasks(patterns, dtypes):
    chosen = {}
    for pattern in patterns:
        found = {
            name: entry
            for name, entry in samples.entries().items()
            if fnmatchcase(name, pattern) or entry.name == pattern
        }
        if not found:
            print(f"No entry is named {pattern}.", file=sys.stderr)
        chosen.update(found)
    return [
        (name, dtype)
        for dtype in dtypes
        for name, entry in chosen.items()
        if getattr(torch, dtype) in entry.supported_dtypes("cpu")
    ]


def _earlier_results(path, tasks):
    """Those that failed and are not listed run again."""
    results = [Result(**each) for each in json.loads(path.read_text())] if path.exists() else []
    found = {(each.entry, each.dtype): each for each in results}
    return {
        task: found[task]
        for task in tasks
        if task in found and not report.unlisted_failures(found[task])
    }


def main():
    options = _parse()
    settings = Settings(
        options.checks,
        options.samples,
        options.seed,
        options.plan_only,
        options.large,
        options.padded,
        options.block,
        options.autocast,
        options.products,
        options.interpreted,
    )
    tasks = _tasks(options.entries, options.dtypes)
    tasks = [each for each in tasks if not options.products or each[0] in products.CALLS]
    tasks = samples.choose(tasks, options.choose, options.seed)
    kept = _earlier_results(options.json, tasks) if options.resume else {}
    tasks = [each for each in tasks if each not in kept]
    if options.in_process:
        running = (workers.run_task(task, settings) for task in tasks)
    else:
        running = workers.run_in_workers(tasks, settings, options.jobs, options.timeout)
    # Fewer samples or checks may miss the ones that an entry is listed for.
    is_whole = settings == Settings()
    results, surprises = [], 0
    for result in chain(kept.values(), running):
        results.append(result)
        if options.json and len(results) > len(kept):
            scratch = options.json.with_suffix(".partial")
            scratch.write_text(json.dumps([asdict(each) for each in results], indent=1))
            scratch.replace(options.json)
        for line in report.lines_for(result, options.verbose):
            print(line, flush=True)
        surprises += bool(report.unlisted_failures(result))
        if is_whole and report.passes_though_listed(result):
            print(f"PASSES {result.entry} {result.dtype}, but is in exceptions.toml", flush=True)
            surprises += 1
    print("", *report.summary(results), sep="\n")
    for line, is_too_many in report.refusals(results):
        print("\n" + "TOO MANY " * is_too_many + line)
        surprises += is_too_many
    if options.padded:
        print(f"\n{sum(each.padded for each in results)} samples ran padded.")
    if options.remarks:
        print("", *report.remarks(results), sep="\n")
    return 1 if surprises or not results else 0


if __name__ == "__main__":
    sys.exit(main())
