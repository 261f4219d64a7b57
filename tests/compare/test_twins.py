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


@pytest.mark.parametrize("is_equalized", [False, True])
def test_another_training_is_no_parent_but_an_equalized_one_is(tmp_path, is_equalized):
    first, second, gains = normal(4, 32), normal(32, 4, seed=1), np.tile(np.float32([8, 1 / 8]), 16)
    body = "a = MatMul(x, u) b = Relu(a) y = MatMul(b, v) }"
    codes = np.rint(first * 30).astype(np.int8)
    quantized = HEAD + "u = DequantizeLinear(codes, step) " + body
    model = save_model(tmp_path, quantized, file="q.onnx", codes=codes, step=1 / 30, v=second)
    if is_equalized:
        parent = save_model(tmp_path, HEAD + body, u=first * gains, v=second / gains[:, None])
        assert run_beside(model, parent).outputs[0].sqnr_db > 30
    else:
        parent = save_model(tmp_path, HEAD + body, u=normal(4, 32, seed=2), v=normal(32, 4, seed=3))
        with pytest.raises(quantscope.InputError, match="not this model's parent: 2 of the model's 2 layers"):
            run_beside(model, parent)
