"""Rockchip's `accuracy_analysis` snapshots: one text or .npy file a layer, for the board and for its simulator."""

import io
import re
from dataclasses import replace
from pathlib import Path

import numpy as np

from quantscope.core import Array, Encoding, InputError, Tensor, listing
from quantscope.vendors.files import find, require_same_tensors, side_text, size_of, stale_warnings
from quantscope.vendors.grids import as_codes, find_step
from quantscope.vendors.rknn.encodings import read_tensors
from quantscope.vendors.stored import MAX_ELEMENTS, may_be_codes, npy_file, plain_entry, read_bytes
from quantscope.vendors.trace import Trace, TraceEntry

USES_ARTIFACTS = True
_MAP = "map_name_to_file.txt"
_CFG = "*.quantization.cfg"
_RUNS = ("runtime", "simulator", "golden")
_SUFFIX = re.compile(r"(_shape4_.+|[-_](int8|int16|float16|float32|rs|mm|conv|sw|tp|shape4))$")
_CONVERSION = re.compile(r"[-_](int8|int16|float16|float32)$")
# Half of the last printed digit, and float32's own rounding.
_PRINTED, _FLOAT32 = 5.01e-7, 2.0**-23
# A value takes at least a digit and a line end.
_MAX_TEXT_BYTES = 2 * MAX_ELEMENTS
_NOT_THE_BOARD = {
    "simulator": "This is RKNN's simulator, not the board. Pass target= to accuracy_analysis to get runtime/.",
    "golden": "This is RKNN's golden run, which is in float: it says nothing of the board or of quantization.",
}


def recognizes(path: Path) -> bool:
    return path.is_dir() and bool(_snapshots(path))


def device_names(name: str) -> list[str]:
    """The layer's own name, and that of its file."""
    return list(dict.fromkeys((name, re.sub(r"[^A-Za-z0-9_-]", "_", name), re.sub(r"[^A-Za-z0-9_]", "_", name))))


def read_map(path: Path) -> dict[str, str]:
    """Layer names by their files' stems, in execution order."""
    lines = [(number, line.strip()) for number, line in enumerate(side_text(path).split("\n"), 1) if line.strip("- \t")]
    names: dict[str, str] = {}
    for number, line in lines:
        if line.split() == ["layer_name", "file_name"]:
            continue
        match = re.fullmatch(r"(.*?\S)\s+(\S+)\.(?:txt|npy)", line)
        if match is None:
            raise InputError(f"{path}, line {number}: expected a layer's name and its file. Copy the file again.")
        if names.setdefault(match[2], match[1]) != match[1]:
            raise InputError(
                f"{path}: {names[match[2]]!r} and {match[1]!r} share one file, so one overwrote the other. "
                "Rename one of them in the model, and take the snapshot again."
            )
    return names


def open_dump(path: Path, artifacts: Path | None) -> Trace:
    snapshots = _snapshots(path)
    if not snapshots:
        raise InputError(f"{path} has no runtime/ or simulator/ folder with layer files. Give an RKNN snapshot folder.")
    run = path.name if snapshots == [path.parent] else _default_run(snapshots)
    samples = {snapshot / run: _files(snapshot, run) for snapshot in snapshots}
    require_same_tensors(samples)
    stems = list(samples[snapshots[0] / run])
    map_path, cfg_path = _side_files(path, snapshots[0], artifacts)
    names = read_map(map_path) if map_path.exists() else {}
    warnings = [_NOT_THE_BOARD[run]] if run in _NOT_THE_BOARD else []
    warnings += stale_warnings([list(files.values()) for files in samples.values()])
    if names:
        if stale := [stem for stem in stems if stem not in names]:
            warnings.append(f"Stale files from an older run, which {_MAP} lacks, were left out: {listing(stale)}.")
        stems = [stem for stem in names if stem in samples[snapshots[0] / run]]
    if not stems:
        raise InputError(f"{map_path} lists none of the files in {snapshots[0] / run}. Give the snapshot's own map.")

    for snapshot in snapshots:
        _refuse_cut_files({stem: samples[snapshot / run][stem] for stem in stems}, snapshot, run)
    entries = tuple(_entry(names.get(stem, stem), [files[stem] for files in samples.values()]) for stem in stems)
    if len({entry.name for entry in entries}) < len(entries):
        raise InputError(f"{map_path} gives one name to two files. Copy it again.")
    entries = _in_fp16(entries, len(samples))
    if cfg_path:
        entries = _on_grids(entries, len(samples), cfg_path)
        if not any(entry.grid for entry in entries):
            warnings.append(
                f"No tensor is on its grid in {cfg_path.name}, which is from another build. It was not used."
            )
    read = [*(files[stem] for files in samples.values() for stem in stems), *([map_path] if names else [])]
    folders = tuple(snapshot.name for snapshot in snapshots)
    return Trace(
        "rknn", folders, entries, tuple(warnings), (*read, *filter(None, [cfg_path])), bool(names), device_names
    )


