"""One module a tool, for scripts/false_alarms.py. Modules whose name starts with `_` are helpers.

A tool's module is imported both beside quantscope and in the tool's venv, so it imports the tool inside `dump`.

    INSTALL: list[list[str]]    the arguments of each `pip install` that makes the venv, which has the module's name
    SETUPS: list[Setup]         the builds to dump
    dump(job: Job)              writes every tensor that the tool shows to `dump`, in the working folder
"""

from __future__ import annotations

import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

DUMP = Path("dump")


@dataclass(frozen=True)
class Setup:
    """One build. `encodings` is a file that it leaves for `expect`; with `export`, it runs our int8 export instead."""

    name: str
    target: str = "generic"
    options: dict = field(default_factory=dict)
    encodings: str | None = None
    export: bool = False


def write_manifest(samples: Iterable[dict[str, np.ndarray]], grids: dict[str, tuple[float, int]]) -> None:
    """For runtimes that have no dump format of their own. `grids` are the scales and zero points of the codes."""
    ids, tensors = [], []
    for number, sample in enumerate(samples):
        ids.append(str(number))
        (DUMP / ids[-1]).mkdir(parents=True)
        tensors = []
        for place, (name, values) in enumerate(sample.items()):
            np.save(DUMP / ids[-1] / f"{place}.npy", values)
            grid = dict(zip(("scale", "zero_point"), grids.get(name, ()), strict=False))
            file = f"{{sample}}/{place}.npy"
            tensors.append({"name": name, "file": file, "dtype": values.dtype.name, "shape": values.shape, **grid})
    manifest = {"format": "quantscope-trace", "version": 1, "samples": ids, "tensors": tensors}
    (DUMP / "manifest.json").write_text(json.dumps(manifest))
