"""The whole `eval` command on a live device, against the time that it spends inside the runner.

Both are taken in one run, since a shared host's speed can double from one second to the next.
"""

import argparse
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from benchmarks.command import evaluate
from benchmarks.figure import Figure

MOST_RATIO = 1.3
# Shifted copies of the 1,000 images at hand stand in for a larger set.
SHIFTS = 5
TIMED_RUNNER = """
import pathlib, time
from quantscope.vendors.litert.runner import LiteRtRunner

class Timed(LiteRtRunner):
    seconds = 0

    def run(self, inputs, all_layers):
        start = time.perf_counter()
        tensors = super().run(inputs, all_layers)
        self.seconds += time.perf_counter() - start
        return tensors

    def close(self):
        pathlib.Path(__file__).with_name("seconds").write_text(str(self.seconds))
"""


def run(options: argparse.Namespace) -> Iterator[Figure]:
    stored, models = np.load(options.testdata / "data/cifar10.npz"), options.testdata / "models"
    images = np.concatenate([np.roll(stored["image"], shift, axis=2) for shift in range(SHIFTS)])
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        np.savez(folder / "data.npz", image=images, label=np.tile(stored["label"], SHIFTS))
        (folder / "timed.py").write_text(TIMED_RUNNER)
        for kernels, limit in (("reference", MOST_RATIO), ("xnnpack", None)):
            device = {"runner": f"{folder}/timed.py:Timed", "model": str(models / "resnet8_int8.tflite")}
            config = {
                "model": str(models / "resnet8.onnx"),
                "target": "litert",
                "data": {"eval": {"arrays": str(folder / "data.npz")}},
                "devices": {"phone": device | {"options": {"kernels": kernels}}},
                "metrics": ["top1"],
            }
            usage = evaluate(config)
            inside = float((folder / "seconds").read_text())
            detail = f"{usage} against {inside:.1f} s, on {len(images):,} samples"
            yield Figure(f"resnet8, {kernels} kernels", usage.seconds / inside, "x", limit, detail=detail)
