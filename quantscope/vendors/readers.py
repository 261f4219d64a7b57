"""Tells which format a dump is in, and opens it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from quantscope.core import InputError, listing, nearest, unreadable
from quantscope.runtime.plugins import load_plugin, registered
from quantscope.vendors.files import find
from quantscope.vendors.trace import Trace

# A reader is a module with `recognizes(path)`, `open_dump(path, artifacts)` and, if it takes any, `USES_ARTIFACTS`.
_OWN = {
    name: f"quantscope.vendors.{name}.dump" for name in ("native", "tidl", "tvm", "polygraphy", "qnn", "rknn", "aimet")
}
_OWN["npy"] = "quantscope.vendors.numpy.dump"


def open_trace(path: Path, format: str = "auto", artifacts: Path | None = None) -> Trace:
    """Check every file of a dump, and return it for reading one tensor at a time.

    `format` is `auto` or a reader's name; `polygraphy:NAME` also picks a runner. `artifacts` is where the
    compiler's side files are, if not beside the dump.
    """
    readers = registered("quantscope.readers", _OWN)
    name, _, runner = format.partition(":")
    name = "npy" if name.lower() == "npz" else name.lower()
    if name not in ("auto", *readers) or (runner and name != "polygraphy"):
        raise InputError(
            f"There is no trace format {format!r}. Did you mean {nearest(name, readers)}? "
            f"Use auto or one of {', '.join(readers)}."
        )
    try:
        wanted = {key: load_plugin(entry) for key, entry in readers.items() if name in ("auto", key)}
        return _open(Path(path), wanted, name, runner, Path(artifacts) if artifacts else None)
    except OSError as error:
        raise unreadable(error.filename or path, error) from error


def _open(path: Path, readers: Mapping[str, Any], name: str, runner: str, artifacts: Path | None) -> Trace:
    for given in filter(None, (path, artifacts)):
        if not given.exists():
            raise InputError(f"{given} does not exist. Check the path.")
    name = _detect(path, readers) if name == "auto" else name
    if artifacts and not getattr(readers[name], "USES_ARTIFACTS", False):
        raise InputError(
            f"{path} is a {name} trace, which has no use for the artifacts in {artifacts}. Leave them out."
        )
    trace: Trace = readers[name].open_dump(path, artifacts, *filter(None, [runner]))
    return trace


def _detect(path: Path, readers: Mapping[str, Any]) -> str:
    names = [name for name, reader in readers.items() if reader.recognizes(path)]
    if not names:
        raise InputError(
            f"{path} is not a trace in a known format ({', '.join(readers)}). {_hint(path, readers)}"
            "A manifest.json can describe any other dump; see docs/vendors.md."
        )
    # A manifest outranks the files that it describes, and other formats may have .npy files too.
    vendors = [name for name in names if name != "npy"]
    if len(vendors) > 1 and names[0] != "native":
        raise InputError(f"{path} has files of the formats {' and '.join(vendors)}. Choose one with `format`.")
    return (vendors or names)[0]


def _hint(path: Path, readers: Mapping[str, Any]) -> str:
    if not path.is_dir():
        return "If it is one file of a dump, give the folder. Unpack an archive first. "
    children = find(path, "*")
    inner = [
        child.name
        for child in children[:20]
        if (child.is_dir() or child.is_file()) and any(reader.recognizes(child) for reader in readers.values())
    ]
    if inner:
        return f"Give the trace inside it: {listing(inner)}. "
    return f"It holds {listing([child.name for child in children]) or 'nothing'}. "
