"""The HTML form of an explanation. It loads nothing and runs no script."""

from collections.abc import Mapping, Sequence
from html import escape

from deferfuse.graph import drawing
from deferfuse.runtime.journal import Build

_MOST_LINES = 3000
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; margin: 2rem; color: #1c2430; background: #fff }
li, summary { font-family: ui-monospace, monospace; font-size: 13px }
summary { cursor: pointer; padding: .4rem 0 }
.region { display: grid; grid-template-columns: minmax(0, 2fr) minmax(0, 3fr); gap: 1rem }
.region > * { max-height: 75vh; overflow: auto; margin: 0; padding: .5rem;
              border: 1px solid #d5dae1 }
pre { font-size: 12px; background: #f7f8fa }
path { fill: none; stroke: #8a94a3 }
rect { fill: var(--fill); stroke: var(--line) }
text { font-size: 12px; text-anchor: middle } text.type { font-size: 10px; fill: #556070 }
.key { background: var(--fill); border: 1px solid var(--line); border-radius: 6px;
       padding: .2rem .6rem; margin-right: .5rem; white-space: nowrap }
.input { --fill: #eef1f5; --line: #8a94a3 } .donated { --fill: #ffe6bf; --line: #c77700 }
.op { --fill: #dfebff; --line: #3b6fd4 } .live { --fill: #cdf0d6; --line: #1f8a44 }
.dead { --fill: #fff; --line: #c43d3d } .dead rect { stroke-dasharray: 4 3 }
.key.dead { border-style: dashed }
"""


def _stablehlo(build: Build) -> str:
    from deferfuse.runtime.compiling import building

    try:
        lines = str(building.lower(build.program)[0]).splitlines()
    except Exception as error:
        return str(error)
    rest = [f"... and {len(lines) - _MOST_LINES} more lines"] if len(lines) > _MOST_LINES else []
    return "\n".join(lines[:_MOST_LINES] + rest)


def _region(title: str, build: Build, is_open: bool) -> str:
    count = len(build.graph.nodes)
    note = (
        f"<p>The first {drawing.MOST_OPS} of {count} ops.</p>" if count > drawing.MOST_OPS else ""
    )
    return (
        f'<details{" open" * is_open}><summary>{escape(title)}</summary><div class="region">'
        f"<div>{note}{drawing.draw(build.graph, build.program)}</div>"
        f"<pre>{escape(_stablehlo(build))}</pre></div></details>"
    )


def render(sections: Mapping[str, Sequence[str]], regions: Sequence[tuple[str, Build]]) -> str:
    parts = [
        '<!doctype html><html lang="en"><meta charset="utf-8">',
        f"<title>deferfuse: cuts, compiles and fallbacks</title><style>{_STYLE}</style>",
        "<h1>Cuts, compiles and fallbacks</h1>",
    ]
    for title, lines in sections.items():
        items = "".join(f"<li>{escape(line)}</li>" for line in lines or ["none"])
        parts.append(f"<h2>{title}</h2><ul>{items}</ul>")
    legend = " ".join(
        f'<span class="key {role}">{text}</span>' for role, text in drawing.ROLES.items()
    )
    parts.append(f"<h2>Regions</h2><p>{legend}</p>")
    parts += [
        _region(title, build, index >= len(regions) - 3)
        for index, (title, build) in enumerate(regions)
    ]
    return "\n".join([*parts, "</html>\n"])
