"""Finding a dump's files, and the checks on them that all formats share."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

from pydantic import TypeAdapter, ValidationError

from quantscope.core import InputError, listing, numeric_order, read_text, unreadable

MAX_SIDE_FILE_BYTES = 512 * 2**20
STALE_AFTER_SECONDS = 600

Schema = TypeVar("Schema")


@contextmanager
def opened(path: Path) -> Iterator[BinaryIO]:
    # Opening a pipe would wait forever.
    if not path.is_file():
        raise InputError(f"{path} {'is not a file' if path.exists() else 'is missing'}. Copy the whole dump again.")
    try:
        with path.open("rb") as stream:
            yield stream
    except OSError as error:
        raise unreadable(path, error) from error


def size_of(path: Path) -> int:
    with opened(path) as stream:
        return stream.seek(0, 2)


def side_text(path: Path) -> str:
    if size_of(path) > MAX_SIDE_FILE_BYTES:
        raise InputError(f"{path} is over {MAX_SIDE_FILE_BYTES >> 20} MB, the limit for a text file. Check the path.")
    return read_text(path)


def validated(schema: type[Schema], values: Any, path: Path, expected: str) -> Schema:
    """`expected` says what the file should be, as in "a QNN net.json"."""
    try:
        return TypeAdapter(schema).validate_python(values)
    except ValidationError as error:
        problem = error.errors()[0]
        place = ".".join(map(str, problem["loc"])) or "the top level"
        reason = problem["msg"].removeprefix("Value error, ")
        raise InputError(f"{path} is damaged, or is not {expected}. At {place}: {reason}.") from error


def in_natural_order(paths: Iterable[Path]) -> list[Path]:
    """frame2 before frame10."""
    return sorted(paths, key=lambda path: (numeric_order(path.as_posix()), path.as_posix()))


def find(folder: Path, pattern: str) -> list[Path]:
    """Matches of a glob, without the hidden files and folders that operating systems and archivers add."""

    def is_hidden(path: Path) -> bool:
        return any(part.startswith(".") or part == "__MACOSX" for part in path.relative_to(folder).parts)

    return in_natural_order(path for path in folder.glob(pattern) if not is_hidden(path))


def sample_folders(folder: Path, pattern: str) -> list[Path]:
    """The folder itself if it has files of this pattern, else its subfolders that do."""
    if find(folder, pattern):
        return [folder]
    return in_natural_order({folder / path.relative_to(folder).parts[0] for path in find(folder, f"*/{pattern}")})


def require_same_tensors(names_by_sample: Mapping[Any, Iterable[str]]) -> None:
    """Keys name the samples for the user."""
    names = {sample: set(found) for sample, found in names_by_sample.items()}
    everywhere = set[str]().union(*names.values())
    for sample, found in names.items():
        if missing := sorted(everywhere - found):
            other = next(other for other in names if missing[0] in names[other])
            raise InputError(
                f"{sample} lacks {listing(missing)}, which {other} has. Every sample needs the same tensors: "
                "copy the dump again, or remove what is left from an older run."
            )


def stale_warnings(samples: Iterable[Sequence[Path]]) -> list[str]:
    """A device writes one sample's files in one go, so a long pause between them means two runs."""
    for files in samples:
        times = sorted((path.stat().st_mtime, path) for path in files)
        pauses = [later for (earlier, _), (later, _) in pairwise(times) if later - earlier > STALE_AFTER_SECONDS]
        if pauses:
            older = [path.name for path in in_natural_order(path for time, path in times if time < pauses[-1])]
            return [
                f"{len(older)} of {len(files)} files are over {STALE_AFTER_SECONDS // 60} minutes older than the rest, "
                f"and may be stale files from an older run: {listing(older)}. If so, empty the folder and dump again."
            ]
    return []
