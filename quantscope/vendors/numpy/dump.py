"""Plain numpy dumps: a folder with one .npy a tensor or an .npz, or a folder with one of either a sample."""

import io
import re
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from quantscope.core import InputError
from quantscope.vendors.files import find, opened, sample_folders, stale_warnings
from quantscope.vendors.stored import MAX_NPY_HEADER_BYTES, Stored, npy_array, npy_file, plain_entries
from quantscope.vendors.trace import Trace


def recognizes(path: Path) -> bool:
    if path.is_dir():
        return bool(sample_folders(path, "*.npy") or find(path, "*.npz"))
    return path.suffix.lower() in (".npy", ".npz")


def device_names(name: str) -> list[str]:
    """The usual ways of making a file name of a tensor's name."""
    slashless, plain = name.replace("/", "_"), re.sub(r"[^A-Za-z0-9_]", "_", name)
    names = [slashless, slashless.replace(":", "_"), plain, name.replace("/", "-"), name.replace("/", ".")]
    return list(dict.fromkeys([name, *names, name.lstrip("/"), *(changed.lstrip("_-.") for changed in names)]))


def open_dump(path: Path, artifacts: Path | None) -> Trace:
    stale = []
    if folders := sample_folders(path, "*.npy") if path.is_dir() else []:
        listed = {folder: find(folder, "**/*.npy") for folder in folders}
        samples = {
            folder: {file.relative_to(folder).with_suffix("").as_posix(): npy_file(file) for file in found}
            for folder, found in listed.items()
        }
        files = [file for found in listed.values() for file in found]
        stale = stale_warnings(listed.values())
    else:
        files = find(path, "*.npz") if path.is_dir() else [path]
        samples = {file: _arrays_in(file) for file in files}
    if_empty = f"{path} holds no arrays. Save each tensor as NAME.npy, or all of them in one .npz."
    entries = plain_entries(samples, if_empty)
    names = tuple(sample.name if sample.is_dir() else sample.stem for sample in samples)
    return Trace("npy", names, entries, tuple(stale), tuple(files), is_ordered=False, device_names=device_names)


@contextmanager
def _archive(path: Path) -> Iterator[zipfile.ZipFile]:
    with opened(path) as stream:
        try:
            with zipfile.ZipFile(stream) as archive:
                yield archive
        except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError, KeyError, OSError) as error:
            raise InputError(f"{path} is damaged, or is not an .npz file ({error}). Copy or save it again.") from error


def _arrays_in(path: Path) -> dict[str, Stored]:
    if path.suffix.lower() == ".npy":
        return {path.stem: npy_file(path)}
    arrays = {}
    with _archive(path) as archive:
        for member in archive.infolist():
            name = member.filename.removesuffix(".npy")
            if member.is_dir():
                continue
            if name in arrays:
                raise InputError(f"{path} holds {name!r} twice. Save it again.")
            with archive.open(member) as stream:
                head = io.BytesIO(stream.read(MAX_NPY_HEADER_BYTES))
            arrays[name] = npy_array(f"{path}, array {name!r},", head, member.file_size, partial(_read, path, member))
    return arrays


def _read(path: Path, member: zipfile.ZipInfo) -> bytes:
    with _archive(path) as archive, archive.open(member.filename) as stream:
        return stream.read(member.file_size)
