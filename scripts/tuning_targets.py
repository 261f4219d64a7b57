"""Reproduce the table in docs/tuning.md: tune int8 schemes, then measure each on its evaluation set.

    python scripts/tuning_targets.py TESTDATA --distilbert models/distilbert_sst2.onnx
    python scripts/tuning_targets.py TESTDATA --only resnet18

TESTDATA has configs/resnet18.yaml and configs/efficientnet_lite0.yaml, each with evaluation and calibration images,
models/yolov5n.onnx, data/coco_tiny, data/imagenet1k/images and data/sst2/{eval,calibration}.npz.
`scripts/fetch_models.py distilbert_sst2` exports DistilBERT.
It exits 1 if a target is missed.
"""

import argparse
import os
import resource
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import yaml

from quantscope import Report, Tuning
from quantscope.tuning.condensing import MOST_RULES


@dataclass(frozen=True)
class Target:
    """A model, what `tune` is asked for, and what `eval` must then show."""

    model: str
    settings: tuple[str, ...]
    sqnr_db: float = 0
    metric: float = 0
    relative_metric: float = 0
    int8_mac_share: float = 0
    max_cost: float = float("inf")
    processor_seconds: float = float("inf")


TARGETS = {
    "yolov5n": Target("yolov5n", ("tune.min_sqnr_db=25",), metric=0.32, max_cost=1.05),
    "resnet18": Target("resnet18", ("tune.max_cost=1",), sqnr_db=35, max_cost=1),
    "efficientnet_per_channel": Target("efficientnet_lite0", ("tune.max_cost=1",), sqnr_db=24.5, max_cost=1),
    "efficientnet_per_tensor": Target(
        "efficientnet_lite0",
        ("tune.min_sqnr_db=16", "schemes.int8.per_channel=false"),
        sqnr_db=16,
        relative_metric=0.99,
        int8_mac_share=0.9,
    ),
    "distilbert": Target(
        "distilbert",
        ("tune.min_sqnr_db=18",),
        sqnr_db=18,
        relative_metric=0.9955,
        int8_mac_share=0.95,
        processor_seconds=2 * 600,
    ),
    "distilbert_25_db": Target(
        "distilbert", ("tune.min_sqnr_db=25",), sqnr_db=25, relative_metric=0.9955, processor_seconds=2 * 600
    ),
}


def config_of(model: str, testdata: Path, distilbert: Path | None, folder: Path) -> Path:
    if model == "distilbert":
        data = {role: {"arrays": str(testdata / f"data/sst2/{role}.npz")} for role in ("eval", "calibration")}
        keys = {"model": str(distilbert.resolve()), "data": data, "metrics": ["top1"]}
    elif model == "yolov5n":
        preprocess = {"resize": 640, "letterbox": True, "antialias": False, "divide": 255}
        data = {
            "eval": {"coco": str(testdata / "data/coco_tiny/instances_val2017.json"), "preprocess": preprocess},
            "calibration": {"images": str(testdata / "data/imagenet1k/images"), "limit": 16},
        }
        keys = {"model": str(testdata / "models/yolov5n.onnx"), "data": data, "metrics": ["map"]}
        keys |= {"postprocess": "yolov5", "compare": {"samples": 4}}
    else:
        return testdata / f"configs/{model}.yaml"
    (path := folder / f"{model}.yaml").write_text(yaml.safe_dump(keys | {"schemes": {"int8": {"precision": "int8"}}}))
    return path


def quantscope(*arguments: object) -> tuple[float, float]:
    """Run a command with an empty cache. Returns its seconds on the clock, and of processor time."""

    def processor_seconds() -> float:
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        return usage.ru_utime + usage.ru_stime

    started, used = time.perf_counter(), processor_seconds()
    with tempfile.TemporaryDirectory() as cache:
        command = [sys.executable, "-m", "quantscope", *map(str, arguments)]
        done = subprocess.run(command, stdout=sys.stderr, env={**os.environ, "XDG_CACHE_HOME": cache}, check=False)
    if done.returncode > 1:
        sys.exit(done.returncode)
    return time.perf_counter() - started, processor_seconds() - used


def measure(name: str, config: Path, engine: str, folder: Path) -> bool:
    """Print the target's row, and say whether it is met."""
    target = TARGETS[name]
    settings = [part for one in (f"engine={engine}", *target.settings) for part in ("--set", one)]
    seconds, processor = quantscope("tune", config, "--scheme", "int8", *settings, "--output", folder)
    quantscope("eval", folder / "tuned.yaml", "--set", "compare.samples=1", "--output", folder)
    tuning = Tuning.model_validate_json((folder / "tuning.json").read_text())
    report = Report.model_validate_json((folder / "report.json").read_text())
    run, rules = report.runs["tuned"], len(tuning.tuned_scheme.get("layers", ()))
    metric = report.config["metrics"][0]
    sqnr_db, value, fp32 = run.outputs[0].sqnr_db, run.metrics[metric].value, report.baseline.metrics[metric]
    checks = {
        "goal": tuning.met,
        "dB": sqnr_db >= target.sqnr_db,
        metric: value >= max(target.metric, target.relative_metric * fp32),
        "MACs": run.int8_mac_share >= target.int8_mac_share,
        "cost": run.cost <= target.max_cost + 1e-9,
        "rules": rules <= MOST_RULES,
        "time": processor <= target.processor_seconds,
    }
    missed = [key for key, holds in checks.items() if not holds]
    cells = [
        name,
        f"{tuning.curve[0].figures.sqnr_db:.1f}",
        f"{tuning.result.sqnr_db:.1f}",
        f"{sqnr_db:.1f}",
        f"{metric} {value:.3f} of {fp32:.3f} ({value / fp32:.1%})",
        f"{run.int8_mac_share:.1%}",
        f"{run.cost:.4f}",
        str(rules),
        f"{seconds:.0f} ({processor:.0f})",
        f"MISSED: {', '.join(missed)}" if missed else "met",
    ]
    print(f"| {' | '.join(cells)} |", flush=True)
    return not missed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("testdata", type=Path)
    parser.add_argument("--distilbert", type=Path, help="the ONNX file")
    parser.add_argument("--only", nargs="+", choices=TARGETS, default=list(TARGETS))
    parser.add_argument("--engine", default="auto")
    parser.add_argument("--output", type=Path, default=Path("runs/tuning_targets"))
    arguments = parser.parse_args()
    if any(TARGETS[name].model == "distilbert" for name in arguments.only) and not arguments.distilbert:
        parser.error("name the model with --distilbert, or leave its row out with --only")
    testdata = arguments.testdata.resolve()
    arguments.output.mkdir(parents=True, exist_ok=True)

    print("| Target | Start, dB | tune says, dB | eval, dB | Metric | 8 x 8 | Cost | Rules | Seconds (CPU) | Result |")
    print("|---" * 10 + "|")
    met = []
    for name in arguments.only:
        config = config_of(TARGETS[name].model, testdata, arguments.distilbert, arguments.output)
        met.append(measure(name, config, arguments.engine, arguments.output / name))
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
