"""Telling whether a file has changed."""

import hashlib
import time
from pathlib import Path
from typing import NamedTuple

from quantscope.core import unreadable
from quantscope.runtime.in_memory import InMemory


class Stamp(NamedTuple):
    """What any write to a file changes. Unlike the time of modification, `changed_ns` cannot be set back."""

    changed_ns: int
    modified_ns: int
    size: int
    inode: int


def stamp(path: Path) -> Stamp:
    """All -1 for a file that is not there."""
    try:
        status = path.stat()
    except OSError:
        return Stamp(-1, -1, -1, -1)
    return Stamp(status.st_ctime_ns, status.st_mtime_ns, status.st_size, status.st_ino)


def file_sha256(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise unreadable(path, error) from error


class FileHashes:
    """The SHA-256 of each file or object that a command asks for, read once. It can tell whether any has changed."""

    def __init__(self) -> None:
        self._began_ns = time.time_ns()
        self._known: dict[Path, tuple[Stamp, str]] = {}
        self._objects: dict[InMemory, str | None] = {}

    def __getitem__(self, path: Path) -> str:
        if path not in self._known:
            self._known[path] = stamp(path), file_sha256(path)
        return self._known[path][1]

    def of_object(self, held: InMemory) -> str | None:
        """None if it cannot be hashed. Nothing that depends on such an object may be cached, or vouched for."""
        if held not in self._objects:
            self._objects[held] = held.sha256()
        return self._objects[held]

    def predates(self, path: Path) -> bool:
        """Whether the file was last written before the command began."""
        return stamp(path).changed_ns <= self._began_ns

    def unchanged(self) -> bool:
        known = list(self._known.items())
        if any(sha256 and held.sha256() != sha256 for held, sha256 in list(self._objects.items())):
            return False
        return all(stamp(path) == hashed and hashed.changed_ns <= self._began_ns for path, (hashed, _) in known)
