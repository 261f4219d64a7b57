"""Measure how often quantscope blames a healthy device, on dumps that vendors' own tools write.

    python scripts/false_alarms.py configs/quickstart.yaml configs/transformer.yaml --folder runs/dumps

Each config gives a model and its data. Each tool is installed from PyPI into a venv of its own, under --venvs, unless
that venv is there already. A dump is made once, in --folder, and judged on every call: by itself, and with `expect`
where its encodings are known and can be read. Any finding about the device, its inputs or its encodings is an alarm.
"""

import argparse
import importlib
import json
import pkgutil
import shutil
import sys
from collections import Counter
from dataclasses import asdict
from pathlib import Path

import dump_tools
import numpy as np
import onnx
import yaml
from conformance import ToolFailed, call, install
from conformance_targets import Job
from dump_tools import DUMP, Setup

import quantscope
from quantscope.commands.experiment import open_experiment
from quantscope.config.root import load_config

_CALIBRATION_SAMPLES = 16
# The first with a scale for each channel.
_OLDEST_OPSET = 13


def main() -> None:
    names = [module.name for module in pkgutil.iter_modules(dump_tools.__path__) if module.name[0] != "_"]
    tools = {name: importlib.import_module(f"dump_tools.{name}") for name in names}
    setups = {setup.name: (name, setup) for name, tool in tools.items() for setup in tool.SETUPS}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("configs", nargs="+", type=Path)
    parser.add_argument("--folder", type=Path, required=True, help="where the dumps are kept")
    parser.add_argument("--setups", nargs="+", choices=list(setups), default=list(setups))
    parser.add_argument("--samples", type=int, default=2, help="how many a dump holds")
    parser.add_argument("--venvs", type=Path, default=Path.home() / ".cache/quantscope/venvs")
    arguments = parser.parse_args()

    tally: Counter[str] = Counter()
    for config in arguments.configs:
        folder = arguments.folder.resolve() / config.stem
        if not (folder / "model.onnx").exists():
            prepare(config, folder, arguments.samples)
        for tool, setup in (setups[name] for name in arguments.setups):
            own = folder / setup.name
            try:
                if not (own / "config.yaml").exists():
                    make(own, tool, setup, install(arguments.venvs.resolve() / tool, tools[tool].INSTALL))
            except (ToolFailed, quantscope.InputError) as error:
                print(f"{config.stem}, {setup.name}: no dump: {str(error).strip()[-300:]}", file=sys.stderr)
                continue
            outcome, details = judge(own / "config.yaml")
            tally[outcome] += 1
            print(f"{config.stem}, {setup.name}: {outcome}. {details}", flush=True)
    print(f"{tally.total()} dumps: {', '.join(f'{count} {outcome}' for outcome, count in tally.most_common())}")


def prepare(config: Path, folder: Path, samples: int) -> None:
    """The model with a batch of 1, and two disjoint sets of its inputs."""
    loaded = load_config(config)
    dataset = open_experiment(loaded).splits.eval
    order = np.random.default_rng(0).permutation(len(dataset)).tolist()
    folder.mkdir(parents=True, exist_ok=True)
    for file, positions in (("inputs", order[:samples]), ("calibration", order[samples:][:_CALIBRATION_SAMPLES])):
        fed = [dataset[position].inputs for position in positions]
        np.savez(folder / file, **{key: np.concatenate([one[key] for one in fed]) for key in fed[0]})
    model = onnx.load(loaded.model.path)
    inputs = [value for value in model.graph.input if value.name in fed[0]]
    for value in inputs:
        for dimension, size in zip(value.type.tensor_type.shape.dim, fed[0][value.name].shape, strict=True):
            dimension.dim_value = size
    for value in model.graph.output:
        value.type.tensor_type.shape.dim[0].dim_value = 1
    del model.graph.value_info[:], model.graph.input[:]
    model.graph.input.extend(inputs)
    model.ir_version = max(model.ir_version, 7)
    if next(one.version for one in model.opset_import if not one.domain) < _OLDEST_OPSET:
        model = onnx.version_converter.convert_version(model, _OLDEST_OPSET)
    onnx.save(model, folder / "model.onnx")


def make(folder: Path, tool: str, setup: Setup, python: Path) -> None:
    """The dump, and then its config, which marks it as whole."""
    if folder.exists():
        shutil.rmtree(folder)
    folder.mkdir()
    model, calibration, inputs = (str(folder.parent / name) for name in ("model.onnx", "calibration.npz", "inputs.npz"))
    config = {"model": model, "target": setup.target, "engine": "onnxruntime"}
    if setup.export:
        config["data"] = {"eval": {"arrays": inputs}, "calibration": {"arrays": calibration}}
        config["schemes"] = {"built": {"precision": "int8"}}
        quantscope.export(config, to="qdq", output=folder / "export")
    elif setup.encodings:
        config["schemes"] = {"built": {"encodings": setup.encodings}}
    export = str(folder / "export") if setup.export else None
    job = Job(model, calibration, inputs, str(folder.parent), setup.options, export)
    (folder / "job.json").write_text(json.dumps(asdict(job)))
    call([str(python), "-m", "dump_tools._worker", tool, "job.json"], folder)
    config["traces"] = {"device": {"path": str(DUMP), "inputs": inputs}}
    (folder / "config.yaml").write_text(yaml.safe_dump(config))


def judge(path: Path) -> tuple[str, str]:
    """The worse outcome of the two ways to judge, and the answers that are not `quantization`."""
    ways = {"alone": ["schemes={}"]}
    if "schemes" in yaml.safe_load(path.read_text()):
        ways["with expect"] = ["traces.device.expect=built"]
    outcomes, details = set(), []
    for way, overrides in ways.items():
        try:
            trace = quantscope.evaluate(path, overrides=overrides, output=path.with_name("result")).runs["device"].trace
        except quantscope.InputError as error:
            outcomes.add("refused" if way == "alone" else "cleared")
            details.append(f"Refused {way}: {error}")
            continue
        assert trace
        outcomes.add({"quantization": "cleared", "unknown": "unknown"}.get(trace.cause, "false alarm"))
        details.append(f"{way.capitalize()}: {'cleared.' if trace.cause == 'quantization' else trace.answer}")
    return next(one for one in ("false alarm", "refused", "unknown", "cleared") if one in outcomes), " ".join(details)


if __name__ == "__main__":
    main()
