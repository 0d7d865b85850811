"""Runs a user's script, and `deferfuse explain`."""

import argparse
import runpy
import sys
import traceback
from pathlib import Path
from typing import Any

from deferfuse.diagnostics import inspection


def find(name: str) -> Path:
    if not Path(name).is_file():
        raise FileNotFoundError(f"there is no script at {name}")
    return Path(name)


def run(script: Path, arguments: list[str], variables: dict[str, Any]) -> int:
    """Run a script as `python script` would, fill in its `variables`, and return its status."""
    sys.argv = [str(script), *arguments]
    sys.path.insert(0, str(script.resolve().parent))
    try:
        variables.update(runpy.run_path(str(script), run_name="__main__"))
    except SystemExit as ending:
        if isinstance(ending.code, int | None):
            return ending.code or 0
        print(ending.code, file=sys.stderr)
        return 1
    except (Exception, KeyboardInterrupt):
        # What happened up to the failure is still worth explaining.
        traceback.print_exc()
        return 1
    return 0


def explain(options: argparse.Namespace) -> int:
    script = find(options.script)
    # The script may change the working folder.
    page = options.html and Path(options.html).expanduser().resolve()
    status = run(script, options.arguments, {})
    explanation = inspection.explain()
    print(explanation)
    if page:
        explanation.save(page)
        print(f"The regions are drawn in {page}")
    return status
