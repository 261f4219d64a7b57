"""Memory of the whole `eval` command on ViT-base with three schemes, on each engine."""

import argparse
from collections.abc import Iterator

from benchmarks.command import evaluate
from benchmarks.figure import Figure
from benchmarks.workloads import fetched_model, real_config

CALIBRATION, COMPARED, EVALUATED = 8, 8, 16
MOST_MEGABYTES = 6000
PREPROCESS = {"resize": [224, 224], "divide": 255, "mean": [0.5], "std": [0.5]}


def run(options: argparse.Namespace) -> Iterator[Figure]:
    # ResNet-18's config lends its labelled ImageNet images.
    config = real_config(options, "resnet18", model=fetched_model(options, "vit"), compare={"samples": COMPARED})
    for role, limit in (("calibration", CALIBRATION), ("eval", EVALUATED)):
        config["data"][role] |= {"preprocess": PREPROCESS, "limit": limit}
    for engine in ("onnxruntime", "tvm"):
        usage = evaluate({**config, "engine": engine})
        yield Figure(f"vit, {engine}, memory", usage.megabytes, "MB", MOST_MEGABYTES, detail=f"{usage.seconds:.0f} s")
