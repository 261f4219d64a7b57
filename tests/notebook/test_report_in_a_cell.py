"""A report shows itself, and gives its tables and tensors."""

import copy
import pickle
import sys
from html.parser import HTMLParser

import numpy as np
import onnx
import pytest
from tiny import normal, reference_outputs, save_model, sqnr

import quantscope
from quantscope import InputError, Report, evaluate

HOSTILE = '"><script>alert(1)</script>$x$'


def tags(html):
    found = []
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, attributes: found.append((tag, dict(attributes)))
    parser.feed(html)
    return found


def pooled_sqnr(report, layer, run):
    pairs = [report.tensors(layer, sample, run) for sample in report.compared_samples(run)]
    return sqnr(*(np.stack(side) for side in zip(*pairs, strict=True)))


def test_the_page_stays_inside_its_frame(config, model, tmp_path):
    model.graph.node[0].name = HOSTILE
    report = evaluate(config, output=tmp_path / "out")
    saved = (tmp_path / "out/report.html").read_text()
    for one in (report, quantscope.load_report(tmp_path / "out"), copy.deepcopy(report)):
        (outer, _), (inner, frame) = tags(one._repr_html_())
        assert (outer, inner) == ("div", "iframe")
        assert "allow-same-origin" not in frame["sandbox"]
        assert frame["srcdoc"].replace('<base href="about:srcdoc">', "") == saved
    for bare in (pickle.loads(pickle.dumps(report)), Report.model_validate_json(report.model_dump_json())):
        assert bare == report
        assert "int8: y" in bare._repr_html_()
        with pytest.raises(InputError, match="only its figures"):
            bare.tensors("fc")
    assert f"int8: y {report.runs['int8'].outputs[0].sqnr_db:.1f} dB, top1" in repr(report)
    assert len(repr(report)) < 500
    shown = quantscope.sensitivity(config)._repr_html_()
    assert "&lt;script&gt;" in shown
    assert {tag for tag, _ in tags(shown)} <= {"div", "b", "br", "table", "thead", "tbody", "tr", "th", "td"}


def test_dataframes(config, monkeypatch):
    report = evaluate(config | {"schemes": {"a": {"precision": "int8"}, "b": {"precision": "int16"}}})
    layers = report.layers_dataframe()
    assert list(zip(layers.run, layers.name, layers.sqnr_db, strict=True)) == [
        (name, row.name, row.sqnr_db) for name, run in report.runs.items() for row in run.layers
    ]
    assert layers.explained_sqnr_db.dtype == float
    (top1,) = report.metrics_dataframe("b").itertuples()
    assert (top1.run, top1.metric, top1.value) == ("b", "top1", report.runs["b"].metrics["top1"].value)
    assert top1.baseline == report.baseline.metrics["top1"]
    assert "verdict" in report.to_dataframe("rules")
    assert report.runs["a"].to_dataframe().name.tolist() == report.layers_dataframe("a").name.tolist()
    with pytest.raises(InputError, match="Choose a run"):
        report.tensors("fc")
    monkeypatch.setitem(sys.modules, "pandas", None)
    with pytest.raises(InputError, match="pip install pandas"):
        report.layers_dataframe()


@pytest.mark.parametrize("engine", ["onnxruntime", "tvm"])
def test_tensors_are_those_behind_the_figures(config, engine, x, tmp_path):
    text = "g (float[N, 8] x) => (float[N, 4] y) { [one] a = Gemm(x, w1) [relu] r = Relu(a) [two] y = Gemm(r, w2) }"
    uneven = np.logspace(-1, 1, 6, dtype=np.float32)
    path = save_model(tmp_path, text, w1=normal(8, 6) * uneven, w2=normal(6, 4, seed=1) / uneven[:, None])
    x = x[:, 0, 0]
    keys = {"model": onnx.load(path), "data": x, "metrics": [], "engine": engine, "compare": {"samples": 2}}
    report = evaluate(config | keys | {"schemes": {"even": {"precision": "int8", "equalize": True}}})
    assert report.runs["even"].layers[1].scale < report.tensors("relu").baseline.max() / 255, "it was equalized"
    for row in report.runs["even"].layers:
        assert pooled_sqnr(report, row.name, "even") == pytest.approx(row.sqnr_db, abs=1e-3)
    baseline, quantized = report.tensors("relu", sample=np.int64(7))
    np.testing.assert_allclose(baseline, reference_outputs(path, {"x": x[7:8]}, ["r"])[0], rtol=1e-5, atol=1e-6)
    quantized[:] = 0
    assert report.tensors("r", 7).quantized.any()


