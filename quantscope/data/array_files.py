"""Reading .npy and .npz files one sample at a time, and never as pickles. Arrays in memory are read alike."""

import io
import math
import shutil
import struct
import tempfile
import threading
import weakref
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, Protocol

import numpy as np
from numpy.lib import format as npy

from quantscope.core import Array, InputError, unreadable
from quantscope.core.npy import read_header
from quantscope.runtime.in_memory import InMemory, Stored, as_numpy

SUFFIXES = (".npy", ".npz")
UNNAMED = "array"  # the key of a .npy file's one array

_IN_MEMORY_BYTES = 16 << 20
_CHUNK_BYTES = 1 << 20
_ZIP_HEADER = struct.Struct("<26xHH")  # a member's local header, ending in the lengths of two variable fields
_DAMAGE = (ValueError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error, struct.error)


class StoredArray(Protocol):
    """An array that is read in parts, each a copy."""

    shape: tuple[int, ...]
    size: int

    def row(self, index: int) -> Array:
        """One step along the first axis. A 0-d array is the same for every index."""

    def whole(self) -> Array: ...


class _ArrayInMemory:
    """A caller's array, or a list that makes one."""

    def __init__(self, values: Any, origin: str) -> None:
        array = as_numpy(values, origin)
        if array.dtype.hasobject:  # as pandas keeps names, and after some edits numbers
            array = as_numpy(array.tolist(), origin)
        if array.dtype.hasobject:
            raise InputError(
                f"{origin} holds Python objects, not numbers or names. Give a list of samples, each as (inputs, label)."
            )
        self._array, self.shape, self.size = array, array.shape, array.size

    def row(self, index: int) -> Array:
        return np.array(self._array[index] if self.shape else self._array)

    def whole(self) -> Array:
        return np.array(self._array)


class _ArrayInFile:
    """An array in an open file, which it takes over. Plain reads keep resident memory flat; a memory map does not."""

    def __init__(self, stream: IO[bytes], size: int, origin: str) -> None:
        weakref.finalize(self, stream.close)
        start = stream.tell()
        self.shape, column_major, self.dtype = read_header(stream, origin)
        self.size = math.prod(self.shape)
        if self.dtype.hasobject:
            raise InputError(
                f"{origin} holds pickled Python objects, which are never loaded. Save plain arrays: names with "
                "astype(str), and samples of different lengths as a folder with one file a sample."
            )
        self._stream, self._offset, self._origin, self._lock = stream, stream.tell(), origin, threading.Lock()
        if self._offset - start + self.size * self.dtype.itemsize > size:
            raise InputError(f"{origin} is cut short. Copy or save it again.")
        self._scattered: Array | None = None
        if column_major and self.size:
            if isinstance(stream, io.BytesIO):
                self._scattered = self._read(0, self.shape[::-1]).T
            else:
                self._scattered = np.memmap(stream, self.dtype, "r", self._offset, self.shape, "F")

    def row(self, index: int) -> Array:
        if self._scattered is not None:
            return np.array(self._scattered[index])
        return self._read(index if self.shape else 0, self.shape[1:])

    def whole(self) -> Array:
        return self._read(0, self.shape) if self._scattered is None else np.array(self._scattered)

    def _read(self, index: int, shape: tuple[int, ...]) -> Array:
        raw = bytearray(math.prod(shape) * self.dtype.itemsize)
        with self._lock:
            try:
                self._stream.seek(self._offset + index * len(raw))
                count = self._stream.readinto(raw)  # type: ignore[attr-defined]
            except OSError as error:
                raise unreadable(self._origin, error) from error
        if count != len(raw):
            raise InputError(f"{self._origin} changed while it was being read. Run again.")
        return np.ndarray(shape, self.dtype, raw)


def open_array_file(path: Stored) -> dict[str, StoredArray]:
    """The arrays of a .npy or .npz file by key, whatever its extension, or those in memory."""
    if isinstance(path, InMemory):
        if not isinstance(path.value, Mapping):
            return {UNNAMED: _ArrayInMemory(path.value, path)}
        return {str(key): _ArrayInMemory(values, f"{path}: {key!r}") for key, values in path.value.items()}
    with _reading(str(path)):
        with path.open("rb") as stream:
            magic = stream.read(len(npy.MAGIC_PREFIX))
        if magic == npy.MAGIC_PREFIX:
            return {UNNAMED: _ArrayInFile(path.open("rb"), path.stat().st_size, str(path))}
        if magic.startswith(b"PK"):
            with zipfile.ZipFile(path) as archive:
                members = [member for member in archive.infolist() if _is_array(member.filename)]
                if members:
                    return {member.filename[:-4]: _open_member(path, archive, member) for member in members}
    raise InputError(
        f"{path} is not a .npy or .npz file with arrays (pickles are never loaded). "
        "Save the data with numpy.save or numpy.savez."
    )


def _is_array(member: str) -> bool:
    return member.endswith(".npy") and not member.startswith("__MACOSX/")


def _open_member(path: Path, archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> StoredArray:
    stream: IO[bytes]
    with archive.open(member) as source:
        if member.file_size <= _IN_MEMORY_BYTES:
            stream = io.BytesIO(source.read())
        elif member.compress_type == zipfile.ZIP_STORED:
            while source.read(_CHUNK_BYTES):  # reaching the end verifies the checksum
                pass
            stream = path.open("rb")
            stream.seek(member.header_offset)
            stream.seek(sum(_ZIP_HEADER.unpack(stream.read(_ZIP_HEADER.size))), io.SEEK_CUR)
        else:
            stream = _spool(source, path)
    return _ArrayInFile(stream, member.file_size, f"{path} (array {member.filename[:-4]!r})")


def _spool(source: IO[bytes], path: Path) -> IO[bytes]:
    try:
        stream = tempfile.TemporaryFile()  # noqa: SIM115 (the array closes it)
        shutil.copyfileobj(source, stream, _CHUNK_BYTES)
        stream.seek(0)
    except OSError as error:
        raise InputError(
            f"Cannot unpack {path} to a temporary file: {error.strerror}. "
            "Set TMPDIR to a folder with more room, or save the file uncompressed with numpy.savez."
        ) from error
    return stream


@contextmanager
def _reading(origin: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise unreadable(origin, error) from error
    except _DAMAGE as error:
        raise InputError(f"{origin} is damaged ({error}). Copy or save it again.") from error
