"""Arrays on disk. Type and size are checked when one is located; its values are read on demand."""

import io
import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import DTypeLike

from quantscope.core import Array, InputError, Shape, Tensor
from quantscope.core.npy import read_header
from quantscope.vendors.files import opened, require_same_tensors, size_of
from quantscope.vendors.trace import TraceEntry

MAX_ELEMENTS = 2**28
MAX_RANK = 16
MAX_NPY_HEADER_BYTES = 4096


@dataclass(frozen=True)
class Stored:
    """An array on disk. `origin` names it in messages, and `fetch` gives its bytes."""

    origin: str
    dtype: np.dtype[Any]
    shape: Shape
    fetch: Callable[[], bytes]
    is_fortran_order: bool = False

    def load(self) -> Array:
        data = self.fetch()
        require_size(self.origin, len(data), self.dtype, self.shape)
        values = np.frombuffer(data, self.dtype).reshape(self.shape, order="F" if self.is_fortran_order else "C")
        return values.astype(self.dtype.newbyteorder("="), order="C")


def element_count(origin: str, shape: Shape) -> int:
    if len(shape) > MAX_RANK or any(size < 0 for size in shape):
        raise InputError(f"{origin} is damaged: {list(shape[: MAX_RANK + 1])} is not a shape. Dump it again.")
    if math.prod(size or 1 for size in shape) > MAX_ELEMENTS:
        raise InputError(
            f"{origin} has the shape {list(shape)}, beyond the limit of {MAX_ELEMENTS:,} elements a tensor. "
            "Check the shape, or dump a smaller batch."
        )
    return math.prod(shape)


def require_size(origin: str, size: int, dtype: np.dtype[Any], shape: Shape) -> None:
    expected = element_count(origin, shape) * dtype.itemsize
    if size != expected:
        cause = "It was cut short" if size < expected else "It is too long"
        raise InputError(
            f"{origin} holds {size:,} bytes, but {dtype.name} {list(shape)} takes {expected:,}. "
            f"{cause}, or the type or shape is wrong. Copy or dump it again."
        )


def read_bytes(path: Path, start: int, count: int) -> bytes:
    with opened(path) as stream:
        stream.seek(start)
        return stream.read(count)


def raw_file(path: Path, dtype: DTypeLike, shape: Shape | None) -> Stored:
    """A headerless little-endian file. Its size settles one dimension of -1, and without a shape it is flat."""
    element, size = np.dtype(dtype).newbyteorder("<"), size_of(path)
    if shape is None and not size:
        raise InputError(f"{path} is empty. Copy or dump it again.")
    shape = (-1,) if shape is None else shape
    if shape.count(-1) == 1:
        rest = element.itemsize * math.prod(length for length in shape if length != -1)
        shape = tuple(-(-size // (rest or 1)) if length == -1 else length for length in shape)
    require_size(str(path), size, element, shape)
    return Stored(str(path), element, shape, partial(read_bytes, path, 0, size))


def npy_array(origin: str, head: IO[bytes], size: int, fetch: Callable[[], bytes]) -> Stored:
    """An array in .npy form, wherever it lies. `head` is a stream at its start, and `fetch` gives all `size` bytes."""
    # numpy warns of old spellings in a header that it still reads. Not in `read_header`: data sets call that from
    # several threads, where one could leave this filter in place for good.
    with warnings.catch_warnings(action="ignore"):
        shape, is_fortran_order, dtype = read_header(head, origin)
    if dtype.kind not in "biuf" or dtype.itemsize > 8:
        held = "pickled objects, which are never loaded" if dtype.hasobject else f"the type {dtype}"
        raise InputError(f"{origin} holds {held}. Save one array of integers or floats for each tensor.")
    start = head.tell()
    require_size(origin, size - start, dtype, shape)
    return Stored(origin, dtype, shape, lambda: fetch()[start:], is_fortran_order)


def npy_file(path: Path) -> Stored:
    size, head = size_of(path), io.BytesIO(read_bytes(path, 0, MAX_NPY_HEADER_BYTES))
    return npy_array(str(path), head, size, partial(read_bytes, path, 0, size))


def common_shape(arrays: Sequence[Stored]) -> Shape | None:
    return arrays[0].shape if all(array.shape == arrays[0].shape for array in arrays) else None


def plain_entry(name: str, arrays: Sequence[Stored], aliases: tuple[str, ...] = ()) -> TraceEntry:
    """A tensor of a format that records no scales, from its array in each sample."""
    for array in arrays:
        if array.dtype.name != arrays[0].dtype.name:
            raise InputError(
                f"{array.origin} is {array.dtype.name}, but {arrays[0].origin} is {arrays[0].dtype.name}. "
                "Dump all samples from one build of the model."
            )
    return TraceEntry(name, lambda sample: Tensor.plain(arrays[sample].load()), common_shape(arrays), aliases=aliases)


def may_be_codes(dtype: np.dtype[Any]) -> bool:
    """Wider integers are indices or counts, which stand for themselves."""
    return dtype.kind in "iu" and dtype.itemsize <= 2


def plain_entries(samples: Mapping[Any, Mapping[str, Stored]], if_empty: str) -> tuple[TraceEntry, ...]:
    """The entries of a dump that records no scales."""
    require_same_tensors(samples)
    if not (first := next(iter(samples.values()), None)):
        raise InputError(if_empty)
    return tuple(plain_entry(name, [arrays[name] for arrays in samples.values()]) for name in first)
