import numpy as np
import onnx
import pytest
from tiny import config_for, normal, reference_outputs, save_model, small_cnn, sqnr

import quantscope
from quantscope import InputError

X = {"x": normal(12, 3, 4, 4)}
HEAD = """
    [stem] a = Conv(x, w1)
    [act] f = Relu(a)
    [box] p = Conv(f, w2)
    [score] q = Conv(f, w3)
"""
TAIL = """
    [bins] r = Reshape(p, to_bins)
    [soft] s = Softmax<axis = 1>(r)
    [dfl] d = Conv(s, steps)
    [stride] m = Mul(d, far)
    [flat] b = Reshape(m, rows)
    [gain] g = Mul(q, two)
    [sigmoid] c = Sigmoid(g)
    [classes] k = Reshape(c, rows)
    [join] y = Concat<axis = 1>(b, k)
"""
WEIGHTS = {"w1": normal(8, 3, 1, 1), "w2": normal(16, 8, 1, 1, seed=1), "w3": normal(2, 8, 1, 1, seed=2, scale=0.1)}
DECODING = {
    "to_bins": [1, 4, 4, 16],
    "steps": np.arange(4, dtype=np.float32).reshape(1, 4, 1, 1),
    "far": normal(16) * 100,
    "two": 2.0,
    "rows": [1, -1, 16],
}


@pytest.fixture
def model(tmp_path):
    text = f"net (float[1, 3, 4, 4] x) => (float[1, 6, 16] y) {{ {HEAD} {TAIL} }}"
    return save_model(tmp_path, text, **WEIGHTS, **DECODING)


def held_out(config):
    return config | {"data": {"eval": config["data"]["eval"]}, "compare": {"samples": 32}}


def cut_config(model, cut, **keys):
    return config_for(model, X, **keys) | {"model": {"path": str(model), "cut": cut}}


@pytest.mark.parametrize("target", ["generic", "tidl", "litert", "rknn"])
def test_the_cut_model_costs_and_errs_as_its_first_part_alone(model, tmp_path, target):
    text = f"net (float[1, 3, 4, 4] x) => (float[1, 16, 4, 4] p, float[1, 2, 4, 4] q) {{ {HEAD} }}"
    alone = quantscope.evaluate(config_for(save_model(tmp_path, text, file="head.onnx", **WEIGHTS), X, target=target))
    signoff = {"rules": [{"outputs": "y", "min_sqnr_db": 10}]}
    report = quantscope.evaluate(cut_config(model, ["p", "q"], target=target, signoff=signoff))
    ours, theirs = report.runs["int8"], alone.runs["int8"]
    assert [(row.name, row.scale, row.sqnr_db) for row in ours.layers] == [
        (row.name, row.scale, row.sqnr_db) for row in theirs.layers
    ]
    assert (ours.cost, ours.weight_bytes, ours.macs.total) == (theirs.cost, theirs.weight_bytes, theirs.macs.total)
    assert (ours.macs.on_host, ours.macs.learned_on_host) == (4 * 4 * 16, [])
    assert not (ours.float_nodes or ours.cpu_layers)
    assert "left_in_float" not in [objection.kind for objection in ours.objections]
    assert [row.tensor for row in ours.outputs] == ["y"]


def test_the_export_ends_at_the_cut_and_the_outputs_are_the_tail_of_its_results(model, tmp_path):
    config = cut_config(model, ["box", "q"])
    run = quantscope.evaluate(config).runs["int8"]
    exported = quantscope.export(config, to="qdq", output=tmp_path / "export")
    graph = onnx.load(exported.files[0]).graph
    assert [output.name for output in graph.output] == ["p", "q"]
    assert not {"Softmax", "Sigmoid", "Concat"} & {node.op_type for node in graph.node}
    assert exported.plan_hash == run.plan_hash and not exported.warnings
    text = f"tail (float[1, 16, 4, 4] p, float[1, 2, 4, 4] q) => (float[1, 6, 16] y) {{ {TAIL} }}"
    tail = save_model(tmp_path, text, file="tail.onnx", **DECODING)
    feeds = [{"x": x[None]} for x in X["x"]]
    results = [dict(zip("pq", reference_outputs(exported.files[0], feed), strict=True)) for feed in feeds]
    expected = sqnr([reference_outputs(model, one) for one in feeds], [reference_outputs(tail, one) for one in results])
    assert run.outputs[0].sqnr_db == pytest.approx(expected, abs=0.01)


