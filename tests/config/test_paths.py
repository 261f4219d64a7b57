"""Any `os.PathLike` serves wherever a config or a function takes a path."""

import os
from pathlib import Path, PurePath

import numpy as np
import pytest
from tiny import normal, small_cnn

import quantscope
from quantscope import api


class Location:
    def __init__(self, path):
        self.path = str(path)

    def __fspath__(self):
        return self.path


def entry(path):
    with os.scandir(Path(path).parent) as entries:
        return next(one for one in entries if one.name == Path(path).name)


def every_path_key(path):
    return {
        "model": path("m.onnx"),
        "baseline": path("m.onnx"),
        "target": path("t.yaml"),
        "data": {
            "eval": {"images": path("folder"), "labels": path("a.txt"), "classes": path("a.txt")},
            "calibration": {"arrays": path("folder")},
            "tune": {"coco": path("a.txt")},
        },
        "schemes": {"file": {"encodings": path("a.txt")}},
        "traces": {"board": {key: path("t.yaml") for key in ("path", "inputs", "artifacts", "labels", "map")}},
        "output": path("folder"),
    }


@pytest.fixture
def folder(tmp_path, monkeypatch):
    for name in ("m.onnx", "t.yaml", "a.txt", "model", "hooks.py"):
        (tmp_path / name).write_text("a: b")
    (tmp_path / "folder").mkdir()
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.parametrize("path", [Path, PurePath, Location, entry])
def test_every_path_key(folder, path):
    expected = quantscope.load_config(every_path_key(str))
    assert expected.schemes["file"].encodings == str(folder / "a.txt")
    assert quantscope.load_config(every_path_key(path), ["data.eval.limit=null"]) == expected
    assert quantscope.Config(**every_path_key(path)) == expected


def test_hooks(folder):
    def keys(hook):
        scheme = {"precision": "int8", "compile": {"passes": [hook]}}
        data = {"eval": {"python": hook, "preprocess": hook}}
        return {"model": "m.onnx", "data": data, "postprocess": hook, "metrics": [hook], "schemes": {"s": scheme}}

    assert quantscope.load_config(keys(Path("hooks.py:f"))) == quantscope.load_config(keys("hooks.py:f"))


def test_a_path_is_never_a_keyword(folder):
    config = quantscope.load_config(every_path_key(str) | {"schemes": {"file": {"encodings": Path("model")}}})
    assert config.schemes["file"].encodings == str(folder / "model")


def test_an_override_leaves_the_callers_mapping_alone(folder):
    quantscope.load_config(keys := every_path_key(str), ["data.eval.limit=1"])
    assert keys == every_path_key(str)


def test_every_path_argument(tmp_path):
    model, data, config, result = small_cnn(tmp_path), tmp_path / "x.npz", tmp_path / "c.yaml", tmp_path / "result"
    np.savez(data, x=normal(8, 3, 8, 8))
    config.write_text(
        f"model: {model}\nengine: onnxruntime\ndata: {{eval: {{arrays: x.npz}}}}\nsave_traces: true\n"
        "schemes: {s: {precision: int8}}\nsignoff: {rules: [{outputs: '*', min_sqnr_db: 1}]}"
    )
    quantscope.evaluate(Location(config), output=Location(result))
    assert any(str(config) in file.read_text() for file in result.glob("*.json"))  # as part of the provenance
    quantscope.render(Location(result), rules=Location(config), output=Location(tmp_path / "again"))
    quantscope.diff(Location(result), Location(tmp_path / "again"), output=Location(tmp_path / "diff"))
    quantscope.verify(Location(result), moved={str(data): Location(data)}, output=Location(tmp_path / "verify"))
    trace, inputs = result / "traces/s", result / "traces/baseline/inputs"
    api.compare(Location(model), Location(trace), inputs=Location(inputs), output=Location(tmp_path / "device"))
    assert all((tmp_path / name).is_dir() for name in ("again", "diff", "verify", "device"))
    assert quantscope.init(Location(model), output=Location(tmp_path / "new")) == tmp_path / "new/config.yaml"


@pytest.mark.parametrize("path", ["~no-such-user/net.onnx", "a" * 300])
def test_a_name_that_cannot_be_a_path_is_bad_input(path):
    with pytest.raises(quantscope.InputError, match="cannot be a path here"):
        quantscope.load_config({"model": path})
