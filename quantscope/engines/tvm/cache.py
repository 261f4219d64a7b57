"""Compiled kernels on disk, found by the hash of what they were compiled from."""

import contextlib
import hashlib
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

_DIGEST_BYTES = 32
_UNUSED_SECONDS = 60 * 24 * 3600


def cache_folder() -> Path:
    root = Path(os.environ.get("XDG_CACHE_HOME", ""))
    return (root if root.is_absolute() else Path.home() / ".cache") / "quantscope" / "kernels"


class Cache:
    """Each file is a checksum and a payload, so a damaged one is rebuilt.

    `failure` holds the reason why an entry could not be saved. That costs only time, so it is no error.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.failure: OSError | None = None
        self.built = 0

    def fetch(self, source: str, build: Callable[[], bytes]) -> bytes:
        """The payload for `source`, which must spell out everything that the payload depends on."""
        key = hashlib.sha256(source.encode()).hexdigest()
        path = self.folder / key
        if (payload := _read(path)) is not None:
            return payload
        payload = build()
        self.built += 1
        try:
            _write(path, payload)
        except OSError as error:
            self.failure = error
        return payload

    def drop_unused(self) -> None:
        """Delete entries that no build has read for two months."""
        for path in self.folder.glob("*"):
            with contextlib.suppress(OSError):  # another process may get there first
                if path.stat().st_mtime < time.time() - _UNUSED_SECONDS:
                    path.unlink()


def _checksum(path: Path, payload: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + payload).digest()


def _read(path: Path) -> bytes | None:
    try:
        content = path.read_bytes()
    except OSError:
        return None
    payload = content[_DIGEST_BYTES:]
    if content[:_DIGEST_BYTES] != _checksum(path, payload):
        return None
    with contextlib.suppress(OSError):  # a read-only cache still serves
        os.utime(path)
    return payload


def _write(path: Path, payload: bytes) -> None:
    # The entries are machine code, so only their owner may add to them.
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    descriptor, draft = tempfile.mkstemp(dir=path.parent, suffix=".part")
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(_checksum(path, payload) + payload)
        Path(draft).replace(path)
    finally:
        Path(draft).unlink(missing_ok=True)
