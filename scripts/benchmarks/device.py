"""The whole `eval` command on a live device, against a plain loop of the same runtime over the same samples."""

import argparse
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from benchmarks.command import evaluate
from benchmarks.figure import Figure

MOST_RATIO = 1.3
# CIFAR-10's test set has 10,000 images. Shifted copies of the 1,000 at hand stand in for it.
SHIFTS = 10
TIMED_SAMPLES = 1000


def run(options: argparse.Namespace) -> Iterator[Figure]:
    stored, model = np.load(options.testdata / "data/cifar10.npz"), options.testdata / "models/resnet8_int8.tflite"
    images = np.concatenate([np.roll(stored["image"], shift, axis=2) for shift in range(SHIFTS)])
    labels = np.tile(stored["label"], SHIFTS)
    with tempfile.TemporaryDirectory() as folder:
        np.savez(data := Path(folder, "data.npz"), image=images, label=labels)
        for kernels, count, limit in (
            ("reference", len(images), MOST_RATIO),
            ("reference", 1000, None),
            ("xnnpack", len(images), None),
        ):
            config = {
                "model": str(options.testdata / "models/resnet8.onnx"),
                "target": "litert",
                "data": {"eval": {"arrays": str(data), "limit": count}},
                "devices": {"phone": {"runner": "litert", "model": str(model), "options": {"kernels": kernels}}},
                "metrics": ["top1"],
            }
            before = _seconds_a_sample(model, kernels, images)
            usage = evaluate(config)
            bare = count * (before + _seconds_a_sample(model, kernels, images)) / 2
            detail = f"{usage} against {bare:.1f} s"
            yield Figure(
                f"resnet8, {kernels} kernels, {count:,} samples", usage.seconds / bare, "x", limit, detail=detail
            )


def _seconds_a_sample(model: Path, kernels: str, images: np.ndarray) -> float:
    resolver = OpResolverType.BUILTIN_REF if kernels == "reference" else OpResolverType.AUTO
    runtime = Interpreter(str(model), experimental_op_resolver_type=resolver, num_threads=1)
    runtime.allocate_tensors()
    (first,), (last,) = runtime.get_input_details(), runtime.get_output_details()
    scale, zero_point = first["quantization"]
    start = time.perf_counter()
    for image in images[:TIMED_SAMPLES]:
        runtime.set_tensor(
            first["index"], np.clip(np.rint(image[None] / scale) + zero_point, -128, 127).astype(np.int8)
        )
        runtime.invoke()
        runtime.get_tensor(last["index"])
    return (time.perf_counter() - start) / TIMED_SAMPLES
