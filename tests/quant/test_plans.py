import json

import numpy as np
import pytest
from tiny import config_for, normal, rows_of, run_scheme, save_model, small_cnn, sqnr

import quantscope
from quantscope import InputError

X = normal(8, 3, 8, 8)


def saved_layers(model, arrays, scheme, **keys):
    quantscope.evaluate(config_for(model, arrays, {"s": scheme}, **keys), output=model.parent / "out")
    saved = json.loads((model.parent / "out/encodings.json").read_text())
    assert (saved["format"], saved["version"]) == ("quantscope-encodings", 1)
    return saved["schemes"]["s"]["layers"]


def precisions(folder, *rules, precision="int8"):
    return [row.precision for row in run_scheme(small_cnn(folder), {"x": X}, precision=precision, layers=rules).layers]


@pytest.mark.parametrize(
    ("rules", "expected"),  # x, conv1, conv2, add, pool, flatten, fc
    [
        ([{"match": "relu1", "precision": "int16"}], "int8 int16 int8 int8 int8 int8 int8"),
        ([{"match": "b", "activations": "int16"}], "int8 int8 w8a16 int8 int8 int8 int8"),
        ([{"match": "conv*", "weights": "int16"}], "int8 w16a8 w16a8 int8 int8 int8 int8"),
        (
            [{"op": "Conv", "precision": "fp32"}, {"match": "conv2", "precision": "amp"}],
            "int8 fp32 amp int8 int8 int8 int8",
        ),
        ([{"op": "Relu", "match": "*2", "precision": "int16"}], "int8 int8 int8 int16 int16 int16 int8"),
        (
            [{"match": "add", "precision": "int16"}, {"match": "pool", "precision": "int8"}],
            "int8 int8 int8 int16 int8 int8 int8",
        ),
    ],
)
def test_rules(tmp_path, rules, expected):
    assert precisions(tmp_path, *rules) == expected.split()


def test_an_exact_name_is_not_a_glob(tmp_path):
    path = save_model(tmp_path, 'g (float[N, 4] x) => (y) { ["h[0]"] a = Neg(x) [h0] y = Neg(a) }')
    run = run_scheme(path, {"x": normal(4, 4)}, layers=[{"match": "h[0]", "precision": "int16"}])
    assert [row.precision for row in run.layers] == ["int8", "int16", "int8"]


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (
            {"match": "conv11", "precision": "int16"},
            "layers.0: 'conv11' matches no layer. The nearest layer is 'conv1'",
        ),
        ({"match": "a", "precision": "int16"}, r"nearest layer is 'conv1' \(it holds 'a'\)"),
        ({"op": "Gem", "precision": "int16"}, "nearest is Gemm, in 'fc'"),
        ({"match": "fc", "precision": "fp16", "range": [0, 1]}, "`range` applies to integer layers"),
    ],
)
def test_wrong_rules(tmp_path, rule, message):
    with pytest.raises(InputError, match=message):
        precisions(tmp_path, rule)


def test_encodings_of_one_layer_by_hand(tmp_path):
    weight = np.float32([[1.27, 0.0127], [-0.5, 0.01]])
    path = save_model(tmp_path, "g (float[N, 2] x) => (y) { [fc] y = Gemm(x, w, b) }", w=weight, b=[0.1, 0.2])
    scheme = {"precision": "int8", "layers": [{"match": "fc", "range": [-12, 13.5]}]}
    layers = saved_layers(path, {"x": np.float32([[-1, 0], [4.1, 2]])}, scheme)
    constants = layers["fc"]["constants"]
    assert (layers["x"]["outputs"]["x"]["scale"], layers["x"]["outputs"]["x"]["zero_point"]) == (
        pytest.approx(0.02),
        -78,
    )
    assert (constants["w"]["scale"], constants["w"]["axis"]) == (pytest.approx([0.01, 0.0001]), 1)
    assert (constants["b"]["scale"], constants["b"]["dtype"]) == (pytest.approx([2e-4, 2e-6]), "int32")
    assert (layers["fc"]["outputs"]["y"]["scale"], layers["fc"]["outputs"]["y"]["zero_point"]) == (
        pytest.approx(0.1),
        -8,
    )


@pytest.mark.parametrize("per_channel", [True, False])
def test_weight_sqnr(tmp_path, per_channel):
    weight = normal(16, 4) * np.float32([1, 0.1, 0.01, 3])
    path = save_model(tmp_path, "g (float[N, 16] x) => (y) { y = MatMul(x, w) }", w=weight)
    step = np.abs(weight).max(axis=0 if per_channel else None) / 127
    run = run_scheme(path, {"x": normal(4, 16)}, per_channel=per_channel)
    assert run.layers[1].weight_sqnr_db == pytest.approx(sqnr(weight, np.rint(weight / step) * step), abs=1e-3)


def test_a_narrower_reader_takes_a_copy_and_a_wider_one_does_not(tmp_path):
    layers = saved_layers(
        small_cnn(tmp_path), {"x": X}, {"precision": "int8", "layers": [{"match": "conv1", "precision": "int16"}]}
    )
    copies = {
        name: list(layer["requantized_inputs"]) for name, layer in layers.items() if "requantized_inputs" in layer
    }
    assert copies == {"conv2": ["r"], "add": ["r"]}
    assert layers["conv1"]["constants"]["b1"]["dtype"] == "int64"
    assert layers["add"]["outputs"]["t"] == layers["pool"]["outputs"]["p"] == layers["flatten"]["outputs"]["f"]


