"""The quickstart's passes over its data, against four plain onnxruntime loops over the same samples.

The passes are the whole command less the same command on 8 samples, which only starts, compiles and writes its report.
So they cover reading, calibrating, comparing, scoring and the intervals. A plain loop is what a user would write: a
session with the default options, and one call for each decoded sample.
"""

import argparse
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median

import numpy as np
import onnxruntime as ort
from benchmarks.command import evaluate
from benchmarks.figure import Figure

from quantscope import load_config

MOST_RATIO, ROUNDS = 2, 5
QUICKSTART = Path(__file__).parents[2] / "configs/quickstart.yaml"


def run(options: argparse.Namespace) -> Iterator[Figure]:
    config = load_config(QUICKSTART).model_dump(mode="json", exclude_unset=True, exclude={"output", "signoff"})
    few = {**config["data"]["eval"], "limit": 8}
    images = np.load(few["arrays"])["image"].astype(np.float32).reshape(-1, 1, 1, 28, 28)
    session = ort.InferenceSession(config["model"]["path"], providers=["CPUExecutionProvider"])

    def four_loops() -> float:
        start = time.perf_counter()
        for _ in range(4):
            for image in images:
                session.run(None, {"image": image})
        return time.perf_counter() - start

    rounds = [
        (evaluate(config).seconds, four_loops(), evaluate(config | {"data": {"eval": few, "calibration": few}}).seconds)
        for _ in range(ROUNDS)
    ]
    whole, plain, fixed = map(median, zip(*rounds, strict=True))
    detail = f"{whole - fixed:.1f} s against {plain:.1f} s, as medians of {ROUNDS} rounds"
    yield Figure("the quickstart's passes", (whole - fixed) / plain, "x", MOST_RATIO, detail=detail)
    yield Figure("  the whole command", whole, "s")
