"""Times the workloads under each contender, prints tables, and writes JSON and a chart."""

import argparse
import json
from dataclasses import asdict
from pathlib import Path

import torch

from bench import machine, report, targets
from bench.contenders import CONTENDERS
from bench.measure import Conditions, measure
from bench.programs import PROGRAMS
from bench.workloads import MICROBENCHMARKS, WORKLOADS

_QUICK_CONTENDERS = ["native", "fused"]


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument(
        "--all", action="store_true", help="every workload and contender, and warm starts"
    )
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS)
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS)
    parser.add_argument(
        "--platform",
        choices=("cpu", "cuda"),
        default="cuda" if torch.cuda.is_available() else "cpu",
    )
    parser.add_argument(
        "--xla-python", metavar="PYTHON", help="an interpreter that has PyTorch/XLA"
    )
    parser.add_argument("--rounds", type=int, default=7, help="turns for each contender")
    parser.add_argument("--seconds", type=float, default=0.2, help="the length of a turn")
    parser.add_argument(
        "--output", type=Path, default=Path("bench-results.json"), help="the chart goes beside it"
    )
    return parser.parse_args()


def main() -> None:
    options = _options()
    on_gpu = options.platform == "cuda"
    possible = [
        name for name, each in (PROGRAMS | MICROBENCHMARKS).items() if on_gpu or not each.needs_gpu
    ]
    absent = {"graphs": not on_gpu, "xla": not options.xla_python}
    everyone = [name for name in CONTENDERS if not absent.get(name)]
    contenders = options.contenders or (everyone if options.all else _QUICK_CONTENDERS)
    conditions = Conditions(
        options.platform, options.rounds, options.seconds, options.all, options.xla_python
    )

    hardware = machine.describe(options.platform)
    print(f"{hardware}\n\n{report.heading(report.HEADINGS)}", flush=True)
    results = {}
    for workload in options.workloads or (possible if options.all else PROGRAMS):
        if entrants := [name for name in contenders if workload in CONTENDERS[name].only]:
            results[workload] = measure(workload, entrants, conditions)
            print(report.rows(workload, results[workload]), flush=True)
    verdicts = targets.judge(results, options.platform)
    print(f"\n{report.mean_table(results)}\n\n{report.verdict_table(verdicts)}")

    document = {
        "hardware": hardware,
        "results": {
            name: {who: asdict(each) for who, each in found.items()}
            for name, found in results.items()
        },
        "targets": [{**asdict(each), "met": each.is_met} for each in verdicts],
    }
    options.output.write_text(json.dumps(document, indent=1) + "\n")
    options.output.with_suffix(".svg").write_text(report.chart(results, hardware))
    print(f"\nWrote {options.output} and {options.output.with_suffix('.svg')}")


if __name__ == "__main__":
    main()
