"""How long the command takes to answer when there is nothing to compute."""

import argparse
import statistics
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.command import python
from benchmarks.figure import Figure

TURNS = 9
MOST_SECONDS = 0.5


def run(options: argparse.Namespace) -> Iterator[Figure]:
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "model.onnx").touch()
        config = Path(scratch, "config.yaml")
        config.write_text("model: model.onnx\ndata: {eval: {images: .}}\nschemes: {int8: {precison: int8}}\n")
        yield Figure("python alone", _seconds("-c", ""), "s")
        yield Figure("quantscope --help", _seconds("-m", "quantscope", "--help"), "s", MOST_SECONDS)
        yield Figure("a config error", _seconds("-m", "quantscope", "eval", config, exit_code=2), "s", MOST_SECONDS)


def _seconds(*arguments: object, exit_code: int = 0) -> float:
    return statistics.median(python(*arguments, exit_code=exit_code).seconds for _ in range(TURNS))
