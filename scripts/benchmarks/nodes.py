"""Time of the whole `eval` command at ten times the nodes, with three schemes and on each engine."""

import argparse
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.command import evaluate
from benchmarks.figure import Figure
from benchmarks.workloads import THREE_SCHEMES, write_residual_network, write_samples

FEW, MANY = 200, 2000
SAMPLES = 8
MOST_TIME = 15


def run(options: argparse.Namespace) -> Iterator[Figure]:
    with tempfile.TemporaryDirectory() as scratch:
        data = {
            role: write_samples(Path(scratch, f"{role}.npz"), SAMPLES, seed)
            for seed, role in enumerate(("eval", "calibration"))
        }
        models = [write_residual_network(Path(scratch, f"{nodes}.onnx"), nodes) for nodes in (FEW, MANY)]
        for engine in ("onnxruntime", "tvm"):
            config = {"engine": engine, "data": data, "schemes": THREE_SCHEMES}
            few, many = (evaluate({"model": model, **config}) for model in models)
            name = f"{engine}, {FEW} to {MANY} nodes, time"
            yield Figure(name, many.seconds / few.seconds, "x", MOST_TIME, detail=f"from {few} to {many}")
