"""Reproduce the table in docs/tuning.md: tune four int8 schemes, then measure each on its evaluation set.

    python scripts/tuning_targets.py TESTDATA --distilbert models/distilbert_sst2.onnx
    python scripts/tuning_targets.py TESTDATA --only resnet18

TESTDATA has configs/resnet18.yaml and configs/efficientnet_lite0.yaml, each with evaluation and calibration images,
and data/sst2/{eval,calibration}.npz. `scripts/fetch_models.py distilbert_sst2` exports DistilBERT.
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

LEAST_RELATIVE_TOP1 = 0.99


@dataclass(frozen=True)
class Target:
    model: str
    sqnr_db: float
    settings: tuple[str, ...] = ()
    int8_mac_share: float = 0
    keeps_top1: bool = False
    max_cost: float = float("inf")
    seconds: float = float("inf")


TARGETS = {
    "distilbert": Target("distilbert", 18, int8_mac_share=0.95, keeps_top1=True),
    "efficientnet_per_tensor": Target(
        "efficientnet_lite0", 16, ("schemes.int8.per_channel=false",), int8_mac_share=0.9, keeps_top1=True, seconds=180
    ),
    "efficientnet_per_channel": Target("efficientnet_lite0", 21, ("tune.max_cost=1",), max_cost=1),
    "resnet18": Target("resnet18", 32, ("tune.max_cost=1",), max_cost=1),
}


def distilbert_config(model: Path, testdata: Path, folder: Path) -> Path:
    data = {role: {"arrays": str(testdata / f"data/sst2/{role}.npz")} for role in ("eval", "calibration")}
    config = {"model": str(model), "data": data, "schemes": {"int8": {"precision": "int8"}}, "metrics": ["top1"]}
    (path := folder / "distilbert.yaml").write_text(yaml.safe_dump(config))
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


def measure(name: str, config: Path, folder: Path) -> bool:
    """Print the target's row, and say whether it is met."""
    target = TARGETS[name]
    settings = [part for one in (f"tune.min_sqnr_db={target.sqnr_db}", *target.settings) for part in ("--set", one)]
    seconds, processor = quantscope("tune", config, "--scheme", "int8", *settings, "--output", folder)
    quantscope("eval", folder / "tuned.yaml", "--set", "compare.samples=1", "--output", folder)
    tuning = Tuning.model_validate_json((folder / "tuning.json").read_text())
    report = Report.model_validate_json((folder / "report.json").read_text())
    run = report.runs["tuned"]
    sqnr_db, top1, fp32 = run.outputs[0].sqnr_db, run.metrics["top1"].value, report.baseline.metrics["top1"]
    checks = {
        "dB": sqnr_db >= target.sqnr_db,
        "top-1": not target.keeps_top1 or top1 >= LEAST_RELATIVE_TOP1 * fp32,
        "MACs": run.int8_mac_share >= target.int8_mac_share,
        "cost": run.cost <= target.max_cost + 1e-9,
        "time": seconds <= target.seconds,
    }
    missed = [key for key, holds in checks.items() if not holds]
    cells = [
        name,
        f"{tuning.curve[0].figures.sqnr_db:.1f}",
        f"{tuning.result.sqnr_db:.1f}",
        f"{sqnr_db:.1f}",
        f"{top1:.3f} of {fp32:.3f} ({top1 / fp32:.1%})",
        f"{run.int8_mac_share:.1%}",
        f"{run.cost:.4f}",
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
    parser.add_argument("--output", type=Path, default=Path("runs/tuning_targets"))
    arguments = parser.parse_args()
    if "distilbert" in arguments.only and not arguments.distilbert:
        parser.error("name the model with --distilbert, or leave its row out with --only")
    testdata = arguments.testdata.resolve()
    arguments.output.mkdir(parents=True, exist_ok=True)

    print("| Target | Start, dB | tune says, dB | eval, dB | Top-1 | MACs at 8 x 8 | Cost | Seconds (CPU) | Result |")
    print("|---" * 9 + "|")
    met = []
    for name in arguments.only:
        config = testdata / f"configs/{TARGETS[name].model}.yaml"
        if name == "distilbert":
            config = distilbert_config(arguments.distilbert.resolve(), testdata, arguments.output)
        met.append(measure(name, config, arguments.output / name))
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
