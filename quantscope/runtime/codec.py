"""Values as JSON followed by the raw bytes of each array: for the cache, and for messages between processes.

It takes plain values, arrays, ONNX attributes, and quantscope's own dataclasses and pydantic models. Unlike a pickle,
it can make nothing else. Any mapping comes back as a dict.
"""

import dataclasses
import importlib
import json
import socket
import struct
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from pydantic import BaseModel

from quantscope.core import Array

_LENGTH = struct.Struct("<Q")
_COLLECTIONS: dict[str, Any] = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset}


def encode(value: object) -> Iterator[bytes | memoryview]:
    """The bytes in pieces, so that large arrays are not copied. Raises TypeError for a type that it does not take."""
    encoder = _Encoder()
    body = encoder.encode(value)
    header = json.dumps([body, [(array.dtype.str, array.shape) for array in encoder.arrays]]).encode()
    yield _LENGTH.pack(len(header)) + header
    for array in encoder.arrays:
        yield _bytes_of(np.asarray(array, order="C"))


def send(channel: socket.socket, value: object) -> None:
    for piece in encode(value):
        channel.sendall(piece)


def decode(read_into: Callable[[memoryview], int]) -> Any:
    """Read one value through a stream's `readinto` or a socket's `recv_into`. Raises EOFError if it ends early."""

    def fill(array: Array) -> Array:
        rest = _bytes_of(array)
        while rest:
            if not (count := read_into(rest)):
                raise EOFError
            rest = rest[count:]
        return array

    (length,) = _LENGTH.unpack(fill(np.empty(_LENGTH.size, np.uint8)).tobytes())
    body, layouts = json.loads(fill(np.empty(length, np.uint8)).tobytes())
    return _Decoder([fill(np.empty(shape, dtype)) for dtype, shape in layouts]).decode(body)


def _bytes_of(array: Array) -> memoryview:
    return array.reshape(-1).view(np.uint8).data


class _Encoder:
    """A walk from a value to JSON, which sets its arrays aside."""

    def __init__(self) -> None:
        self.arrays: list[Array] = []
        self._seen: dict[int, int] = {}

    def encode(self, value: Any) -> Any:
        if isinstance(value, np.ndarray | np.generic):
            if value.dtype.kind == "O":
                return ["strings", value.tolist()]
            self.arrays.append(np.asarray(value))
            return ["array" if isinstance(value, np.ndarray) else "scalar", len(self.arrays) - 1]
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if type(value).__name__ in _COLLECTIONS:
            return [type(value).__name__, [self.encode(item) for item in value]]
        if isinstance(value, Mapping):
            return ["dict", [(self.encode(key), self.encode(item)) for key, item in value.items()]]
        if isinstance(value, np.dtype):
            return ["dtype", value.name]
        if isinstance(value, Path):
            return ["path", str(value)]
        if isinstance(value, onnx.AttributeProto):
            return ["attribute", value.SerializeToString().hex()]
        # Nodes are compared by identity, so an object that is met twice must arrive once.
        if id(value) in self._seen:
            return ["again", self._seen[id(value)]]
        is_section = isinstance(value, BaseModel)
        names = type(value).model_fields if is_section else [field.name for field in dataclasses.fields(value)]
        fields = {name: self.encode(getattr(value, name)) for name in names}
        self._seen[id(value)] = len(self._seen)
        return ["object", [type(value).__module__, type(value).__name__, fields]]


class _Decoder:
    """A walk from JSON and arrays back to the value."""

    def __init__(self, arrays: list[Array]) -> None:
        self._arrays = arrays
        self._objects: list[Any] = []

    def decode(self, value: Any) -> Any:
        if not isinstance(value, list):
            return value
        kind, content = value
        match kind:
            case "array":
                return self._arrays[content]
            case "scalar":
                return self._arrays[content][()]
            case "strings":
                return np.array(content, object)
            case "dict":
                return {self.decode(key): self.decode(item) for key, item in content}
            case "dtype":
                return np.dtype(content)
            case "path":
                return Path(content)
            case "attribute":
                return onnx.AttributeProto.FromString(bytes.fromhex(content))
            case "again":
                return self._objects[content]
            case "object":
                return self._object(*content)
        return _COLLECTIONS[kind](self.decode(item) for item in content)

    def _object(self, module: str, name: str, fields: dict[str, Any]) -> Any:
        if not module.startswith("quantscope."):
            raise TypeError(f"{module}.{name} is not one of quantscope's types")
        made = getattr(importlib.import_module(module), name)
        values = {field: self.decode(item) for field, item in fields.items()}
        self._objects.append(made.model_construct(**values) if issubclass(made, BaseModel) else made(**values))
        return self._objects[-1]
