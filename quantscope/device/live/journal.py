"""A device's answers on disk: memory stays flat, and a run that broke off can go on where it ended."""

import io
import os
import struct
import tempfile
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, TypeAlias

from quantscope.core import InputError, Sample, Tensor
from quantscope.runtime import codec
from quantscope.runtime.cache_entry import fingerprint

# A record's length and checksum.
_HEADER = struct.Struct("<QI")
Place: TypeAlias = tuple[int, int]


@dataclass(frozen=True, slots=True)
class Answer:
    """One call's record, which follows those of its tensors."""

    key: str
    places: dict[str, Place]
    cpu_nodes: tuple[str, ...]


class Journal:
    """An append-only file of answers, each found by the very inputs that it was given for.

    It replaces the file at `path`, whose whole records it takes over only to `resume`. Without a path, nothing outlives
    it. One thread adds, and any may read.
    """

    def __init__(self, path: Path | None, resume: bool) -> None:
        self._answers: dict[str, Answer] = {}
        self._size = 0
        if path:
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        # A file of its own, so that two commands never write to one.
        self._file, draft = tempfile.mkstemp(dir=path and path.parent)
        if path and resume and path.exists():
            with path.open("rb") as earlier:
                self._take_over(earlier)
        self.earlier = frozenset(self._answers)
        if path:
            Path(draft).replace(path)
        else:
            Path(draft).unlink()

    @staticmethod
    def key(sample: Sample, all_layers: bool) -> str:
        return fingerprint(sample.index, sample.inputs, all_layers)

    def find(self, key: str) -> Answer | None:
        return self._answers.get(key)

    def add(self, key: str, tensors: Mapping[str, Tensor], cpu_nodes: tuple[str, ...]) -> Answer:
        places = {name: self._append(b"".join(codec.encode(tensor))) for name, tensor in tensors.items()}
        answer = Answer(key, places, cpu_nodes)
        self._append(b"".join(codec.encode(answer)))
        self._answers[key] = answer
        return answer

    def read(self, answer: Answer, name: str) -> Tensor:
        start, length = answer.places[name]
        tensor: Tensor = _decoded(os.pread(self._file, length, start))
        return tensor

    def close(self) -> None:
        os.close(self._file)

    def _append(self, payload: bytes) -> Place:
        try:
            with open(self._file, "ab", closefd=False) as file:
                file.write(_HEADER.pack(len(payload), zlib.crc32(payload)) + payload)
        except OSError as error:
            raise InputError(
                f"its results cannot be stored ({error.strerror}). Set XDG_CACHE_HOME to a folder with room, "
                "or lower `compare.samples`."
            ) from error
        self._size += _HEADER.size + len(payload)
        return self._size - len(payload), len(payload)

    def _take_over(self, earlier: IO[bytes]) -> None:
        """Up to the first record that is cut or damaged."""
        size = os.fstat(earlier.fileno()).st_size
        while len(header := earlier.read(_HEADER.size)) == _HEADER.size:
            length, checksum = _HEADER.unpack(header)
            if not 0 < length <= size or zlib.crc32(payload := earlier.read(length)) != checksum:
                return
            self._append(payload)
            if isinstance(record := _decoded(payload), Answer):
                self._answers[record.key] = record


def _decoded(payload: bytes) -> Any:
    return codec.decode(io.BytesIO(payload).readinto)
