"""The dumps of TVM's debug executor (releases up to 0.19): `output_tensors.params`, and the graph beside it."""

import re
import struct
from collections import Counter
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from pydantic import BaseModel

from quantscope.core import InputError, parse_json
from quantscope.vendors.files import find, opened, side_text, size_of, validated
from quantscope.vendors.stored import MAX_RANK, Stored, plain_entries, read_bytes, require_size
from quantscope.vendors.trace import Trace

_TENSORS, _GRAPH = "output_tensors.params", "_tvmdbg_graph_dump.json"
_LIST_MAGIC, _TENSOR_MAGIC = 0xF7E58D4F05049CB7, 0xDD5E40F096B4A13F
_KEYS = (
    re.compile(r"(?P<node>.*)____topo-index:(?P<position>[0-9]{1,9})____output-num:(?P<output>[0-9]{1,9})"),
    re.compile(r"(?P<node>.*)____(?P<output>[0-9]{1,9})"),
    re.compile(r"(?P<node>.*)_(?P<output>[0-9]{1,9})__[-+.0-9e]+"),
)
_WEIGHT = re.compile(r"p[0-9]+")
_MAX_NAME_BYTES = 2**16
_DTYPES = {
    **{(0, bits): f"<i{bits // 8}" for bits in (8, 16, 32, 64)},
    **{(1, bits): f"<u{bits // 8}" for bits in (8, 16, 32, 64)},
    **{(2, bits): f"<f{bits // 8}" for bits in (16, 32, 64)},
    (1, 1): "bool",
    (6, 8): "bool",
}


class _DebugNode(BaseModel):
    """One node of the debug executor's graph."""

    name: str
    op: str


class _DebugGraph(BaseModel):
    """The debug executor's graph."""

    nodes: list[_DebugNode]


def recognizes(path: Path) -> bool:
    return bool(_dumps(path)) if path.is_dir() else read_bytes(path, 0, 8) == struct.pack("<Q", _LIST_MAGIC)


def open_dump(path: Path, artifacts: Path | None) -> Trace:
    dumps = _dumps(path) if path.is_dir() else [path]
    if not dumps:
        raise InputError(f"{path} has no {_TENSORS}. Give the debug executor's dump_root, or a folder of them.")
    graph = dumps[0].with_name(_GRAPH)
    nodes = []
    if graph.exists():
        nodes = validated(_DebugGraph, parse_json(side_text(graph), graph), graph, "a TVM graph dump").nodes
    samples, is_ordered = {}, True
    for dump in dumps:
        samples[dump], is_ordered = _activations(dump, nodes)
    if_empty = f"{dumps[0]} holds no layer outputs. Call run() on the debug executor, and copy its dump."
    entries = plain_entries(samples, if_empty)
    names = tuple(dump.relative_to(path).parts[0] if len(dumps) > 1 else "0" for dump in dumps)
    files = (*dumps, *([graph] if nodes else []))
    return Trace("tvm", names, entries, (), files, is_ordered)


def _dumps(folder: Path) -> list[Path]:
    return find(folder, _TENSORS) or find(folder, f"*/{_TENSORS}") or find(folder, f"*/_tvmdbg_*/{_TENSORS}")


def _activations(path: Path, nodes: list[_DebugNode]) -> tuple[dict[str, Stored], bool]:
    """Arrays by unique name, without the weights, and whether their order is that of execution."""
    positions = {node.name: position for position, node in enumerate(nodes)}
    rows = []
    for key, array in _read_headers(path).items():
        match = next(filter(None, (style.fullmatch(key) for style in _KEYS)), None)
        if match is None:
            raise InputError(f"{path}: {key!r} is not a debug executor's key. Give its {_TENSORS}, not the weights.")
        node = match["node"]
        if nodes and node not in positions:
            raise InputError(f"{path} has {node!r}, but {_GRAPH} does not. One is a stale file; dump both again.")
        position = int(match["position"]) if "position" in match.groupdict() else positions.get(node)
        if not _WEIGHT.fullmatch(node):
            rows.append((position, node, int(match["output"]), array))
    rows.sort(key=lambda row: (row[0] or 0, row[1], row[2]))
    # One fused function may serve several nodes.
    uses = Counter((node, output) for _, node, output, _ in rows)
    arrays = {
        node + (f"#{position}" if uses[node, output] > 1 else "") + (f":{output}" if output else ""): array
        for position, node, output, array in rows
    }
    if len(arrays) < len(rows):
        raise InputError(f"{path} has several tensors for one node, in no known order. Dump with TVM 0.9 or later.")
    return arrays, all(position is not None for position, *_ in rows)


def _read_headers(path: Path) -> dict[str, Stored]:
    size = size_of(path)
    with opened(path) as stream:
        magic, _, count = _unpack("<QQQ", stream, path)
        if magic != _LIST_MAGIC or count > size // 8:
            raise _damaged(path, "its header is not that of a TVM parameter file")
        names = []
        for _ in range(count):
            (length,) = _unpack("<Q", stream, path)
            if length > _MAX_NAME_BYTES:
                raise _damaged(path, f"a name is {length:,} bytes long")
            names.append(_unpack(f"{length}s", stream, path)[0].decode(errors="replace"))
        if _unpack("<Q", stream, path) != (count,) or len(set(names)) != count:
            raise _damaged(path, "its names and tensors do not pair up")
        arrays = {name: _locate(stream, path, name, size) for name in names}
        if stream.tell() != size:
            raise _damaged(path, "it goes on after its last tensor")
    return arrays


def _locate(stream: BinaryIO, path: Path, name: str, file_size: int) -> Stored:
    origin = f"{path}, tensor {name!r},"
    magic, _, _, _, rank, code, bits, lanes = _unpack("<QQiiiBBH", stream, path)
    if magic != _TENSOR_MAGIC or not 0 <= rank <= MAX_RANK:
        raise _damaged(path, f"the header of {name!r} is not a tensor's")
    if (code, bits) not in _DTYPES or lanes != 1:
        raise InputError(
            f"{origin} has an unknown type (code {code}, {bits} bits, {lanes} lanes). Dump integers or IEEE floats."
        )
    *shape, size = _unpack(f"<{rank + 1}q", stream, path)
    dtype, start = np.dtype(_DTYPES[code, bits]), stream.tell()
    require_size(origin, min(size, file_size - start), dtype, tuple(shape))
    require_size(origin, size, dtype, tuple(shape))
    stream.seek(start + size)
    return Stored(origin, dtype, tuple(shape), partial(read_bytes, path, start, size))


def _unpack(layout: str, stream: BinaryIO, path: Path) -> tuple[Any, ...]:
    data = stream.read(struct.calcsize(layout))
    if len(data) < struct.calcsize(layout):
        raise _damaged(path, "it was cut short")
    return struct.unpack(layout, data)


def _damaged(path: Path, reason: str) -> InputError:
    return InputError(f"{path} is damaged: {reason}. Copy or dump it again.")
