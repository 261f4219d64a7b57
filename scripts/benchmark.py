"""Measures quantscope's speed, one named section at a time. Run it on an idle machine.

    python scripts/benchmark.py engine --testdata DIR --models DIR

A section is a module in scripts/benchmarks/ with `run(options) -> Iterable[Figure]`. The exit code is 1 if a figure
misses its limit.
"""

import argparse
import importlib
import os
import sys
from pathlib import Path

SECTIONS = {
    "startup": "--help and a config error",
    "peer": "comparing ResNet-18's layers, against onnxruntime's qdq_loss_debug",
    "dataset": "evaluating a data set, against the bare forward passes",
    "small": "the quickstart's passes over its data, against four plain onnxruntime loops",
    "device": "evaluating on a live device, against the time inside its runner",
    "samples": "time and memory at ten times the samples",
    "nodes": "time at ten times the nodes",
    "large": "memory for ViT-base with three schemes",
    "engine": "the TVM engine's time for a sample and for a compile, against onnxruntime in fp32",
    "sensitivity": "ranking ResNet-18's layers, against plain fp32 passes",
    "page": "opening report.html with 2,000 layers",
}


def main() -> int:
    listing = "\n".join(f"  {name}: {text}" for name, text in SECTIONS.items())
    parser = argparse.ArgumentParser(
        description=__doc__, epilog=f"sections:\n{listing}", formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("sections", nargs="*", metavar="SECTION", help="default: all")
    testdata = os.environ.get("QUANTSCOPE_TESTDATA")
    parser.add_argument("--testdata", type=Path, default=testdata, help="default: $QUANTSCOPE_TESTDATA")
    parser.add_argument("--models", type=Path, default="models", help="where scripts/fetch_models.py wrote its files")
    options = parser.parse_args()
    if unknown := [name for name in options.sections if name not in SECTIONS]:
        parser.error(f"there is no section {unknown[0]!r}. Choose from {', '.join(SECTIONS)}")

    missed = False
    for name in options.sections or SECTIONS:
        print(f"{name}: {SECTIONS[name]}")
        for figure in importlib.import_module(f"benchmarks.{name}").run(options):
            print(f"  {figure}", flush=True)
            missed |= figure.misses
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
