"""The scopes here have the form that torch 2.13 writes."""

import onnx
import pytest
from tiny import config_for, normal, rows_of, run_scheme, save_model

import quantscope

SCOPES = {
    "node_Conv_9": ["", "blocks.1", "blocks.1.bn", "_native_batch_norm_legit_no_training"],
    "node_add": ["", "blocks.1", "add"],
    "node_conv2d": ["", "blocks.10", "blocks.10.conv", "conv2d"],
    "node_tanh": ["", "tanh", "tanh"],
    "node_tanh_1": ["", "tanh", "tanh_1"],
    "node_neg": ["", "neg"],
}
X = {"x": normal(4, 2, 3, 3)}


@pytest.fixture
def model(tmp_path):
    text = """net (float[N, 2, 3, 3] x) => (float[N, 2, 3, 3] y) {
        [node_Conv_9] a = Conv(x, "blocks.1.conv.weight")
        [node_add] b = Add(a, x)
        [node_conv2d] c = Conv(b, w)
        [node_tanh] tanh = Tanh(c)
        [node_tanh_1] d = Tanh(tanh)
        [node_neg] y = Neg(d)
    }"""
    path = save_model(tmp_path, text, **{"blocks.1.conv.weight": normal(2, 2, 1, 1), "w": normal(2, 2, 1, 1)})
    proto = onnx.load(path)
    for node in proto.graph.node:
        node.metadata_props.add(key="pkg.torch.onnx.name_scopes", value=repr(SCOPES[node.name]))
    onnx.save(proto, path)
    return path


@pytest.mark.parametrize(
    ("pattern", "selected"),
    [
        ("blocks.1", {"node_Conv_9", "node_add"}),
        ("blocks.1.*", {"node_Conv_9", "node_add"}),
        ("blocks", {"node_Conv_9", "node_add", "node_conv2d"}),
        ("*.conv", {"node_Conv_9", "node_conv2d"}),
        ("blocks.1.bn", {"node_Conv_9"}),
        ("tanh", {"node_tanh"}),
        ("tanh.*", {"node_tanh", "node_tanh_1"}),
    ],
)
def test_a_rule_selects_by_module(model, pattern, selected):
    run = run_scheme(model, X, precision="fp32", layers=[{"match": pattern, "precision": "fp16"}])
    assert {row.name for row in run.layers if row.precision == "fp16"} == selected


def test_reports_show_the_module(model, tmp_path):
    signoff = {"rules": [{"layers": "blocks.10", "min_sqnr_db": 200}]}
    report = quantscope.evaluate(config_for(model, X, signoff=signoff), output=tmp_path / "out")
    rows = rows_of(report.runs["int8"])
    assert [rows[name].module for name in SCOPES] == [
        "blocks.1.conv",
        "blocks.1",
        "blocks.10.conv",
        "tanh",
        "tanh",
        None,
    ]
    assert report.verdict == "fail"
    for file in ("layers.csv", "report.html"):
        assert "blocks.10" in (tmp_path / "out" / file).read_text()


def test_inspect_and_traces_show_the_module(model, tmp_path):
    assert quantscope.inspect(model, target="litert").layers[0].module == "blocks.1.conv"
    config = config_for(model, X, devices={"cpu": {"runner": "onnxruntime", "model": str(model)}})
    assert rows_of(quantscope.evaluate(config).runs["cpu"])["node_add"].module == "blocks.1"
