import numpy as np
import pytest
from tiny import config_for, normal, rows_of, save_model

import quantscope

HEAD = "g (float[N, 4] x) => (float[N, 4] y) {"


def run_beside(model, parent):
    config = config_for(model, {"x": normal(6, 4)}, {"file": {"encodings": "model"}}, baseline=str(parent))
    return quantscope.evaluate(config).runs["file"]


@pytest.fixture
def ruined(tmp_path):
    body = "w = DequantizeLinear(codes, one) [ruined] c = MatMul(x, w) [tanh] d = Tanh(c) y = MatMul(d, v) }"
    return save_model(tmp_path, HEAD + body, file="q.onnx", codes=np.zeros((4, 4), np.int8), one=1.0, v=normal(4, 4))


def test_a_layer_with_ruined_weights_keeps_its_row(tmp_path, ruined):
    body = "a = MatMul(x, u) b = Tanh(a) y = MatMul(b, v) }"
    rows = rows_of(run_beside(ruined, save_model(tmp_path, HEAD + body, u=normal(4, 4, seed=1), v=normal(4, 4))))
    # Zeros in place of a signal are 0 dB.
    assert (rows["ruined"].local_sqnr_db, rows["tanh"].sqnr_db) == pytest.approx((0, 0))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("g (float[N, 5] x) => (y) { y = Tanh(x) }", r"Input 'x' is \[1, 4\] in the model and \[N, 5\]"),
        (
            "g (float[N, 4] x) => (y) { y = Concat<axis = 1>(x, x) }",
            r"Output 'y' is \[1, 4\] in the model and \[1, 8\]",
        ),
        ("g (float[N, 4] x, float[N] z) => (y) { y = Add(x, z) }", "The model's inputs are"),
    ],
)
def test_another_model_is_no_parent(tmp_path, ruined, text, message):
    with pytest.raises(quantscope.InputError, match=message):
        run_beside(ruined, save_model(tmp_path, text))
