import json

import numpy as np
import pytest
from tiny import config_for, normal, save_model, small_cnn

import quantscope

RULES = {"rules": [{"outputs": "*", "min_sqnr_db": 10}]}
LSTM_IN_FP32 = [{"op": "LSTM", "precision": "fp32"}]


def judged(model, shape, scheme, **keys):
    config = config_for(model, {"x": normal(12, *shape)}, {"run": scheme}, signoff=RULES)
    config["data"]["calibration"]["limit"] = 4
    return quantscope.evaluate(config, **keys).runs["run"]


def objection(run):
    return next((one.message for one in run.objections if one.kind == "left_in_float"), None)


def recurrent(folder, width):
    """5 steps of 48 MACs in the LSTM, and of 2 x `width` after it. Its activation keeps it from being unrolled."""
    text = """g (float[5, 1, 4] x) => (y) { [memory] h = LSTM<hidden_size = 2, activations = ["Sigmoid", "Affine",
        "Tanh"], activation_alpha = [1.0], activation_beta = [0.0]>(x, w, r) [head] y = MatMul(h, v) }"""
    return save_model(folder, text, w=normal(1, 8, 4), r=normal(1, 8, 2), v=normal(2, width))


@pytest.mark.parametrize(
    ("width", "scheme", "expected"),
    [
        *(
            (24, {"precision": name}, "50.0% of the MACs, most in memory (LSTM)")
            for name in ("int8", "int16", "amp", "fp16")
        ),
        (24, {"precision": "int8", "layers": LSTM_IN_FP32}, None),
        (24, {"precision": "int8", "layers": [{"op": "LSTM", "precision": "fp16"}]}, "50.0% of the MACs"),
        (24, {"precision": "fp32"}, "the fp32 model itself"),
        (216, {"precision": "int8"}, None),
        (200, {"precision": "int8"}, "10.7% of the MACs"),
        (1, {"precision": "int8", "layers": LSTM_IN_FP32}, "quantizes only 4.0% of the MACs, and leaves memory"),
        (1, {"precision": "amp", "layers": LSTM_IN_FP32}, None),
    ],
)
def test_a_layer_that_stays_in_float_must_be_small_or_declared(tmp_path, width, scheme, expected):
    message = objection(judged(recurrent(tmp_path, width), (5, 1, 4), scheme))
    assert expected in message if expected else message is None


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_rules_cannot_take_the_integers_out_of_an_integer_scheme_nor_new_rules_the_objection(tmp_path, precision):
    scheme = {"precision": "int8", "layers": [{"op": "Conv", "precision": precision}]}
    run = judged(small_cnn(tmp_path), (3, 8, 8), scheme, output=tmp_path / "out")
    assert "only 2.5% of the MACs, and leaves conv2" in objection(run)  # 1280 of 13824 + 36864 + 1280
    again = quantscope.render(tmp_path / "out", overrides=["signoff.rules.0.min_sqnr_db=5"])
    assert (again.verdict, objection(again.runs["run"])) == ("inconclusive", objection(run))


def test_a_files_encodings_ask_for_integers_too(tmp_path):
    entry = {"bitwidth": 8, "dtype": "int", "is_symmetric": "False", "min": -4, "max": 3.96875}
    encodings = {name: [entry | {"scale": 1 / 32, "offset": -128}] for name in "xhy"}
    (file := tmp_path / "a.encodings").write_text(
        json.dumps({"version": "0.6.1", "activation_encodings": encodings, "param_encodings": {}})
    )
    assert "only 4.0% of the MACs" in objection(judged(recurrent(tmp_path, 1), (5, 1, 4), {"encodings": str(file)}))


@pytest.mark.parametrize(("rules", "objects"), [([], False), ([{"op": "Tanh", "precision": "fp32"}], True)])
def test_a_model_without_macs(tmp_path, rules, objects):
    model = save_model(tmp_path, "g (float[1, 8] x) => (y) { f = Flatten(x) y = Tanh(f) }")
    assert bool(objection(judged(model, (8,), {"precision": "int8", "layers": rules}))) == objects


def test_float64_counts_against_the_share(tmp_path):
    text = """g (float[1, 8] x) => (y) {
        a = MatMul(x, v) d = Cast<to = 11>(a) [wide] p = MatMul(d, w) y = Cast<to = 1>(p) }"""
    run = judged(save_model(tmp_path, text, v=normal(8, 8), w=np.ones((8, 24))), (8,), {"precision": "int8"})
    assert run.int8_mac_share == 0.25
    assert "75.0% of the MACs, most in wide (MatMul)" in objection(run)
