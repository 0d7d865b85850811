"""The rules of the layout that ruff and import-linter cannot state. `make lint` runs this."""

import ast
import sys
from collections import Counter
from pathlib import Path

import networkx

PACKAGE = Path(__file__).parent.parent / "deferfuse"
MOST_FILES = 21
PLATFORMS = {"cpu", "cuda", "tpu"}
# These are run by path in a process that must not import torch, and so cannot import compat/.
MAY_USE_PRIVATE_NAMES = ("compat", "backends.offline.worker", "distributed.coordinator")
MAY_COMPARE_PLATFORMS = ("backends", "compat", "config")
NAME_NO_PLATFORM = ("ops", "numerics")
# Documented parts of Python, despite the underscore.
PUBLIC_IN_PYTHON = {"_replace", "_asdict", "_fields", "_exit", "_getframe"}
ENTRY_POINTS = "_deferfuse_autoload"  # the project's own


def modules_in(package):
    """The syntax tree of each file, by its dotted name within the package."""
    paths = {path.relative_to(package).with_suffix(""): path for path in package.rglob("*.py")}
    return {
        ".".join(name.parts).removesuffix("__init__").rstrip("."): ast.parse(path.read_text())
        for name, path in paths.items()
    }


def _is_within(module, places):
    return any(module == place or module.startswith(f"{place}.") for place in places)


def _imports(tree):
    """Those inside functions, and those for type checking, count too."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from ((node.lineno, each.name) for each in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ((node.lineno, f"{node.module}.{each.name}") for each in node.names)


def circles(modules):
    graph = networkx.DiGraph()
    for module, tree in modules.items():
        for _, name in _imports(tree):
            if _is_within(name, [PACKAGE.name]):
                name = name.partition(".")[2]
                graph.add_edge(module, name if name in modules else name.rpartition(".")[0])
    for members in networkx.strongly_connected_components(graph):
        if len(members) > 1:
            circle = networkx.find_cycle(graph.subgraph(members))
            yield "imports go in a circle: " + " -> ".join(each or "__init__" for each, _ in circle)


def _is_private(name):
    is_public = name.endswith("__") or name in (*PUBLIC_IN_PYTHON, ENTRY_POINTS)
    return name.startswith("_") and not is_public


def private_names(modules):
    own = set()
    for module, tree in modules.items():
        for node in () if _is_within(module, MAY_USE_PRIVATE_NAMES) else ast.walk(tree):
            if isinstance(node, ast.FunctionDef):
                own.add(node.name)
            elif isinstance(node, ast.Attribute) and ast.unparse(node.value) in ("self", "cls"):
                own.update([node.attr] * isinstance(node.ctx, ast.Store))
    for module, tree in modules.items():
        if _is_within(module, MAY_USE_PRIVATE_NAMES):
            continue
        for line, name in _imports(tree):
            if any(map(_is_private, name.split("."))):
                yield f"{module}:{line}: {name} is private, and belongs in compat/"
        for node in ast.walk(tree):
            if isinstance(node, ast.Attribute) and _is_private(node.attr):
                owner = ast.unparse(node.value)
                # The names of ATen's ops are PyTorch's interface to a device, however they begin.
                is_op = owner.rpartition(".")[2] == "aten"
                is_own = node.attr in own and not _is_within(owner, ["torch", "jax"])
                if not is_op and not is_own and owner not in ("self", "cls"):
                    name = ast.unparse(node)
                    yield f"{module}:{node.lineno}: {name} is private, and belongs in compat/"


def platform_comparisons(modules):
    for module, tree in modules.items():
        for node in () if _is_within(module, MAY_COMPARE_PLATFORMS) else ast.walk(tree):
            if isinstance(node, ast.Compare):
                text = ast.unparse(node)
                words = {each.value for each in ast.walk(node) if isinstance(each, ast.Constant)}
                if words & PLATFORMS and ("backend" in text or "platform" in text):
                    yield f"{module}:{node.lineno}: ask the Backend, rather than `{text}`"


def platforms_in_lowerings(modules):
    """A docstring may give one as a reason, and `device="cpu"` or `.cpu()` is PyTorch's device."""
    for module, tree in modules.items():
        nodes = list(ast.walk(tree)) if _is_within(module, NAME_NO_PLATFORM) else []
        devices = {id(n.value) for n in nodes if isinstance(n, ast.keyword) and n.arg == "device"}
        devices |= {id(n) for n in nodes if isinstance(n, ast.Attribute) and n.attr == "cpu"}
        for node in nodes:
            fields = (getattr(node, name, None) for name in ("value", "attr", "id", "arg"))
            names = {each for each in fields if isinstance(each, str)}
            if names & {*PLATFORMS, "gpu", "platform_dependent"} and id(node) not in devices:
                yield f"{module}:{node.lineno}: give the backend a kernel, rather than name it"


def crowded_folders(package):
    files = (path for pattern in ("*.py", "*.h", "*.cpp") for path in package.rglob(pattern))
    for folder, count in Counter(path.parent for path in files).items():
        if count > MOST_FILES:
            yield f"{folder.relative_to(package.parent)} has {count} files"


def problems(package):
    modules = modules_in(package)
    checks = circles, private_names, platform_comparisons, platforms_in_lowerings
    return [each for check in checks for each in check(modules)] + [*crowded_folders(package)]


if __name__ == "__main__":
    sys.exit("\n".join(problems(PACKAGE)) or None)