def _side_files(path: Path, snapshot: Path, artifacts: Path | None) -> tuple[Path, Path | None]:
    """Where the map is or would be, and the quantization.cfg. The toolkit writes that one beside its snapshots."""
    if artifacts and not artifacts.is_dir():
        return (snapshot / _MAP, artifacts) if artifacts.suffix == ".cfg" else (artifacts, None)
    folders = [artifacts] if artifacts else [snapshot, path, path.parent]
    found = next(filter(None, (find(folder, _CFG) for folder in folders)), [])
    has_map = bool(artifacts and (artifacts / _MAP).exists())
    if artifacts and not has_map and len(found) != 1:
        raise InputError(f"{artifacts} has no {_MAP}, and not one {_CFG}. Give the file itself.")
    return (artifacts if artifacts and has_map else snapshot) / _MAP, found[0] if len(found) == 1 else None


def _in_fp16(entries: tuple[TraceEntry, ...], samples: int) -> tuple[TraceEntry, ...]:
    """An fp16 build's tensors in their own type. Pixels are on that grid in any build, so most tensors must be."""

    def is_half(values: Array) -> bool:
        with np.errstate(over="ignore", invalid="ignore"):
            gaps = np.abs(values.astype(np.float16).astype(np.float64) - values)
        return values.dtype == np.float32 and not (gaps > _PRINTED + _FLOAT32 * np.abs(values)).any()

    def halved(entry: TraceEntry) -> TraceEntry:
        return replace(entry, read=lambda sample: Tensor.plain(entry.read(sample).codes.astype(np.float16)), step=None)

    half = {one.name for one in entries if all(is_half(one.read(sample).codes) for sample in range(samples))}
    if 2 * sum(one.name in half and not one.step for one in entries) <= len(entries):
        half -= {entry.name for entry in entries if entry.step}
    return tuple(halved(entry) if entry.name in half else entry for entry in entries)


def _on_grids(entries: tuple[TraceEntry, ...], samples: int, cfg_path: Path) -> tuple[TraceEntry, ...]:
    """As codes, where the values confirm the file. It also lists tensors inside layers, which are never rounded."""
    recorded = read_tensors(side_text(cfg_path), cfg_path)

    def on_grid(entry: TraceEntry) -> TraceEntry:
        found = (recorded.get(entry.name + suffix) for suffix in ("", "_int8", "_int16"))
        given = next((one for one in found if one and one.format.is_integer and one.scale.size == 1), None)
        if given is None:
            return entry
        grid = Encoding.of(given.format.dtype, given.scale, given.zero_point)

        def read(sample: int) -> Tensor:
            return as_codes(entry.read(sample).as_operand(), grid)

        return (
            replace(entry, read=read, grid=grid) if all(read(at).encoding == grid for at in range(samples)) else entry
        )

    return tuple(map(on_grid, entries))


def _files(snapshot: Path, run: str) -> dict[str, Path]:
    """By stem. An .npy file has the shape and all digits, so it outranks the text."""
    patterns = (f"{run}/*.txt", f"{run}/*.npy", f"{run}/npy/*.npy", f"npy/{run}/*.npy")
    return {file.stem: file for pattern in patterns for file in find(snapshot, pattern)}


