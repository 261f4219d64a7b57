import numpy as np
import pytest
from tiny import network_of, normal, save_model, small_cnn

X = normal(1, 6, 16)
SCALARS = {"two": 2.0, "one": 1.0, "half": 0.5, "three": 3.0, "eps": 1e-5, "root2": 1.4142135, "cubic": 0.044715}
CONSTANTS = {**SCALARS, "slope": 0.7978846, "gain": normal(16), "offset": normal(16, seed=1), "w": normal(16, 16)}


def network(folder, body, outputs="y", inputs="float[1, 6, 16] x", feed=None, **constants):
    text = f"g ({inputs}) => ({outputs}) {{ {body} }}"
    path = save_model(folder, text, domains=', "com.microsoft": 1', **CONSTANTS, **constants)
    return network_of(path, **(feed or {"x": X}))


def test_a_cnn(tmp_path):
    found = network_of(small_cnn(tmp_path), x=normal(1, 3, 8, 8))
    assert [(layer.name, layer.op, layer.node_names, layer.tensor, found.macs(layer)) for layer in found.layers] == [
        ("x", "Input", [], "x", 0),
        ("conv1", "Conv", ["conv1", "relu1"], "r", 8 * 64 * 27),
        ("conv2", "Conv", ["conv2"], "b", 8 * 64 * 72),
        ("add", "Add", ["add", "relu2"], "t", 0),
        ("pool", "MaxPool", ["pool"], "p", 0),
        ("flatten", "Flatten", ["flatten"], "f", 0),
        ("fc", "Gemm", ["fc"], "y", 1280),
    ]


CENTRE = "m = ReduceMean<axes = [-1]>(x) d = Sub(x, m)"
SPREAD = "v = ReduceMean<axes = [-1]>(s) e = Add(v, eps) r = Sqrt(e)"


@pytest.mark.parametrize(
    ("op", "body"),
    [
        ("MatMul", "a = MatMul(x, w) b = Add(offset, a) y = Relu(b)"),
        ("LayerNormalization", f"{CENTRE} s = Pow(d, two) {SPREAD} n = Div(d, r) g = Mul(n, gain) y = Add(g, offset)"),
        (
            "LayerNormalization",  # as TensorFlow writes it
            f"{CENTRE} s = Mul(d, d) {SPREAD} i = Reciprocal(r) g = Mul(i, gain) a = Mul(x, g) "
            "b = Mul(m, g) c = Sub(offset, b) y = Add(a, c)",
        ),
        ("RMSNormalization", f"s = Pow(x, two) {SPREAD} i = Div(one, r) n = Mul(x, i) y = Mul(gain, n)"),
        ("Gelu", "a = Div(x, root2) b = Erf(a) c = Add(b, one) d = Mul(x, c) y = Mul(d, half)"),
        ("Gelu", "h = Mul(x, half) a = Div(x, root2) b = Erf(a) c = Add(b, one) y = Mul(h, c)"),
        (
            "Gelu",
            "h = Mul(x, half) p = Pow(x, three) q = Mul(p, cubic) s = Add(x, q) t = Mul(s, slope) "
            "u = Tanh(t) c = Add(u, one) y = Mul(h, c)",
        ),
    ],
)
def test_patterns_are_one_layer(tmp_path, op, body):
    assert [(layer.op, layer.tensor) for layer in network(tmp_path, body).layers] == [("Input", "x"), (op, "y")]


@pytest.mark.parametrize(
    ("body", "outputs", "tensors"),
    [
        ("a = MatMul(x, w) y = Relu(a)", "y, a", "x a y"),
        ("a = MatMul(x, w) r = Relu(a) y = Mul(a, r)", "y", "x a r y"),
        (f"s = Pow(x, two) {SPREAD} y = Div(x, r)", "y, v", "x s v e r y"),
        ("t = Tanh(x) y = Mul(x, t)", "y", "x t y"),
    ],
)
def test_a_tensor_that_is_used_elsewhere_ends_a_layer(tmp_path, body, outputs, tensors):
    assert list(network(tmp_path, body, outputs).layer_of) == tensors.split()


def test_names_are_unique(tmp_path):
    body = "a = Neg(x) [twice] b = Neg(a) [twice] c = Neg(b) [x] d = Neg(c) [a] y = Neg(d)"
    assert [layer.name for layer in network(tmp_path, body).layers] == ["x", "a'", "b", "c", "d", "a"]


