"""Small models with one planted fault each. Every builder returns the model's path and its data."""

import numpy as np
from tiny import normal, save_model

SAMPLES = 32
TOKENS, WIDTH = 12, 16


def images(channels=8):
    return {"x": normal(SAMPLES, channels, 8, 8, seed=50)}


def tokens(width=WIDTH):
    return {"x": normal(SAMPLES, TOKENS, width, seed=51)}


def dense(seed, rows=WIDTH, columns=WIDTH):
    return normal(rows, columns, seed=seed, scale=rows**-0.5)


def pointwise(seed, outputs=8, inputs=8):
    return normal(outputs, inputs, 1, 1, seed=seed, scale=inputs**-0.5)


MASKS = {
    "multiplied": ("off = Sub(one, keep) bias = Mul(off, low) [join] m = Add(s, bias)", -1e4),
    "positive constant": ("off = Sub(keep, one) bias = Mul(off, high) [join] m = Add(s, bias)", -1e9),
    "subtracted": ("off = Sub(one, keep) bias = Mul(off, high) [join] m = Sub(s, bias)", -1e9),
    "filled": ("on = Greater(keep, zero) [join] m = Where(on, s, low)", -1e9),
    "filled with -inf": ("on = Greater(keep, zero) [join] m = Where(on, s, low)", -np.inf),
    "selected -inf": ("on = Greater(keep, zero) bias = Where(on, zero, low) [join] m = Add(s, bias)", -np.inf),
    "scaled after": ("on = Greater(keep, zero) [join] f = Where(on, s, low) m = Div(f, eight)", -1e4),
    "causal": ("[join] m = Add(s, causal)", -1e9),
    "causal -inf": ("[join] m = Add(s, causal)", -np.inf),
    "input": ("[join] m = Add(s, keep)", -1e4),
    "float32 minimum": ("off = Sub(one, keep) bias = Mul(off, low) [join] m = Add(s, bias)", -3.4e38),
}


def attention(folder, form, scale=0.25):
    masking, low = MASKS[form]
    inputs = "float[N, 12, 16] x" + ("" if "causal" in form else ", float[N, 1, 12] keep")
    text = f"""attention ({inputs}) => (float[N, 12, 16] y) {{
        q = MatMul(x, wq)  k = MatMul(x, wk)  v = MatMul(x, wv)
        kt = Transpose<perm = [0, 2, 1]>(k)
        s = MatMul(q, kt)
        {masking}
        [softmax] p = Softmax<axis = -1>(m)
        y = MatMul(p, v)
    }}"""
    causal = np.triu(np.full((TOKENS, TOKENS), low, np.float32), 1)
    scalars = {"one": 1.0, "zero": 0.0, "eight": 8.0, "low": low, "high": -low}
    path = save_model(folder, text, wq=dense(1) * scale, wk=dense(2), wv=dense(3), causal=causal, **scalars)
    keep = (np.arange(TOKENS) < np.arange(SAMPLES)[:, None, None] % 8 + 3).astype(np.float32)
    return path, tokens() | ({} if "causal" in form else {"keep": (1 - keep) * low if form == "input" else keep})


HEADS = {
    "channels first": "[join] y = Concat<axis = 1>(pixels, scores)",
    "channels last": """a = Transpose<perm = [0, 2, 3, 1]>(pixels)  b = Transpose<perm = [0, 2, 3, 1]>(scores)
        [join] y = Concat<axis = -1>(a, b)""",
    "transposed after": """[join] j = Concat<axis = 1>(scores, pixels)  flat = Reshape(j, shape)
        y = Transpose<perm = [0, 2, 1]>(flat)""",
    "two levels": """[join] j = Concat<axis = 1>(pixels, scores)  flat = Reshape(j, shape)
        y = Concat<axis = 2>(flat, flat)""",
    "scaled, then joined along anchors": """j = Concat<axis = 1>(boxes, scores)  [join] m = Mul(j, units)
        y = Concat<axis = 2>(m, m)""",
    "scaled in place": "j = Concat<axis = 1>(boxes, scores)  [join] y = Mul(j, units)",
}


def detector(folder, form):
    text = f"""detector (float[N, 8, 8, 8] x) => (float[] y) {{
        b0 = Conv(x, wb)  boxes = Sigmoid(b0)  pixels = Mul(boxes, size)
        c0 = Conv(x, wc)  scores = Sigmoid(c0)
        {HEADS[form]}
    }}"""
    units = np.float32([416] * 4 + [1] * 2).reshape(6, 1, 1)
    weights = {"wb": pointwise(1, 4), "wc": pointwise(2, 2)}
    return save_model(folder, text, size=416.0, shape=np.array([0, 6, 64]), units=units, **weights), images()


