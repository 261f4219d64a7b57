"""Severe damage of no known kind is still placed, and gets a fix whose gain a new evaluation shows."""

import faults
import numpy as np
import pytest
from diagnosing import diagnose, evaluate, fixed, output_db, profile
from tiny import config_for, normal, save_model

WEIGHTS = {"w1": faults.dense(1), "w2": faults.dense(2)}


def cancelling(folder, offset):
    """A signal rides on a large offset for one layer. No channel and no value is unlike the others."""
    text = """m (float[N, 12, 16] x) => (float[] y) {
        a = MatMul(x, w1)  t = Tanh(a)  [up] u = Add(t, offset)  [down] d = Sub(u, offset)  y = MatMul(d, w2)
    }"""
    return save_model(folder, text, offset=offset, **WEIGHTS), {"x": faults.tokens()["x"][:8]}


@pytest.mark.parametrize(("precision", "offset", "wider"), [("int8", 300.0, "w8a16"), ("fp16", 2000.0, "fp32")])
def test_a_cancellation_is_placed_and_only_its_layers_are_widened(tmp_path, precision, offset, wider):
    before, after = diagnose(*cancelling(tmp_path, offset), "sensitive_layer", "up", {"precision": precision})
    assert before.findings[0].fix == {"layers": [{"match": name, "precision": wider} for name in ("up", "down")]}
    assert output_db(before) < 12 < 25 < output_db(after)


def test_without_a_fix_it_is_still_placed(tmp_path):
    config = config_for(*cancelling(tmp_path, 300.0), target=profile(tmp_path, precisions=["int8"]))
    (finding,) = evaluate(config, {"precision": "int8"}).findings
    assert (finding.kind, finding.severity, finding.layer, finding.fix) == ("sensitive_layer", "error", "up", None)


def test_a_ruined_metric_is_enough(tmp_path):
    """Logits with a common offset have a fine SQNR, and almost no differences left."""
    text = "m (float[N, 16] x) => (float[] y) { a = MatMul(x, w1)  t = Tanh(a)  [up] y = Add(t, offset) }"
    x = normal(64, 16)
    data = {"x": x, "labels": (x @ WEIGHTS["w1"]).argmax(axis=1)}
    model = save_model(tmp_path, text, offset=200.0, w1=WEIGHTS["w1"])
    config = config_for(model, data, metrics=["top1"])
    before = evaluate(config, {"precision": "int8"})
    finding = before.findings[0]
    assert (finding.kind, finding.layer) == ("sensitive_layer", "up")
    after = fixed(config, {"precision": "int8"}, before, finding)
    assert output_db(before) > 40
    assert before.metrics["top1"].value < 0.6 < 0.85 < after.metrics["top1"].value
    assert f"to {after.metrics['top1'].value:.3g}" in finding.message


def test_damage_on_a_late_sample_alone_is_found(tmp_path):
    text = "m (float[N, 12, 16] x) => (float[] y) { [first] a = MatMul(x, w1)  y = MatMul(a, w2) }"
    model, calibration = save_model(tmp_path, text, **WEIGHTS), normal(16, 12, 16, seed=5)
    config = config_for(model, {"x": calibration}, compare={"samples": 2})
    x = normal(100, 12, 16)
    x[57] *= 20
    np.savez(other := tmp_path / "other.npz", x=x)
    config["data"]["eval"] = {"arrays": str(other)}
    before = evaluate(config, {"precision": "int8"})
    (finding,) = (one for one in before.findings if one.severity == "error")
    assert output_db(before) < 12 < 20 < output_db(fixed(config, {"precision": "int8"}, before, finding))


def test_it_looks_at_what_a_known_fix_leaves(tmp_path):
    text = """m (float[N, 12, 16] x) => (float[] y) {
        s = MatMul(x, w1)  [join] m = Add(s, causal)  p = Softmax<axis = -1>(m)
        [up] u = Add(p, offset)  d = Sub(u, offset)  y = MatMul(d, w2)
    }"""
    causal = np.triu(np.full((12, 16), -1e9, np.float32), 1)
    config = config_for(save_model(tmp_path, text, offset=150.0, causal=causal, **WEIGHTS), {"x": normal(8, 12, 16)})
    before = evaluate(config, {"precision": "int8"})
    (finding,) = (one for one in before.findings if one.kind == "sensitive_layer")
    assert output_db(before) < 6 < 20 < output_db(fixed(config, {"precision": "int8"}, before, finding))


def test_noise_that_is_spread_gets_one_key(tmp_path):
    steps = " ".join(f"u{i} = Add(d{i}, offset)  d{i + 1} = Sub(u{i}, offset)" for i in range(12))
    text = f"m (float[N, 12, 16] d0) => (float[] d12) {{ {steps} }}"
    offsets = {f"offset{i}": 30.0 + 7 * i for i in range(12)}
    for i in range(12):
        text = text.replace("offset)", f"offset{i})", 2)
    config = config_for(save_model(tmp_path, text, **offsets), {"d0": faults.tokens()["x"][:4]})
    before = evaluate(config, {"precision": "int8"})
    (finding,) = before.findings
    assert "layers to explain four fifths" in finding.message
    assert output_db(before) < 12 < 19 < output_db(fixed(config, {"precision": "int8"}, before, finding))