def test_shape_and_index_arithmetic_is_no_layer(tmp_path):
    body = """
        shape = Shape(x) real = Cast<to = 1>(shape) width = Gather(real, last) root = Sqrt(width) scaled = Div(x, root)
        best = ArgMax<axis = 2>(scaled) place = Cast<to = 1>(best) halved = Div(place, two) y = Floor(halved)
        position = Cast<to = 1>(ids) bucket = Mul(position, half) row = Cast<to = 7>(bucket) found = Gather(w, row)
        mask = Cast<to = 1>(ids) z = Mul(mask, found)"""
    feed = {"x": X, "ids": np.int64([[7]])}
    found = network(tmp_path, body, "y, z", "float[1, T, 16] x, int64[1, 1] ids", feed, last=np.int64(2))
    assert list(found.layer_of) == ["x", "scaled", "found", "mask", "z"]


def test_ids_that_are_fed_as_floats_are_not_quantized(tmp_path):
    body = "row = Cast<to = 7>(ids) found = Gather(w, row) y = MatMul(found, w)"
    assert list(network(tmp_path, body, "y", "float[1, 2] ids", {"ids": np.float32([[3, 9]])}).layer_of) == [
        "found",
        "y",
    ]


def test_bodies_and_unknown_operators_stay_in_float(tmp_path):
    body = """
        [fused] g = com.microsoft.Gelu(x)
        [branch] y = If(flag) <then_branch = a () => (float[1, 6, 16] t) { t = MatMul(g, w) },
                               else_branch = b () => (float[1, 6, 16] e) { e = Neg(g) }>"""
    found = network(tmp_path, body, inputs="float[1, 6, 16] x, bool flag", feed={"x": X, "flag": np.array(True)})
    assert [node.name for node in found.float_nodes] == ["fused", "branch"]
    assert found.layers[-1].inputs == ("g",)


def test_channel_axes_follow_the_layout(tmp_path):
    body = """
        first = Transpose<perm = [0, 3, 1, 2]>(x) conv = Conv(first, kernel) last = Transpose<perm = [0, 2, 3, 1]>(conv)
        rows = Reshape(last, flat) both = Concat<axis = 1>(rows, rows) y = MatMul(both, w)"""
    feed = {"x": normal(1, 5, 7, 6)}
    found = network(tmp_path, body, "y", "float[1, 5, 7, 6] x", feed, kernel=normal(16, 6, 1, 1), flat=[1, -1, 16])
    assert found.channel_axes == {"x": 3, "first": 1, "conv": 1, "last": 3, "rows": 2, "both": 1, "y": 2}


@pytest.mark.parametrize(
    ("body", "masked"),
    [
        ("off = Sub(one, mask) bias = Mul(off, huge) z = Add(s, bias) y = Softmax(z)", {"bias", "z"}),
        ("keep = Greater(mask, half) z = Where(keep, s, huge) y = Softmax(z)", {"z"}),
        ("z = Add(s, mask) y = Softmax(z)", {"mask", "z"}),
        ("b = Cast<to = 1>(mask) p = Add(b, gain) z = Add(s, p) y = Softmax(z)", {"mask", "b", "p", "z"}),
        ("keep = Greater(mask, half) m = Where(keep, s, huge) z = Div(m, three) y = Softmax(z)", {"m", "z"}),
        ("keep = Greater(mask, half) m = Where(keep, s, huge) z = Clip(m, , three) y = Softmax(z)", {"m", "z"}),
        (
            "size = Shape(s) f = ConstantOfShape<value = float[1] {-1e9}>(size) t = Trilu(f) "
            "z = Add(s, t) y = Softmax(z)",
            {"z"},
        ),
        ("z = Mul(x, huge) y = ReduceMax(z)", set()),
        ("z = Add(s, huge) y = Softmax(z)", set()),
        ("z = Add(s, x) y = Softmax(z)", set()),
        ("z = Mul(s, huge) y = Softmax(z)", set()),
        ("y = Add(s, huge)", set()),
        ("keep = Greater(mask, half) y = Where(keep, s, huge)", {"y"}),
    ],
)
def test_only_masks_are_left_out_of_figures(tmp_path, body, masked):
    inputs, feed = "float[1, 6, 16] x, float[1, 1, 16] mask", {"x": X, "mask": np.zeros((1, 1, 16), np.float32)}
    found = network(tmp_path, f"s = MatMul(x, w) {body}", "y", inputs, feed, huge=-1e4)
    assert set(found.mask_levels) & set(found.layer_of) == masked
