"""`deferfuse run`. The process becomes the script's own, and so has its signals and exit status."""

import argparse
import os
import shutil
import sys
from pathlib import Path

from deferfuse import config
from deferfuse.cli import scripts
from deferfuse.frontends.device import registration


def _command(words: list[str], is_module: bool) -> list[str]:
    if is_module:
        return [sys.executable, "-m", *words]
    # A launcher such as torchrun is a command, and passes the variables on to its scripts.
    places = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
    if not Path(words[0]).is_file() and (launcher := shutil.which(words[0], path=places)):
        return [launcher, *words[1:]]
    scripts.find(words[0])
    return [sys.executable, "--", *words]


def run(options: argparse.Namespace) -> int:
    words = options.words[options.words[:1] == ["--"] :]
    if not words:
        options.usage("name a script, or a module after -m")
    command = _command(words, options.is_module)
    registration.require_shim()
    package = words[0].partition(".")[0] if options.is_module else None
    os.execve(command[0], command, {**os.environ, **config.variables_to_run(package)})
