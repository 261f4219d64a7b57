import json

import numpy as np
import onnx
import PIL.Image
import pytest
import yaml
from tiny import normal, save_model

import quantscope

CLASSIFIER = "c = Conv({}, w) p = GlobalAveragePool(c) f = Flatten(p) y = MatMul(f, v)"


def written(path, **metadata):
    proto = onnx.load(path)
    onnx.helper.set_model_props(proto, metadata)
    onnx.save(proto, path)
    return yaml.safe_load(quantscope.init(path, output=path.parent).read_text(encoding="utf-8"))


def classifier(tmp_path, before="", size=1.0, classes=4, **constants):
    nodes = before + CLASSIFIER.format("n" if before else "x")
    text = f"m (float[N, 3, 14, 14] x) => (float[N, {classes}] y) {{ {nodes} }}"
    return save_model(tmp_path, text, w=normal(4, 3, 3, 3, scale=size / 5), v=normal(4, classes), **constants)


QDQ = "q = QuantizeLinear(x, s, z) n = DequantizeLinear(q, s, z) "


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({}, {"divide": 255}),
        ({"size": 0.01}, {"divide": 1}),
        ({"before": "n = Div(x, k) ", "k": 255.0}, {"divide": 1}),
        ({"classes": 1000}, {"resize": 16, "crop": 14, "divide": 255, "mean": [0.485, 0.456, 0.406]}),
        ({"classes": 1000, "before": "n = Sub(x, k) ", "k": 0.45}, {"divide": 255, "mean": None}),
        ({"before": QDQ, "s": 1 / 128, "z": np.int8(0)}, {"divide": 1, "mean": 127.5, "std": 127.5}),
    ],
)
def test_the_scale_of_pixels_follows_the_graph(tmp_path, keys, expected):
    config = written(classifier(tmp_path, **keys))
    assert {key: config["data"]["eval"]["preprocess"].get(key) for key in expected} == expected
    assert ("vendor" in config["schemes"]) == ("z" in keys)
    lines = (tmp_path / "config.yaml").read_text().split("\n")
    assert all("# a guess: " in line for line in lines if line.startswith(("      ", "metrics")))


@pytest.mark.parametrize(("folders", "metrics"), [("abcd", ["top1", "agreement"]), (".", ["agreement"])])
def test_a_classifier_runs_with_and_without_labels(tmp_path, folders, metrics):
    written(classifier(tmp_path))
    for number, folder in enumerate(folders * 2):
        (tmp_path / "images" / folder).mkdir(parents=True, exist_ok=True)
        PIL.Image.new("RGB", (9, 9), (number, 90, 30)).save(tmp_path / "images" / folder / f"{number}.png")
    overrides = ["engine=onnxruntime", "schemes={int8: {precision: int8}}"]
    report = quantscope.evaluate(tmp_path / "config.yaml", overrides=overrides, output=tmp_path / "out")
    assert list(report.runs["int8"].metrics) == metrics
    assert any("no labels" in warning for warning in report.warnings) == (folders == ".")


@pytest.mark.parametrize(
    ("shape", "family"), [([1, 252, 7], "yolov5"), ([1, 6, 84], "yolov8"), ([1, 84, 7], "yolox"), ([1, 80, 7], None)]
)
def test_a_yolo_family_is_known_by_its_output(tmp_path, shape, family):
    text = "m (float[1, 3, 64, 64] x) => (y) { c = Conv<strides = [64, 64]>(x, w) s = Sigmoid(c) y = Reshape(s, to) }"
    model = save_model(tmp_path, text, w=normal(int(np.prod(shape)), 3, 1, 1), to=shape)
    config = written(model, names="{0: 'no', 1: 'a: \"b\" # c'}")
    if family is None:
        assert "postprocess" not in config and "metrics" not in config
        return
    assert config["postprocess"] == {"decoder": family, "classes": ["no", 'a: "b" # c']}
    assert config["model"]["cut"] == "auto" and config["metrics"] == ["map", "map50"]
    assert config["data"]["eval"]["preprocess"]["letterbox"] == ("top_left" if family == "yolox" else True)


def test_a_ctc_model_gets_the_vocabulary_in_its_metadata(tmp_path):
    text = "m (float[N, T, 8] x) => (float[N, T, 12] y) { m = MatMul(x, w) y = LogSoftmax(m) }"
    config = written(save_model(tmp_path, text, w=normal(8, 12)), character="\n".join("abcdefghi#"))
    assert config["postprocess"] == {"decoder": "ctc", "vocabulary": "vocabulary.json"}
    assert json.loads((tmp_path / "vocabulary.json").read_text()) == list("abcdefghi#")
    assert config["metrics"] == ["cer", "wer"] and config["data"]["eval"]["arrays"] == "data.npz"


def test_a_stateful_model_runs_on_sequences(tmp_path):
    text = """m (float[N, 3] x, float[N, 3] h_in) => (float[N, 1] y, float[N, 3] h_out) {
        h_out = Add(x, h_in) m = MatMul(h_out, w) y = Sigmoid(m)
    }"""
    config = written(save_model(tmp_path, text, w=np.float32([[1], [0], [0]])))
    assert config["model"]["state"] == {"h_in": "h_out"} and config["metrics"] == ["auc"]
    assert "# keys: x, and optionally label; [sequences, steps" in (tmp_path / "config.yaml").read_text()
    x = normal(20, 5, 3)
    by_step = x[..., 0].cumsum(axis=1) > 0
    for labels in (by_step, by_step[:, -1]):
        np.savez(tmp_path / "data.npz", x=x, label=labels.astype(int))
        overrides = ["engine=onnxruntime", "schemes={int8: {precision: int8}}", "compare.samples=2"]
        assert quantscope.evaluate(tmp_path / "config.yaml", overrides=overrides).baseline.metrics == {"auc": 1}


def test_a_metric_is_guessed_where_the_state_is_the_first_output(tmp_path):
    text = """m (float[1, 4] x, float[1, 4] h) => (float[1, 4] hn, float[1, 1] p) {
        a = Add(x, h) hn = Tanh(a) d = MatMul(hn, w) p = Sigmoid(d) }"""
    assert written(save_model(tmp_path, text, w=normal(4, 1)))["metrics"] == ["auc"]
