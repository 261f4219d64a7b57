"""Python objects that a config built in code holds in place of files: a model, arrays, samples or a hook."""

import hashlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, Self, TypeAlias

from quantscope.core import InputError

ObjectKind: TypeAlias = Literal["model", "values", "samples", "code"]

_CHUNK_BYTES = 16 << 20


class InMemory(str):
    """An object in place of a file. As text, it is what messages and saved configs call it: `<label in memory>`.

    It holds the caller's own `value`, which is read as it is at each command, and never changed.
    Two are equal only if they hold the very same objects, since any two lambdas have the same name.
    """

    value: Any
    kind: ObjectKind
    label: str

    def __new__(cls, value: Any, kind: ObjectKind, label: str) -> Self:
        # Without the marks that would make it read as a path or as file.py:name.
        label = re.sub(r"[^\w .@%+-]+", "_", label)[:80]
        self = super().__new__(cls, f"<{label} in memory>")
        self.value, self.kind, self.label = value, kind, label
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.value, self.kind, self.label)

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __eq__(self, other: object) -> bool:
        return isinstance(other, InMemory) and self._identity() == other._identity()

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(self.kind)

    def _identity(self) -> object:
        if type(self.value) is dict:
            return {key: id(part) for key, part in self.value.items()}
        return id(self.value), self.kind == "code" and self.label

    @property
    def name(self) -> str:
        """As `Path.name`, for messages."""
        return str(self)

    def model_bytes(self) -> bytes:
        """What `onnx.save` would write."""
        from google.protobuf.message import EncodeError

        try:
            return bytes(self.value.SerializeToString())
        except (EncodeError, ValueError) as error:
            raise InputError(
                f"protobuf cannot serialize it ({error}). Save a model of over 2 GB with "
                "onnx.save(model, path, save_as_external_data=True), and give the path."
            ) from error

    def sha256(self) -> str | None:
        """Of the content as it is now. None for code, and for any object that could run code when it is read."""
        if self.kind == "model":
            return hashlib.sha256(self.model_bytes()).hexdigest()
        digest = hashlib.sha256()
        for piece in [None] if self.kind == "code" else _content(self.value):
            if piece is None:
                return None
            digest.update(piece)
        return digest.hexdigest()


# Where a config's model, arrays or labels are.
Stored: TypeAlias = Path | InMemory


def stands_for_object(text: object) -> bool:
    """Whether this is an `InMemory`, or all that a saved config keeps of one."""
    return isinstance(text, str) and re.fullmatch(r"<[^<>]* in memory>", text) is not None


def is_array(value: Any) -> bool:
    """Of numpy, or of a library whose arrays numpy takes, such as torch or pandas."""
    return hasattr(type(value), "__array__") and hasattr(value, "shape")


def as_numpy(value: Any, origin: str) -> Any:
    import numpy as np

    if np.ma.is_masked(value):
        raise InputError(f"{origin} has masked values. Fill them in, or leave those samples out.")
    try:
        return np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(
            f"{origin} is not one array ({str(error).rstrip('.')}). Give a numpy array, or for samples that differ in "
            "shape, a list with one entry a sample, such as (inputs, label)."
        ) from error


def _content(value: Any) -> Iterator[bytes | None]:
    """Bytes that differ for any two values that differ, or None among them. A subclass could hide any state."""
    from quantscope.core import Sample

    kind = type(value)
    if value is None or kind in (bool, int, float, str, bytes):
        yield f"{value!a},".encode()
    elif kind in (list, tuple, dict, Sample):
        parts = vars(value).items() if kind is Sample else value.items() if kind is dict else value
        yield f"{kind.__name__} {len(parts)}:".encode()
        for part in parts:
            yield from _content(part)
    elif is_array(value):
        yield from _array_content(value)
    else:
        yield None


def _array_content(value: Any) -> Iterator[bytes | None]:
    try:
        array = as_numpy(value, "An entry")
    except InputError:  # a tensor on a GPU, say, which only a hook can take
        yield None
        return
    yield f"array {array.dtype.descr} {array.shape}:".encode()
    if array.dtype.hasobject:
        yield from _content(array.tolist())
        return
    rows = array[None] if array.ndim == 0 else array
    step = max(1, _CHUNK_BYTES // max(1, rows[:1].nbytes))
    for start in range(0, len(rows), step):
        yield rows[start : start + step].tobytes()