@pytest.mark.parametrize("weight", [1e-9, 0])
def test_a_bias_survives_tiny_and_pruned_weights(tmp_path, weight):
    weights = np.float32([[1, weight], [1, weight]])
    path = save_model(tmp_path, "g (float[N, 2] x) => (y) { y = Gemm(x, w, b) }", w=weights, b=[0.0, 3.3])
    assert run_scheme(path, {"x": normal(200, 2)}).outputs[0].worst_channel_sqnr_db > 35


@pytest.mark.parametrize(
    ("node", "shape"),
    [
        ("ConvTranspose<group = 2>(x, w, b)", (4, 3, 2, 2)),
        ("Conv<group = 2>(x, w, b)", (6, 2, 2, 2)),
        ("MatMul(w, x)", (6, 5)),
        ("MatMul(x, w)", (4, 5, 3)),
        ("MatMul(x, w)", (5,)),
    ],
)
def test_weights_in_every_position(tmp_path, node, shape):
    path = save_model(tmp_path, f"g (float[N, 4, 5, 5] x) => (y) {{ y = {node} }}", w=normal(*shape), b=normal(6))
    output = run_scheme(path, {"x": normal(8, 4, 5, 5, seed=1)}).outputs[0]
    assert 30 < output.sqnr_db < 45
    assert 40 < output.weight_sqnr_db < 60


def test_an_embedding_hands_over_its_tables_codes(tmp_path):
    table = normal(20, 8)
    path = save_model(tmp_path, "g (int64[N, 20] ids) => (y) { y = Gather(table, ids) }", table=table)
    output = run_scheme(path, {"ids": np.arange(20)[None]}).outputs[0]
    assert output.scale == pytest.approx(np.ptp(table) / 255)
    assert output.sqnr_db == pytest.approx(output.weight_sqnr_db, abs=1e-3)


def test_cost_and_share_by_hand(tmp_path):
    text = "g (float[N, 4] x) => (y) { [first] h = MatMul(x, w1) [second] y = MatMul(h, w2) }"
    path = save_model(tmp_path, text, w1=normal(4, 6), w2=normal(6, 2))
    run = run_scheme(path, {"x": normal(4, 4)}, layers=[{"match": "second", "precision": "int16"}])
    assert run.cost == pytest.approx((24 * 64 + 12 * 8 * 16 + (4 + 6) * 64 + 2 * 128) / (36 * 64 + 12 * 64))
    assert (run.int8_mac_share, run.weight_bytes) == (pytest.approx(24 / 36), 24 + 2 * 12 + 4 * (6 + 2))


@pytest.fixture
def strict_target(tmp_path):
    (tmp_path / "chip.yaml").write_text("""
        name: chip
        precisions: [int8, int16]
        activations: {int8: {symmetric: true, signed: auto}}
        weights: {per_channel: false}
        power_of_two_scales: true
        fusions: [weighted_activation]
    """)
    return str(tmp_path / "chip.yaml")


def test_a_symmetric_power_of_two_target(tmp_path, strict_target):
    layers = saved_layers(small_cnn(tmp_path), {"x": X}, {"precision": "int8"}, target=strict_target)
    encodings = [
        item for layer in layers.values() for key in ("outputs", "constants") for item in layer.get(key, {}).values()
    ]
    assert all(np.log2(item["scale"]).is_integer() and item["zero_point"] == 0 for item in encodings)
    assert (layers["conv1"]["outputs"]["r"]["dtype"], layers["conv2"]["outputs"]["b"]["dtype"]) == ("uint8", "int8")
    assert "relu2" in layers


@pytest.mark.parametrize(
    ("scheme", "message"),
    [
        ({"precision": "amp"}, "no amp. The nearest precision that it has is int16"),
        ({"precision": "int8", "per_channel": True}, "no per-channel"),
    ],
)
def test_what_a_target_lacks_is_refused(tmp_path, strict_target, scheme, message):
    with pytest.raises(InputError, match=message):
        saved_layers(small_cnn(tmp_path), {"x": X}, scheme, target=strict_target)


def test_amp_keeps_a_decomposed_softmax_in_fp32(tmp_path):
    body = (
        "[fc] s = MatMul(x, w) [exp] e = Exp(s) [sum] t = ReduceSum(e, last) [div] p = Div(e, t) [out] y = MatMul(p, w)"
    )
    path = save_model(tmp_path, f"g (float[N, 8] x) => (y) {{ {body} }}", w=normal(8, 8), last=[-1])
    data = {"x": normal(16, 8, scale=4)}
    run = run_scheme(path, data, precision="amp")
    assert [row.dtype for row in run.layers] == ["float16"] * 2 + ["float32"] * 3 + ["float16"]
    assert run.outputs[0].sqnr_db > 45
    assert rows_of(run_scheme(path, data, precision="fp16"))["exp"].status == "nonfinite"
