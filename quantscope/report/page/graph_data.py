"""The model's boxes, their nesting and their layouts, as the page's script reads them."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from quantscope.report.page.blocks import Block, fold
from quantscope.report.page.layout import LayoutError, lay_out
from quantscope.report.result import SavedResult
from quantscope.report.wiring import Vertex, Wiring
from quantscope.results import Run

_MOST_PORTS = 4
_NO_WIRING = (
    "This result does not say which layer feeds which. It is from an earlier version, or lacks details.npz. "
    "Run eval again to get one."
)
# The vertices outside a block, and the parts inside that they are joined to.
_Port: TypeAlias = tuple[set[int], set[int]]


def graph_data(result: SavedResult, tensors: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """`boxes` has the vertices, then the blocks, and last the whole model. `boxOf` has the box of each tensor.

    Where `whyNone` says that there is no graph, there are still blocks, for the tables.
    """
    wiring = Wiring.from_arrays(result.details)
    vertices = list(wiring.vertices) if wiring else []
    writers = {tensor: position for position, one in enumerate(vertices) for tensor in one.tensors}
    # So that no row's error is missing from the picture.
    for row in (row for row in tensors if row["tensor"] not in writers):
        writers[row["tensor"]] = len(vertices)
        vertices.append(Vertex(name=row["name"], op=row["op"], module=row["module"], nodes=row["nodes"]))
    boxes = [one.model_dump(include={"name", "op", "kind", "sources", "shape"}) for one in vertices]
    blocks: list[tuple[Block, dict[str, Any]]] = []

    def add(block: Block, is_root: bool = False) -> int:
        if not (block.parts or is_root):
            boxes[block.members[0]]["label"] = block.label
            return block.members[0]
        parts = [add(part) for part in block.parts]
        boxes.append({"name": block.name, "label": block.label, "kind": "block", "parts": parts})
        blocks.append((block, boxes[-1]))
        return len(boxes) - 1

    add(fold(vertices), is_root=True)
    layouts, why_none = _BlockLayouts(vertices), None if wiring else _NO_WIRING
    try:
        for block, box in blocks if wiring else ():
            box |= layouts.of(block)
    except LayoutError as error:  # hours of measuring must not be lost for a picture
        why_none = str(error)
        logging.getLogger("quantscope").warning("Warning: the page has no graph. %s", why_none)
    sensitivity = result.sensitivity.layers if result.sensitivity else []
    return {
        "boxes": boxes,
        "layouts": [] if why_none else layouts.drawn,
        "whyNone": why_none,
        "boxOf": [writers[row["tensor"]] for row in tensors],
        "sensitivityBoxes": [writers.get(layer.tensor) for layer in sensitivity],
        "placements": [
            {"isKnown": bool(wiring and wiring.is_placed and run.source == "scheme"), **_on_cpu(run, vertices)}
            for run in result.report.runs.values()
        ],
    }


def _on_cpu(run: Run, vertices: Sequence[Vertex]) -> dict[str, Any]:
    """`cpu` has the reason, by vertex: a layer counts if any part of it leaves the accelerator.

    `unplaced` are the nodes on the CPU that no vertex is named after.
    """
    places: dict[str, set[int]] = {}
    on_device = {row.tensor: row.trace_name for row in (*run.outputs, *run.layers)}
    for position, one in enumerate(vertices):
        names = (*one.nodes, *one.tensors, *map(on_device.get, one.tensors)) if run.device else ()
        for name in filter(None, (one.name, *names) if one.kind != "output" else ()):
            places.setdefault(name, set()).add(position)
    fallbacks = [(one.name, one.name.removesuffix("/cpu_part"), one.reason) for one in run.cpu_layers]
    for text in run.device.cpu_nodes if run.device else ():  # a node or its tensor, then perhaps " (operator)"
        name = text if text in places else text.rpartition(" (")[0]
        fallbacks.append((text, name, "The runtime fell back to its own kernel."))
    return {
        "cpu": {position: reason for _, name, reason in fallbacks for position in sorted(places.get(name, ()))},
        "unplaced": [text for text, name, _ in fallbacks if name not in places],
    }


class _BlockLayouts:
    """The layouts of a model's blocks. Blocks that are wired alike share one."""

    def __init__(self, vertices: Sequence[Vertex]) -> None:
        self._vertices = vertices
        self._readers: list[list[int]] = [[] for _ in vertices]
        for position, vertex in enumerate(vertices):
            for source in vertex.sources:
                self._readers[source].append(position)
        self._numbers: dict[object, int] = {}
        self.drawn: list[dict[str, Any]] = []

    def of(self, block: Block) -> dict[str, Any]:
        """After its parts come `ports`, where edges enter and leave, each with the vertices at the far end."""
        owners = {member: index for index, part in enumerate(block.parts) for member in part.members}
        edges, entering, leaving = set(), dict[int, set[int]](), dict[int, set[int]]()
        for member, index in owners.items():
            for source in self._vertices[member].sources:
                if source not in owners:
                    entering.setdefault(source, set()).add(index)
                elif owners[source] != index:
                    edges.add((owners[source], index))
            for reader in (reader for reader in self._readers[member] if reader not in owners):
                leaving.setdefault(index, set()).add(reader)
        everything, ports = set(range(len(block.parts))), list[list[Any]]()
        firsts, lasts = everything - {head for _, head in edges}, everything - {tail for tail, _ in edges}
        for outside, inside in _telling([({source}, parts) for source, parts in entering.items()], firsts):
            edges |= {(len(block.parts) + len(ports), part) for part in inside}
            ports.append(["From", sorted(outside)])
        for outside, inside in _telling([(readers, {part}) for part, readers in leaving.items()], lasts):
            edges |= {(part, len(block.parts) + len(ports)) for part in inside}
            ports.append(["To", sorted(outside)])
        key = (*map(self._kind, block.parts), *("port" for _ in ports)), tuple(sorted(edges))
        if key not in self._numbers:
            self._numbers[key] = len(self.drawn)
            self.drawn.append(lay_out(*key))
        return {"layout": self._numbers[key], "ports": ports}

    def _kind(self, part: Block) -> str:
        return "block" if part.parts else "end" if self._vertices[part.members[0]].kind == "output" else "layer"


def _telling(ports: list[_Port], ends: set[int]) -> list[_Port]:
    """None where the block's one end is all that they would lead to. Too many become one."""
    if len(ends) == 1 and all(inside == ends for _, inside in ports):
        return []
    if len(ports) <= _MOST_PORTS:
        return ports
    return [({one for outside, _ in ports for one in outside}, {one for _, inside in ports for one in inside})]