def imbalanced(folder, form):
    """The first layer's channels span 1 to 1/500, and the second undoes that."""
    sizes = np.geomspace(1, 2e-3, 16).astype(np.float32)
    if form == "dense":
        text = """mlp (float[N, 12, 16] x) => (float[N, 12, 16] y) {
            [first] a = MatMul(x, w1)  r = Relu(a)  y = MatMul(r, w2)
        }"""
        return save_model(folder, text, w1=dense(1) * sizes, w2=dense(2) / sizes[:, None]), tokens()
    between = {
        "relu": "r = Relu(a)",
        "relu6": "r = Clip(a, zero, six)",
        "pooled": "l = LeakyRelu(a)  r = MaxPool<kernel_shape = [2, 2]>(l)",
        "unfoldable": "r = Tanh(a)",
    }[form]
    text = f"cnn (float[N, 8, 8, 8] x) => (float[] y) {{ [first] a = Conv(x, w1) {between} y = Conv(r, w2) }}"
    w1, w2 = pointwise(1, 16) * 3 * sizes.reshape(-1, 1, 1, 1), pointwise(2, 8, 16) / sizes.reshape(1, -1, 1, 1)
    return save_model(folder, text, w1=w1, w2=w2, zero=0.0, six=6.0), images()


def imbalanced_weights(folder):
    """Activations are even: the depthwise weights undo the sizes of the model's input channels."""
    sizes = np.geomspace(1, 4e-3, 8).astype(np.float32).reshape(8, 1, 1)
    text = "cnn (float[N, 8, 8, 8] x) => (float[] y) { [first] a = Conv<group = 8>(x, w1)  y = Conv(a, w2) }"
    w1 = normal(8, 1, 3, 3, seed=1) / sizes[:, None]
    return save_model(folder, text, w1=w1, w2=pointwise(2)), {"x": images()["x"] * sizes}


def outliers(folder, form):
    data, gain = tokens(32), np.ones(32, np.float32)
    if form == "channels":
        gain[[3, 20]] = 150
        body = "[first] a = LayerNormalization(x, gain)  y = MatMul(a, w2)"
    elif form == "token":
        data["x"][:, 0] *= 200
        body = "a = MatMul(x, w1)  n = LayerNormalization(a, gain)  y = MatMul(n, w2)"
    elif form == "token in the output":
        data["x"][:, 0] *= 200
        body = "y = MatMul(x, w1)"
    else:
        data["x"][::4, 5, 7] = 400
        body = "a = Tanh(x)  y = MatMul(a, w2)"
    text = f"model (float[N, 12, 32] x) => (float[] y) {{ {body} }}"
    return save_model(folder, text, gain=gain, w1=dense(1, 32, 32), w2=dense(2, 32, 32) / gain[:, None]), data


OVERFLOWS = {
    "rms norm": """[first] sq = Mul(h, h)  ms = ReduceMean<axes = [-1]>(sq)  e = Add(ms, tiny)  rms = Sqrt(e)
        n = Div(h, rms)""",
    "softmax": """small = Mul(h, hundredth)  [first] e = Exp(small)  total = ReduceSum(e, last)
        n = Div(e, total)""",
    "scores": """t = Transpose<perm = [0, 2, 1]>(h)  [first] s = MatMul(t, h)  n = Mul(s, tiny)""",
    "constant": "[first] big = Mul(x, million)  n = Mul(big, tiny)",
}


def overflowing(folder, form):
    text = f"model (float[N, 12, 16] x) => (float[] y) {{ h = MatMul(x, w1) {OVERFLOWS[form]} y = MatMul(n, w2) }}"
    scalars = {"tiny": 1e-4, "hundredth": 0.01, "million": 1e6, "last": np.array([-1])}
    return save_model(folder, text, w1=dense(1) * 500, w2=dense(2), **scalars), tokens()


def undefined(folder, form):
    """Rounding takes small positive values to zero."""
    body = {"log": "[first] y = Log(p)", "division": "[first] y = Div(p, p)"}[form]
    text = f"model (float[N, 12, 16] x) => (float[] y) {{ h = MatMul(x, w)  p = Softmax<axis = -1>(h)  {body} }}"
    return save_model(folder, text, w=dense(1) * 3), tokens()