def test_auto_cuts_after_the_learned_weights_and_every_command_follows(model):
    config = cut_config(model, "auto", tune={"min_sqnr_db": 45})
    layers = {"x", "stem", "box", "score"}
    ranked = quantscope.sensitivity(config)
    assert {layer.name for layer in ranked.layers} == layers and ranked.tensors == ["y"]
    assert quantscope.tune(config).met
    inspected = quantscope.inspect(model, "ethos-u", cut="auto")
    assert {layer.name for layer in inspected.layers} == layers - {"x"}
    assert "cut at p, g" in inspected.notes[0]  # the gain is folded into the weights


def test_encodings_of_the_whole_model_stop_at_the_cut(model, tmp_path):
    (file,) = quantscope.export(config_for(model, X), to="qdq", output=tmp_path / "export").files
    schemes = {"file": {"encodings": str(file)}, "int8": {"precision": "int8"}}
    runs = quantscope.evaluate(cut_config(model, "auto", schemes=schemes)).runs
    assert runs["file"].outputs[0].sqnr_db == pytest.approx(runs["int8"].outputs[0].sqnr_db, abs=0.01)


def test_the_cache_tells_cuts_apart(model):
    runs = [quantscope.evaluate(cut_config(model, cut, cache=True)).runs["int8"] for cut in (None, "auto", ["f"])]
    assert [len(run.layers) for run in runs] == [12, 4, 2]


def test_weights_on_the_host_are_disclosed_and_nearly_all_of_them_are_objected_to(tmp_path):
    model, signoff = small_cnn(tmp_path), {"rules": [{"outputs": "*", "min_sqnr_db": 10}]}
    config = held_out(config_for(model, {"x": normal(200, 3, 8, 8)}, signoff=signoff))
    report = quantscope.evaluate(config | {"model": {"path": str(model), "cut": "r"}}, output=tmp_path / "out")
    assert report.verdict == "pass" and report.runs["int8"].macs.learned_on_host == ["conv2", "fc"]
    # 64 * 8 * 72 + 1280 of that and 64 * 8 * 27
    assert "leaves 73.4% of the MACs unquantized on the host" in (tmp_path / "out/summary.md").read_text()

    text = "net (float[N, 4] x) => (float[N, 64] y) { a = MatMul(x, u) y = MatMul(a, v) }"
    model = save_model(tmp_path, text, u=normal(4, 4), v=normal(4, 64))
    config = held_out(config_for(model, {"x": normal(200, 4)}, signoff=signoff))
    report = quantscope.evaluate(config | {"model": {"path": str(model), "cut": "a"}})
    assert report.verdict == "inconclusive" and "Only 5.9% of the MACs" in report.runs["int8"].objections[0].message


@pytest.mark.parametrize(
    ("cut", "message"),
    [
        (["p"], "also needs f. List a tensor on each path to the outputs. `auto` cuts at p, g"),
        (["pp"], "no tensor or node of the model. The nearest is 'p'"),
        (["a"], "inside the layer 'stem'. Cut at 'f'"),
        (["x"], "is an input"),
        (["y"], "nothing follows y"),
        (["w1"], "no float activation"),
        (True, "expected `auto` or a list"),
    ],
)
def test_a_bad_cut_is_refused(model, cut, message):
    with pytest.raises(InputError, match=message):
        quantscope.evaluate(cut_config(model, cut))


def test_a_rule_for_the_host_is_refused(model):
    schemes = {"int8": {"precision": "int8", "layers": [{"match": "sig*", "precision": "int16"}]}}
    with pytest.raises(InputError, match="only layers after"):
        quantscope.evaluate(cut_config(model, "auto", schemes=schemes))


def test_a_trace_that_ends_at_the_cut_is_completed_on_the_host(model, tmp_path):
    config = cut_config(model, ["p", "q"])
    scheme = quantscope.evaluate(config).runs["int8"]
    folder = tmp_path / "dump"
    for number, x in enumerate(X["x"]):
        (folder / f"{number:02}").mkdir(parents=True)
        for name, values in zip("pq", reference_outputs(model, {"x": x[None]}, ["p", "q"]), strict=True):
            np.save(folder / f"{number:02}" / name, values)
    traces = {"board": {"path": str(folder), "inputs": str(tmp_path / "data.npz")}}
    run = quantscope.evaluate(config | {"traces": traces}).runs["board"]
    assert not run.trace.missing_outputs
    assert run.outputs[0].tensor == "y" and (run.outputs[0].sqnr_db or np.inf) > 100 > scheme.outputs[0].sqnr_db
