"""Time and memory of the whole `eval` command at ten times the samples.

The model is tiny, so that whatever grows with the samples stands out.
"""

import argparse
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from benchmarks.command import evaluate
from benchmarks.figure import Figure
from benchmarks.workloads import THREE_SCHEMES, write_residual_network, write_samples

MOST_MEMORY, MOST_TIME = 1.15, 11
METHODS = ("minmax", "percentile", "mse", "entropy")
NODES = 16


def run(options: argparse.Namespace) -> Iterator[Figure]:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        common = {"model": write_residual_network(folder / "model.onnx", NODES), "engine": "onnxruntime"}
        for method in METHODS:
            schemes = {"int8": {"precision": "int8", "calibration": {"method": method}}}
            config = {**common, "schemes": schemes, "metrics": ["top1"], "compare": {"samples": "all"}}
            yield from _tenfold(method, config, folder, calibration=200, evaluation=200)
        config = {**common, "schemes": THREE_SCHEMES, "metrics": ["top1", "top5", "agreement"]}
        yield from _tenfold("three schemes", config, folder, calibration=50, evaluation=5000)


def _tenfold(name: str, config: Mapping[str, Any], folder: Path, calibration: int, evaluation: int) -> Iterator[Figure]:
    usages = []
    for factor in (1, 10):
        data = {
            "calibration": write_samples(folder / "calibration.npz", calibration * factor, seed=1),
            "eval": write_samples(folder / "eval.npz", evaluation * factor),
        }
        usages.append(evaluate({**config, "data": data}))
    few, many = usages
    name = f"{name}, {evaluation} to {10 * evaluation} samples"
    detail = f"{few.megabytes:.0f} to {many.megabytes:.0f} MB"
    yield Figure(f"{name}, memory", many.megabytes / few.megabytes, "x", MOST_MEMORY, detail=detail)
    detail = f"{few.seconds:.1f} to {many.seconds:.1f} s"
    yield Figure(f"{name}, time", many.seconds / few.seconds, "x", MOST_TIME, detail=detail)
