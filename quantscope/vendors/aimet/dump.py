"""What AIMET's `LayerOutputUtil` writes: `outputs/layer_outputs_<i>/<tensor>.raw`, flat and in float32."""

import re
from pathlib import Path

import numpy as np

from quantscope.core import InputError, Tensor, listing, parse_json
from quantscope.vendors.files import find, require_same_tensors, side_text, stale_warnings, validated
from quantscope.vendors.grids import find_step
from quantscope.vendors.stored import raw_file
from quantscope.vendors.trace import Trace, TraceEntry

_NAMES = "layer_output_name_order.json"
_SAMPLES = "layer_outputs_[0-9]*"


def recognizes(path: Path) -> bool:
    return path.is_dir() and bool(_samples(path))


def device_names(name: str) -> list[str]:
    return [re.sub(r"\W+", "_", name.replace("_updated", ""))]


def open_dump(path: Path, artifacts: Path | None) -> Trace:
    samples = {folder: {file.stem: file for file in find(folder, "*.raw")} for folder in _samples(path)}
    if not samples:
        raise InputError(f"{path} has no outputs/layer_outputs_<i>/*.raw files. Give LayerOutputUtil's `dir_path`.")
    require_same_tensors(samples)
    first, found = next(iter(samples.items()))
    names, warnings = list(found), stale_warnings([list(files.values()) for files in samples.values()])
    side_files = [file for file in [first.parent.parent / _NAMES] if file.exists()]
    for file in side_files:
        lists = validated(dict[str, list[str]], parse_json(side_text(file), file), file, f"AIMET's {_NAMES}")
        listed = {name for one in lists.values() for name in one}
        if missing := sorted(listed - found.keys()):
            raise InputError(f"{first} lacks {listing(missing)}, which {_NAMES} lists. Copy the whole dump again.")
        if stale := [name for name in names if name not in listed]:
            warnings.append(f"Stale files from an older run, which {_NAMES} lacks, were left out: {listing(stale)}.")
        names = [name for name in names if name in listed]
    entries = tuple(_entry(name, [files[name] for files in samples.values()]) for name in names)
    read = (*(files[name] for files in samples.values() for name in names), *side_files)
    ids = tuple(folder.name.rpartition("_")[2] for folder in samples)
    # Despite its name, the list is in no order once the model is quantized.
    return Trace("aimet", ids, entries, tuple(warnings), read, is_ordered=False, device_names=device_names)


def _samples(path: Path) -> list[Path]:
    own = [path] if path.match(_SAMPLES) else []
    folders = own or find(path, f"outputs/{_SAMPLES}/") or find(path, f"{_SAMPLES}/")
    return folders if any(find(folder, "*.raw") for folder in folders) else []


def _entry(name: str, files: list[Path]) -> TraceEntry:
    arrays = [raw_file(file, np.float32, None) for file in files]
    step = find_step(array.load() for array in arrays)
    return TraceEntry(name, lambda sample: Tensor.plain(arrays[sample].load()), step=step)