def _snapshots(path: Path) -> list[Path]:
    if path.name in _RUNS and _files(path.parent, path.name):
        return [path.parent]
    for folders in ([path], find(path, "*/")):
        if found := [folder for folder in folders if any(_files(folder, run) for run in _RUNS)]:
            return found
    return []


def _default_run(snapshots: list[Path]) -> str:
    run = next(run for run in _RUNS if any(_files(snapshot, run) for snapshot in snapshots))
    if run == "golden":
        raise InputError(
            f"{snapshots[0]} has only golden/, RKNN's float run. Copy runtime/ or simulator/ too, "
            "or give the golden folder itself."
        )
    return run


def _refuse_cut_files(files: dict[str, Path], snapshot: Path, run: str) -> None:
    """Text records no size, but the same layer's file in another run has it."""
    texts = {stem: file for stem, file in files.items() if file.suffix == ".txt"}
    is_ended = {stem: read_bytes(file, max(size_of(file) - 1, 0), 1) == b"\n" for stem, file in texts.items()}
    others = next(filter(None, (_files(snapshot, other) for other in reversed(_RUNS) if other != run)), {})
    for stem, file in texts.items():
        if not is_ended[stem] and any(is_ended.values()):
            raise InputError(f"{file} ends in the middle of a line. It was cut short; copy it again.")
        if stem in others and (count := _count(file)) < (expected := _count(others[stem])):
            raise InputError(
                f"{file} has {count:,} values, but {others[stem]} has {expected:,}. It was cut short; copy it again."
            )


def _text(path: Path) -> bytes:
    if (size := size_of(path)) > _MAX_TEXT_BYTES:
        raise InputError(f"{path} is over {_MAX_TEXT_BYTES >> 20} MB, the limit for a tensor as text. Use its .npy.")
    return read_bytes(path, 0, size).removeprefix(b"\xef\xbb\xbf").strip()


def _count(path: Path) -> int:
    if path.suffix == ".npy":
        return int(np.prod(npy_file(path).shape))
    text = _text(path)
    return text.count(b"\n") + bool(text)


def _parse(path: Path) -> Array:
    if not (text := _text(path).decode(errors="replace").strip()):
        raise InputError(f"{path} is empty. Copy it again.")
    try:
        values = np.loadtxt(io.StringIO(text), np.float32, comments=None, ndmin=2)
    except ValueError as error:
        raise InputError(f"{path} is damaged: expected one number a line ({error}). Copy it again.") from error
    if values.shape[1] != 1:
        raise InputError(f"{path} has {values.shape[1]} numbers a line, where RKNN writes one. Copy it again.")
    return values.ravel()


def _entry(name: str, files: list[Path]) -> TraceEntry:
    forms = [name]
    while (shorter := _SUFFIX.sub("", forms[-1])) not in ("", forms[-1]):
        forms.append(shorter)
    # A conversion keeps the values. After any other suffix, the file may hold another tensor or axis order.
    aliases = tuple(forms[1:2]) if _CONVERSION.search(name) else ()
    hints = tuple(forms[1:])
    if all(file.suffix == ".npy" for file in files):
        arrays = [npy_file(file) for file in files]
        if may_be_codes(arrays[0].dtype):
            raise InputError(f"There is no scale for the integers in {files[0]}. Describe it with a native manifest.")
        step = find_step(array.load() for array in arrays) if arrays[0].dtype.kind == "f" else None
        return replace(plain_entry(name, arrays, aliases), step=step, hints=hints)

    def read(sample: int) -> Tensor:
        file = files[sample]
        return Tensor.plain(npy_file(file).load().ravel() if file.suffix == ".npy" else _parse(file))

    sizes = [read(sample).codes.size for sample in range(len(files))]
    if min(sizes) < max(sizes):
        raise InputError(
            f"{files[sizes.index(min(sizes))]} has {min(sizes):,} values, but another sample's has {max(sizes):,}. "
            "It was cut short; copy it again."
        )
    step = find_step(read(sample).codes for sample in range(len(files)))
    return TraceEntry(name, read, aliases=aliases, step=step, hints=hints)
