"""The `deferfuse` command."""

import argparse
import sys
from collections.abc import Sequence

from deferfuse.cli import caches, check, doctor, run, scripts
from deferfuse.errors import ConfigurationError, DeviceUnavailableError


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="deferfuse", description="Run scripts on the tpu device, and look after it."
    )
    commands = parser.add_subparsers(required=True, metavar="command")
    runner = commands.add_parser(
        "run",
        help="run a script that was written for CUDA on the device, fused",
        usage="deferfuse run [-h] (script.py | -m module | launcher) [arguments]",
    )
    runner.add_argument("-m", dest="is_module", action="store_true", help="run a module")
    runner.add_argument("words", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    runner.set_defaults(run=run.run, usage=runner.error)
    commands.add_parser(
        "doctor", help="check the platform, versions, shim and caches"
    ).set_defaults(run=doctor.run)

    cache = commands.add_parser("cache", help="list, prune or clear the shared cache tiers")
    actions = cache.add_subparsers(required=True, metavar="action")
    actions.add_parser("list", help="show the entries").set_defaults(run=caches.show)
    prune = actions.add_parser("prune", help="delete the least recently used entries beyond a size")
    prune.add_argument(
        "--size", type=caches.size, help="such as 500MB; by default each tier's limit"
    )
    prune.set_defaults(run=caches.prune)
    actions.add_parser("clear", help="delete deferfuse's entries, and no other file").set_defaults(
        run=caches.clear
    )

    explain = commands.add_parser(
        "explain", help="run a script, and say why it cut, compiled and fell back"
    )
    explain.add_argument("--html", metavar="PAGE", help="also draw each region in this file")
    explain.add_argument("script")
    explain.add_argument("arguments", nargs=argparse.REMAINDER, help="passed to the script")
    explain.set_defaults(run=scripts.explain)

    checker = commands.add_parser(
        "check", help="run a script here, and say whether it compiles for a chip and fits"
    )
    add = checker.add_argument
    add("--target", type=check.target, required=True, help="v5e, v5p, v6e, tpu7x or h100")
    add("--shapes-only", action="store_true", help="compute nothing here; reads get stand-ins")
    add("--chips", type=check.chip_count, metavar="N", help="run the script as one rank of N")
    add("--json", action="store_true", help="print JSON, and the script's own output on stderr")
    add("--write-cache", action="store_true", help="write the executables to tier 3, for the chip")
    add(
        "--timeout",
        type=check.seconds,
        default=check.DEFAULT_TIMEOUT,
        metavar="SECONDS",
        help="the processor time that one graph's compile may take (default: %(default)g)",
    )
    add("script")
    add("arguments", nargs=argparse.REMAINDER, help="passed to the script")
    checker.set_defaults(run=check.run)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    try:
        return int(options.run(options))
    except (ConfigurationError, DeviceUnavailableError, OSError) as error:
        print(f"deferfuse: {error}", file=sys.stderr)
        return 1
