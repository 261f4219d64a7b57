"""Places the parts of one block, with Graphviz's dot. It is given numbers alone, and never a name."""

import json
from collections.abc import Iterable, Sequence
from typing import Any

# Width and height in pixels, which dot takes for points.
SIZES = {"layer": (204, 34), "block": (400, 26), "end": (204, 24), "port": (8, 8)}
_POINTS_AN_INCH = 72
# The limits bound the time for a densely wired block.
_STYLE = """graph [ranksep=0.23, nodesep=0.3, nslimit=20, mclimit=0.5];
node [shape=box, fixedsize=true, label=""]; edge [dir=none];"""
_LIBRARIES = "libexpat1 libglib2.0-0 libx11-6 libxext6 libxrender1"


class LayoutError(Exception):
    """Graphviz did not load, or could not draw a block."""


def lay_out(kinds: Sequence[str], edges: Iterable[tuple[int, int]]) -> dict[str, Any]:
    """The size, each box's centre and size, and each edge as its two boxes and a Bézier spline. y points down."""
    try:
        return _drawn(kinds, edges)
    except ImportError as error:
        raise LayoutError(
            f"Graphviz did not load ({error}). It needs system libraries that slim images lack. On Debian or Ubuntu, "
            f"run `apt-get install {_LIBRARIES}`, then `quantscope report` on the result's folder."
        ) from error
    except (ValueError, KeyError) as error:  # an edge that dot cannot route has no "pos"
        raise LayoutError(f"Graphviz could not lay out a block ({error!r}). Please report it.") from error


def _drawn(kinds: Sequence[str], edges: Iterable[tuple[int, int]]) -> dict[str, Any]:
    import pygraphviz

    inches = [[side / _POINTS_AN_INCH for side in SIZES[kind]] for kind in kinds]
    boxes = (f"{number} [width={width:.4f}, height={height:.4f}];" for number, (width, height) in enumerate(inches))
    source = "\n".join(["digraph {", _STYLE, *boxes, *(f"{tail} -> {head};" for tail, head in edges), "}"])
    drawn = json.loads(pygraphviz.AGraph(string=source).draw(format="json0", prog="dot"))
    *_, width, height = map(float, drawn["bb"].split(","))

    def point(text: str) -> list[int]:
        x, y = map(float, text.split(","))
        return [round(x), round(height - y)]

    return {
        "size": [round(width), round(height)],
        "boxes": [[*point(box["pos"]), *SIZES[kind]] for box, kind in zip(drawn["objects"], kinds, strict=True)],
        "edges": [[one["tail"], one["head"], [*map(point, one["pos"].split())]] for one in drawn.get("edges", ())],
    }
