"""The JSON file of `polygraphy run --save-outputs`. Its arrays stay on disk until they are read."""

import base64
import binascii
import io
import mmap
import re
from functools import partial
from pathlib import Path

from pydantic import BaseModel

from quantscope.core import InputError, parse_json
from quantscope.vendors.files import MAX_SIDE_FILE_BYTES, opened, size_of, validated
from quantscope.vendors.stored import MAX_NPY_HEADER_BYTES, Stored, npy_array, plain_entries, read_bytes
from quantscope.vendors.trace import Trace

_PAYLOAD = re.compile(rb'(?<!\\)"(?:array|tensor)"\s*:\s*"([A-Za-z0-9+/]*={0,2})"')
_REFERENCE_RUNNER = "onnxrt"


class _Values(BaseModel):
    """A saved array, whose payload is replaced by its start and length in the file."""

    array: tuple[int, int] | str | None = None
    tensor: object = None


class _SavedTensor(BaseModel):
    """One output of an iteration."""

    values: _Values


class _Iteration(BaseModel):
    """One sample's outputs."""

    outputs: dict[str, _SavedTensor]


class _Results(BaseModel):
    """A whole file: each Polygraphy runner's name and iterations."""

    lst: list[tuple[str, list[_Iteration]]]


def recognizes(path: Path) -> bool:
    return path.is_file() and re.search(rb'"lst"\s*:|"polygraphy_class"', read_bytes(path, 0, 4096)) is not None


def open_dump(path: Path, artifacts: Path | None, runner: str | None = None) -> Trace:
    """`runner` is the start of a runner's name, for a file with several."""
    results = validated(_Results, parse_json(_without_payloads(path), path), path, "from `polygraphy --save-outputs`")
    name, iterations = _choose(results.lst, runner, path)
    samples = {
        f"{path}, iteration {number},": {
            tensor: _locate(path, f"{path}, iteration {number}, tensor {tensor!r},", output.values)
            for tensor, output in iteration.outputs.items()
        }
        for number, iteration in enumerate(iterations)
    }
    if_empty = f"{path} holds no outputs for {name}. Run polygraphy again with --save-outputs."
    entries, warnings = plain_entries(samples, if_empty), []
    if runner is None and name.startswith(_REFERENCE_RUNNER):
        warnings.append(f"{path.name} has only onnxruntime's outputs. For TensorRT's, run polygraphy with --trt.")
    elif runner is None and len(results.lst) > 1:
        warnings.append(f"{path.name} has {len(results.lst)} runners, and {name} was taken for the device.")
    numbers = tuple(str(number) for number in range(len(samples)))
    return Trace("polygraphy", numbers, entries, tuple(warnings), (path,), is_ordered=False)


def _without_payloads(path: Path) -> str:
    if not size_of(path):
        raise InputError(f"{path} is empty. Copy it again.")
    parts: list[bytes] = []
    with opened(path) as stream, mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as content:
        spans = [match.span(1) for match in _PAYLOAD.finditer(content)]
        if len(content) - sum(end - start for start, end in spans) > MAX_SIDE_FILE_BYTES:
            raise InputError(f"{path} is damaged, or is not from `polygraphy --save-outputs`. Copy it again.")
        position = 0
        for start, end in spans:
            parts += [content[position : start - 1], b"[%d,%d]" % (start, end - start)]
            position = end + 1
        parts.append(content[position:])
    return b"".join(parts).decode("utf-8-sig", errors="replace")


def _choose(runs: list[tuple[str, list[_Iteration]]], runner: str | None, path: Path) -> tuple[str, list[_Iteration]]:
    if runner is not None:
        chosen = [run for run in runs if run[0].startswith(runner)]
    else:
        chosen = [run for run in runs if not run[0].startswith(_REFERENCE_RUNNER)] or runs
    if len(chosen) != 1:
        raise InputError(
            f"{path} has the runners {[name for name, _ in runs]}. "
            "Choose one by the start of its name, with a format such as polygraphy:trt-runner-N0."
        )
    return chosen[0]


def _locate(path: Path, origin: str, values: _Values) -> Stored:
    if values.tensor is not None:
        raise InputError(f"{origin} is a torch pickle, which is never loaded. Save the outputs as numpy arrays.")
    if not isinstance(values.array, tuple) or values.array[1] % 4 or min(values.array) < 4:
        raise InputError(f"{origin} is damaged: its `array` is not base64 text. Copy the file again.")
    start, length = values.array
    head = io.BytesIO(_decode(path, origin, start, min(length, MAX_NPY_HEADER_BYTES)))
    size = length // 4 * 3 - read_bytes(path, start + length - 2, 2).count(b"=")
    return npy_array(origin, head, size, partial(_decode, path, origin, start, length))


def _decode(path: Path, origin: str, start: int, length: int) -> bytes:
    try:
        return base64.b64decode(read_bytes(path, start, length), validate=True)
    except binascii.Error as error:
        raise InputError(f"{origin} is damaged: its `array` is not base64 text. Copy the file again.") from error