def test_a_sequence_has_its_steps_first(config, tmp_path):
    text = "g (float[1, 4] x, float[1, 4] h) => (float[1, 4] y) { m = MatMul(h, w) s = Add(x, m) [cell] y = Tanh(s) }"
    model = {"path": onnx.load(save_model(tmp_path, text, w=normal(4, 4, scale=0.5))), "state": {"h": "y"}}
    report = evaluate(config | {"model": model, "data": normal(6, 5, 4), "metrics": []})
    assert report.tensors("cell").quantized.shape == (5, 1, 4)
    assert pooled_sqnr(report, "cell", "int8") == pytest.approx(report.runs["int8"].layers[-1].sqnr_db, abs=1e-3)


def test_a_trace_with_its_inputs_in_memory(config, model, x, tmp_path):
    first = evaluate(config | {"save_traces": True}, output=tmp_path / "out")
    inputs = x[sorted(first.compared_samples())]
    for given in (inputs, list(inputs)):
        report = quantscope.compare(model, tmp_path / "out/traces/int8", inputs=given)
        row = next(row for row in report.runs["device"].layers if row.name == "conv2")
        assert pooled_sqnr(report, "conv2", "device") == pytest.approx(row.sqnr_db, abs=1e-3)
        assert row.sqnr_db == pytest.approx(pooled_sqnr(first, "conv2", "int8"), abs=1e-3)


def test_tensors_refuse_what_is_unknown_or_has_changed(config, model, x):
    report = evaluate(config)
    for arguments, message in [
        (["conv"], "has no layer 'conv'. Did you mean 'conv"),
        (["fc", 20], "There is no sample 20"),
        (["fc", -1], "There is no sample -1"),
        (["fc", 0.5], "whole number"),
        (["fc", "int8"], "`sample` is a number"),
        (["fc", 0, "int4"], "There is no run 'int4'"),
    ]:
        with pytest.raises(InputError, match=message):
            report.tensors(*arguments)
    before = report.tensors("fc").quantized
    x[19] *= 2
    with pytest.raises(InputError, match=r"\(data.eval.arrays\) has changed"):
        report.tensors("fc")
    x[19] /= 2
    assert np.array_equal(report.tensors("fc").quantized, before)
    model.graph.node[1].op_type = "Sigmoid"
    with pytest.raises(InputError, match=r"\(model.path\) has changed"):
        report.tensors("fc")


def test_tensors_notice_a_change_behind_a_function(config, x):
    gain = [1]
    data = {"eval": {"arrays": x, "preprocess": lambda one: one * gain[0]}, "calibration": x[:4] + 1}
    report = evaluate(config | {"data": data, "metrics": []})
    gain[0] = 2
    with pytest.raises(InputError, match=r"Sample \d+ has changed"):
        report.tensors("fc")
    report = evaluate(config | {"data": {"eval": x + 1, "calibration": data["eval"]}, "metrics": []})
    gain[0] = 3
    with pytest.raises(InputError, match="another plan"):
        report.tensors("fc")


def test_a_saved_result_gives_tensors_while_its_files_are_the_same(config, x, tmp_path):
    np.save(tmp_path / "x.npy", x)
    files = {"model": tmp_path / "model.onnx", "data": {"eval": {"arrays": tmp_path / "x.npy"}}, "metrics": []}
    report = evaluate(config | files, output=tmp_path / "out")
    loaded = quantscope.load_report(tmp_path / "out")
    assert pooled_sqnr(loaded, "fc", "int8") == pytest.approx(report.runs["int8"].layers[-1].sqnr_db, abs=1e-3)
    (hook := tmp_path / "hook.py").write_text("import random\ndef noisy(x): return x + random.random() / 100")
    noisy = {"eval": files["data"]["eval"] | {"preprocess": f"{hook}:noisy"}}
    with pytest.raises(InputError, match="at each read"):
        evaluate(config | files | {"data": noisy}).tensors("fc")
    np.save(tmp_path / "x.npy", x + 1)
    with pytest.raises(InputError, match=r"x\.npy \(data.eval\) has changed"):
        loaded.tensors("fc")
    evaluate(config, output=tmp_path / "out")
    with pytest.raises(InputError, match="a saved result does not keep"):
        quantscope.load_report(tmp_path / "out").tensors("fc")
