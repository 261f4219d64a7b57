"""Saves a run's tensors in the native trace format: a manifest, and one .npy file a tensor and sample."""

import json
import re
import threading
import zipfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from quantscope.core.arrays import Shape
from quantscope.core.encoding import Encoding
from quantscope.core.sample import Sample
from quantscope.core.trace import Tensor


def sample_name(index: int) -> str:
    return f"{index:04d}"


class TraceWriter:
    """`add` may be called from several threads, in any order."""

    def __init__(self, folder: Path, names: Iterable[str]) -> None:
        self._folder = folder
        # The number keeps files apart whose tensors differ only in letter case or punctuation.
        self._files = {name: f"{number:04d}_{_file_safe(name)}.npy" for number, name in enumerate(dict.fromkeys(names))}
        self._seen: dict[str, tuple[str, Encoding | None, set[Shape]]] = {}
        self._samples: list[int] = []
        self._lock = threading.Lock()

    def add(self, index: int, tensors: Mapping[str, Tensor]) -> None:
        folder = self._folder / sample_name(index)
        folder.mkdir(parents=True)
        for name, file in self._files.items():
            np.save(folder / file, np.asarray(tensors[name].codes, order="C"), allow_pickle=False)
        with self._lock:
            self._samples.append(index)
            for name in self._files:
                codes, encoding = tensors[name].codes, tensors[name].encoding
                self._seen.setdefault(name, (codes.dtype.name, encoding, set()))[2].add(codes.shape)

    def finish(self) -> None:
        manifest = {
            "format": "quantscope-trace",
            "version": 1,
            "producer": "quantscope",
            "samples": [sample_name(index) for index in sorted(self._samples)],
            "tensors": [self._entry(name) for name in self._files],
        }
        (self._folder / "manifest.json").write_text(json.dumps(manifest, indent=1) + "\n", encoding="utf-8")

    def _entry(self, name: str) -> dict[str, Any]:
        dtype, encoding, shapes = self._seen[name]
        entry = {"name": name, "file": "{sample}/" + self._files[name], "dtype": dtype, "shape": _common(shapes)}
        if encoding is None or not encoding.is_integer:
            return entry
        axis = {} if encoding.axis is None else {"axis": encoding.axis}
        return {**entry, "scale": encoding.scale.tolist(), "zero_point": encoding.zero_point.tolist(), **axis}


def save_inputs(folder: Path, sample: Sample) -> None:
    """One .npz file a sample, which is a form that `arrays` and a trace's `inputs` take."""
    folder.mkdir(parents=True, exist_ok=True)
    # Not numpy.savez, which cannot take an input named `file`.
    with zipfile.ZipFile(folder / f"{sample_name(sample.index)}.npz", "w") as archive:
        for name, values in sample.inputs.items():
            with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as member:
                np.save(member, values, allow_pickle=False)


def _file_safe(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9]+", "_", name).strip("_")[-60:]


def _common(shapes: set[Shape]) -> list[int] | None:
    """-1 for a dimension that varies between samples; None if even the rank does."""
    if len({len(shape) for shape in shapes}) > 1:
        return None
    return [sizes[0] if len(set(sizes)) == 1 else -1 for sizes in zip(*shapes, strict=True)]
