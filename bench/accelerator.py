"""Times programs of an accelerator's size, against CUDA eager and reduce-overhead.

Without a GPU they run on a simulated device, and only deferfuse runs. The contenders of a few
programs compile side by side, and then take turns at being timed.
"""

import argparse
import contextlib
import json
import os
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from bench import machine, targets
from bench.contenders import CONTENDERS, SIMULATED
from bench.large_programs import ELEVEN, LARGE_PROGRAMS
from bench.measure import Conditions, Process, check, take_turns
from bench.report import heading, row, verdict_table
from bench.setting import PHASES
from bench.workloads import WORKLOADS

_ON_A_GPU, _OURS = ["native", "graphs", "fused", "backend"], ["fused", "backend"]
# Four of these programs, with four contenders each, fit in 80 GB.
_PROGRAMS_AT_ONCE = 4

Figures = dict[str, float | None]


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench.accelerator", description=__doc__)
    parser.add_argument(
        "--programs",
        nargs="+",
        choices=WORKLOADS,
        default=list(ELEVEN),
        metavar="NAME",
        help=f"also any of `python -m bench`: {' '.join(LARGE_PROGRAMS)}",
    )
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS)
    default = "cuda" if torch.cuda.is_available() else SIMULATED
    parser.add_argument("--platform", choices=("cuda", "cpu", SIMULATED), default=default)
    parser.add_argument(
        "--minutes", type=float, default=9.5, help="what is not warm in its share is left out"
    )
    parser.add_argument("--rounds", type=int, default=3, help="turns for each contender")
    parser.add_argument("--output", type=Path, help="a JSON file")
    return parser.parse_args()


def _warm_up(process: Process) -> tuple[Figures, list[list[float]]]:
    """The first step need not wait for all its compiles, such as the optimizer's."""
    first, start = process.ask("first")["seconds"], time.monotonic()
    samples = process.ask("warm_up")["samples"]
    return {"first": first, "warm": first + time.monotonic() - start}, samples


def _time(processes: dict[str, Process], name: str, conditions: Conditions) -> dict[str, Figures]:
    figures: dict[str, Figures] = {}
    for contender, turns in take_turns(processes, name, conditions).items():
        figures[contender] = {
            "wall": statistics.median(step[1] for each in turns for step in each["steps"]),
            **{at: statistics.median(each["phases"][at] for each in turns) for at in PHASES},
            "kernels": processes[contender].ask("kernels")["seconds"],
        }
    return figures


def _run_together(
    names: list[str], contenders: list[str], conditions: Conditions, seconds: float
) -> dict[str, dict[str, Figures]]:
    """`seconds` is what all have for their first steps."""
    deadline, results = time.monotonic() + seconds, {}
    pairs = [(name, each) for name in names for each in contenders if name in CONTENDERS[each].only]
    with (
        tempfile.TemporaryDirectory() as folder,
        ThreadPoolExecutor(len(pairs) + 1) as threads,
        contextlib.ExitStack() as stack,
    ):
        processes, warm = {}, {}
        for name, contender in pairs:
            (caches := Path(folder, name)).mkdir(exist_ok=True)
            processes[name, contender] = Process(name, contender, conditions, caches)
            stack.callback(processes[name, contender].close, 0)
        for pair, future in {
            at: threads.submit(_warm_up, each) for at, each in processes.items()
        }.items():
            try:
                warm[pair] = future.result(max(0, deadline - time.monotonic()))
            except (RuntimeError, TimeoutError) as error:
                print(f"Left out {pair}: {error or 'it was not warm in time'}", file=sys.stderr)
                processes[pair].close(0)
        for name in names:
            ready = [each for each in contenders if (name, each) in warm]
            if ready and conditions.platform != SIMULATED:
                try:
                    check({each: warm[name, each][1] for each in ready}, WORKLOADS[name])
                except RuntimeError as error:
                    print(f"Left out {name}: {error}", file=sys.stderr)
                    continue
            if ready:
                results[name] = _time(
                    {each: processes[name, each] for each in ready}, name, conditions
                )
            for each in ready:
                results[name][each] |= warm[name, each][0]
    return results


def _rows(name: str, results: dict[str, Figures]) -> str:
    lines = []
    for contender, figures in results.items():
        times = [figures[each] for each in ("wall", *PHASES, "kernels")]
        cells = [f"{1e3 * each:.1f}" if each else "" for each in times]
        speed = f"{results['native']['wall'] / times[0]:.2f}x" if "native" in results else ""
        titles = "" if lines else WORKLOADS[name].title, CONTENDERS[contender].title
        starts = [f"{figures[each]:.0f}" for each in ("first", "warm")]
        lines.append(row([*titles, *cells, speed, *starts]))
    return "\n".join(lines)


def main() -> None:
    options = _options()
    start, is_simulated = time.monotonic(), options.platform == SIMULATED
    contenders = options.contenders or (_OURS if is_simulated else _ON_A_GPU)
    conditions = Conditions(options.platform, options.rounds, 0.3, False, None)
    count = min(_PROGRAMS_AT_ONCE, max(1, len(os.sched_getaffinity(0)) // len(contenders)))
    groups = [options.programs[at : at + count] for at in range(0, len(options.programs), count)]
    print(
        "SIMULATED: the host's work is real, the kernels' times are estimates, and no compile ran."
        if is_simulated
        else machine.describe(options.platform)
    )
    columns = [f"{each.capitalize()} ms" for each in ("wall", *PHASES, "kernels")]
    columns += ["Speed-up", "First step s", "Warm after s"]
    print("\n" + heading(["Program", "Contender", *columns]), flush=True)
    results: dict[str, dict[str, Figures]] = {}
    for done, names in enumerate(groups):
        share = (60 * options.minutes - (time.monotonic() - start)) / (len(groups) - done)
        # Timing takes about a quarter of it. No accelerator's time is at stake in a simulation.
        found = _run_together(names, contenders, conditions, 3600 if is_simulated else 0.75 * share)
        print(*(_rows(*each) for each in found.items()), sep="\n", flush=True)
        results |= found
        if options.output:
            written = {"platform": options.platform, "results": results}
            options.output.write_text(json.dumps(written, indent=1))
    walls = {
        name: {who: each["wall"] for who, each in found.items()} for name, found in results.items()
    }
    if verdicts := targets.judge_accelerator(walls):
        print(f"\n{verdict_table(verdicts)}")
    missing = [name for name in options.programs if name not in results]
    sys.exit(f"No figures for {', '.join(missing)}." if missing else 0)


if __name__ == "__main__":
    main()
