"""`python -m torch.tpu.distributed`. A shell evaluates its stdout, so only variables go there."""

import argparse
import contextlib
import shlex
import sys
from collections.abc import Sequence

from deferfuse.tpu.distributed import launch


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="python -m torch.tpu.distributed",
        description="Print, as NAME=value, the variables that a job's processes must share.",
    )
    parser.add_argument("--nnodes", type=int, help="hosts (default: TPU_WORKER_HOSTNAMES's)")
    parser.add_argument(
        "--nproc_per_node", "--nproc-per-node", type=int, help="default: one for each device"
    )
    with contextlib.redirect_stdout(sys.stderr):
        options = parser.parse_args(arguments)
        try:
            variables = launch.variables(options.nnodes, options.nproc_per_node)
        except (ValueError, OSError) as error:
            parser.exit(1, f"{parser.prog}: {error}\n")
    for name, value in variables.items():
        print(f"{name}={shlex.quote(value)}")


if __name__ == "__main__":
    main()
