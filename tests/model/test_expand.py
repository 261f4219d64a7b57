"""Control flow, recurrent layers and attention become plain nodes that compute what onnxruntime does for the file."""

import numpy as np
import pytest
from tiny import config_for, normal, reference_outputs, rows_of, run_scheme, save_model, sqnr

import quantscope
from quantscope.core import EngineError, InputError, Sample
from quantscope.core.state import State
from quantscope.model import OrtSession, load_model
from quantscope.model.expand.cases import find_cases
from quantscope.model.expand.rewrite import expand_model
from quantscope.model.operators import UNDERSTOOD
from quantscope.targets.profile import load_target

TYPES = {"float32": "float", "int32": "int32", "int64": "int64", "bool": "bool"}


def saved(folder, nodes, outputs, feed, opset=17, **constants):
    inputs = ", ".join(f"{TYPES[one.dtype.name]}[{', '.join('?' * one.ndim)}] {name}" for name, one in feed.items())
    text = f"g ({inputs.replace('[]', '')}) => ({outputs}) {{ {nodes} }}"
    return save_model(folder, text, opset, domains=', "com.microsoft": 1', **constants)


def expanded(path, *feeds, target="generic"):
    cases = find_cases([[Sample(feed) for feed in feeds]], State())
    return expand_model(load_model(path), load_target(target), lambda: cases)


def assert_plain_and_equal(path, *feeds, shown=1):
    """Only the first feeds are `shown` to the rewrite."""
    model = expanded(path, *feeds[:shown])
    assert {node.kind for node in model.graph.nodes} <= UNDERSTOOD | {"Range"}, model.notes
    session = OrtSession(model.graph)
    for feed in feeds:
        for ours, theirs in zip(session.run(feed).values(), reference_outputs(path, feed), strict=True):
            np.testing.assert_allclose(ours, theirs, atol=2e-5, rtol=1e-4)
    return session


@pytest.mark.parametrize(
    ("op", "attributes", "inputs"),
    [
        ("LSTM", "", ""),
        ("LSTM", ', direction = "bidirectional"', ", b, n, h, c, p"),
        ("LSTM", ', direction = "reverse", clip = 0.7, input_forget = 1', ', b, "", h, c'),
        (
            "LSTM",
            ', activations = ["HardSigmoid", "Relu", "Tanh"], activation_alpha = [0.3], activation_beta = [0.4]',
            ", b",
        ),
        ("GRU", "", ", b"),
        ("GRU", ", linear_before_reset = 1", ", b"),
        ("GRU", ', direction = "bidirectional", linear_before_reset = 1', ", b, n, h"),
        ("RNN", ', activations = ["Relu"]', ', b, "", h'),
    ],
)
def test_recurrent_layers(tmp_path, op, attributes, inputs):
    ways, size = 1 + ("bidi" in attributes), 3 * {"LSTM": 4, "GRU": 3, "RNN": 1}[op]
    shapes = {"w": (ways, size, 5), "r": (ways, size, 3), "b": (ways, 2 * size), "p": (ways, 9)}
    weights = {name: normal(*shape, seed=seed, scale=0.6) for seed, (name, shape) in enumerate(shapes.items())}
    feeds = [
        {"x": normal(4, 9, 5, seed=seed), "n": np.int32([4, 1, 2, 3, 4, 4, 2, 1, 3])[::order]}
        | {"h": normal(ways, 9, 3, seed=seed + 1), "c": normal(ways, 9, 3, seed=seed + 2)}
        for seed, order in ((5, 1), (8, -1))
    ]
    outputs = "y, last, cell" if op == "LSTM" else "y, last"
    node = f"{outputs} = {op}<hidden_size = 3{attributes}>(x, w, r{inputs})"
    assert_plain_and_equal(saved(tmp_path, node, outputs, feeds[0], **weights), *feeds)


def attention_feed(length, seed):
    draw = np.random.default_rng(seed)
    shapes = {"x": (2, length, 8), "kv": (2, length + 1, 8), "half": (2, length, 4), "q4": (2, 2, length, 4)}
    shapes |= {"pk": (2, 2, 3, 4), "pv": (2, 2, 3, 4), "past": (2, 2, 2, 3, 4), "extra": (1, 2, length, length)}
    feed = {name: draw.standard_normal(shape).astype(np.float32) for name, shape in shapes.items()}
    lengths = np.int32([length, length - 1 - seed])
    flags = np.int32(np.arange(length) < lengths[:, None])
    pairs = np.tril(np.ones((length, length), bool), -seed)  # with seed 1, the first query sees nothing
    feed |= {"lengths": lengths, "limits": np.int32([*lengths, 0, seed]), "flags": flags, "pairs": pairs}
    feed |= {"cube": np.int32([pairs.T, ~pairs]), "added": np.where(pairs, feed["extra"], -np.inf)}
    return feed | {"ids": draw.integers(0, 8, (2, length), np.int32)}


FUSED = {
    "y = Attention(q4, q4, q4, pairs)": "y",
    "y = Attention<is_causal = 1, scale = 0.3>(q4, q4, q4, added)": "y",
    "y = Attention<q_num_heads = 2, kv_num_heads = 1, softcap = 1.5>(x, half, half)": "y",
    "y = Attention<q_num_heads = 2, kv_num_heads = 2, is_causal = 1>(x, kv, kv)": "y",
    'y, k, v = Attention<is_causal = 1>(q4, q4, q4, "", pk, pv)': "y, k, v",
    "y = com.microsoft.Attention<num_heads = 2>(x, w, b, lengths)": "y",
    "y = com.microsoft.Attention<num_heads = 2, unidirectional = 1>(x, w, b, flags)": "y",
    "y = com.microsoft.Attention<num_heads = 2, qkv_hidden_sizes = [6, 6, 12]>(x, w, b, limits)": "y",
    'y = com.microsoft.Attention<num_heads = 2, mask_filter_value = -9.0>(x, w, b, cube, "", extra)': "y",
    'y, p = com.microsoft.Attention<num_heads = 2, unidirectional = 1>(x, w, b, "", past)': "y, p",
    "y = com.microsoft.MultiHeadAttention<num_heads = 2>(x, x, x, b, flags, extra)": "y",
    "y = com.microsoft.MultiHeadAttention<num_heads = 2>(x, pk, pv)": "y",
    'y, k, v = com.microsoft.MultiHeadAttention<num_heads=2, unidirectional=1>(x,x,x,b,"","",pk,pv)': "y, k, v",
    'y, "", "", s = com.microsoft.SkipLayerNormalization<epsilon = 0.1>(x, x, g, o, g)': "y, s",
    "y = com.microsoft.SkipSimplifiedLayerNormalization<epsilon = 0.1>(x, x, g, o)": "y",
    "y, n = com.microsoft.EmbedLayerNormalization(ids, flags, table, table, table, g, o, flags)": "y, n",
    "a = com.microsoft.BiasGelu(x, g) f = com.microsoft.FastGelu(a, o) y = com.microsoft.QuickGelu(f)": "y",
    "y = com.microsoft.FusedMatMul<transB = 1, alpha = 0.5>(x, kv)": "y",
    'y = com.microsoft.FusedConv<activation="Clip", activation_params=[0.0, 0.6], strides=[2, 1]>(q4, kernel)': "y",
}


@pytest.mark.parametrize("nodes", FUSED)
def test_attention_and_its_companions_at_any_length(tmp_path, nodes):
    shapes = {"w": (8, 24), "b": (24,), "g": (8,), "o": (8,), "table": (8, 8), "kernel": (3, 2, 1, 1)}
    weights = {name: normal(*shape, seed=seed, scale=0.5) for seed, (name, shape) in enumerate(shapes.items())}
    feeds = attention_feed(4, 0), attention_feed(6, 1)
    opset = 17 if "microsoft" in nodes else 23
    assert_plain_and_equal(saved(tmp_path, nodes, FUSED[nodes], feeds[0], opset, **weights), *feeds)


STEP = "b (int64 i, bool c, float[3, 4] h) => (bool d, float[3, 4] n, float[3, 4] row)"
BRANCHES = (
    "then_branch = t () => (float[?, 4] a) { a = MatMul(x, w) }, else_branch = e () => (float[?, 4] a) { a = Neg(x) }"
)
BY_SHAPE = f"s = Shape(x) r = Gather(s, zero) c = Equal(r, three) [choice] y = If(c)<{BRANCHES}>"
BY_VALUE = f"m = ReduceMean<keepdims = 0>(x) c = Greater(m, level) [choice] y = If(c)<{BRANCHES}>"
NUMBERS = {"w": normal(4, 4, scale=0.5), "zero": 0, "three": 3, "yes": True, "level": 0.0}


@pytest.mark.parametrize(
    ("nodes", "outputs"),
    [
        (BY_SHAPE, "y"),
        (BY_VALUE, "y"),
        (f'y, z = Loop("", yes, x)<body = {STEP} {{ n = MatMul(h, w) row = Relu(n) d = Less(i, three) }}>', "y, z"),
        (
            f"""y, z = Loop(three, yes, x)<body = {STEP} {{ d = Identity(c) e = Equal(i, zero) row = Identity(h)
            n = If(e)<then_branch = t () => (float[3, 4] a) {{ a = Tanh(h) }},
                      else_branch = f () => (float[3, 4] a) {{ a = MatMul(h, w) }}> }}>""",
            "y, z",
        ),
        (
            """start = Gather(x, zero) y, z = Scan(start, x)<num_scan_inputs = 1, scan_input_directions = [1],
            scan_output_axes = [1], body = b (float[4] h, float[4] v) => (float[4] n, float[4] o)
            { p = MatMul(h, w) n = Add(p, v) o = Tanh(n) }>""",
            "y, z",
        ),
    ],
    ids=["If by shape", "If by value", "Loop that counts", "If in a Loop", "Scan"],
)
def test_control_flow(tmp_path, nodes, outputs):
    feeds = [{"x": normal(3, 4, seed=seed) + shift} for seed, shift in ((1, 1), (2, -1))]
    assert_plain_and_equal(saved(tmp_path, nodes, outputs, feeds[0], **NUMBERS), *feeds)


def test_a_branch_is_inlined_only_if_all_samples_take_it(tmp_path):
    short, long = ({"x": normal(rows, 4)} for rows in (3, 5))
    path = saved(tmp_path, BY_SHAPE, "y", short, **NUMBERS)
    assert [node.op for node in expanded(path, short, target="tidl").graph.nodes] == ["MatMul"]
    both = expanded(path, short, long, target="tidl")
    assert both.graph.nodes[-1].op == "If" and "not the same for all samples" in both.notes[0]
    selected = OrtSession(expanded(path, short, long).graph)
    np.testing.assert_array_equal(selected.run(long)["y"], -long["x"])


@pytest.mark.parametrize("dtype", [np.int64, np.float32])
def test_a_fixed_input_decides_a_branch_and_no_other_value_is_taken(tmp_path, dtype):
    feed = {"x": normal(3, 4), "rate": np.array(3, dtype)}
    model = expanded(
        saved(tmp_path, f"r = Cast<to = 7>(rate) c = Equal(r, three) y = If(c)<{BRANCHES}>", "y", feed, **NUMBERS), feed
    )
    assert [node.op for node in model.graph.nodes] == ["MatMul"] and "rate = 3" in model.notes[0]
    with pytest.raises(InputError, match=r"'rate' is 3.* in all"):
        model.prepare({**feed, "rate": np.array(4)})


def test_a_loop_that_the_data_stops_stays_in_float_and_is_objected_to(tmp_path):
    body = "{ n = MatMul(h, w) row = Relu(n) m = ReduceMax<keepdims = 0>(n) d = Greater(m, level) }"
    path = save_model(
        tmp_path, f"g (float[3, 4] x) => (y) {{ [again] y, z = Loop(three, yes, x)<body = {STEP} {body}> }}", **NUMBERS
    )
    config = config_for(path, {"x": normal(8, 3, 4)}, signoff={"rules": [{"outputs": "*", "min_sqnr_db": 1}]})
    run = quantscope.evaluate(config).runs["int8"]
    assert [node.op for node in run.float_nodes] == ["Loop"] and "the data decides when it stops" in run.notes[0]
    assert "left_in_float" in [objection.kind for objection in run.objections]


def integrator(folder, steps):
    """h' = relu(0.02 x + 0.99 h)."""
    node = '[memory] all, y = RNN<hidden_size = 1, activations = ["Relu"]>(x, w, r)'
    text = f"g (float[{steps}, 1, 1] x) => (y) {{ {node} }}"
    return save_model(folder, text, w=[[[0.02]]], r=[[[0.99]]])


def test_a_recurrent_state_is_rounded_at_each_step_on_one_grid(tmp_path):
    x = np.abs(normal(8, 12, 1, 1))
    run = run_scheme(integrator(tmp_path, 12), {"x": x})
    rows = rows_of(run)
    assert not run.float_nodes and run.int8_mac_share == 1
    assert len({rows[f"memory/step{step}/hidden"].scale for step in range(12)}) == 1

    def rounded(values, row):
        return np.clip(np.rint(values / row.scale) + row.zero_point, -128, 127) * row.scale - row.zero_point * row.scale

    projected = rounded(0.02 * rounded(x, rows["x"]), rows["memory/projected"])
    exact, h = 0.02 * x[:, 0], rounded(projected[:, 0], rows["memory/step0/hidden"])
    for step in range(1, 12):
        exact = 0.02 * x[:, step] + 0.99 * exact
        h = rounded(projected[:, step] + rounded(0.99 * h, rows["memory/step1/recurrent"]), rows["memory/step1/hidden"])
    assert run.outputs[0].sqnr_db == pytest.approx(sqnr(exact, h), abs=0.5)


@pytest.mark.parametrize("rule", [{"op": "RNN"}, {"match": "memory"}])
def test_a_rule_on_the_operator_reaches_all_its_parts(tmp_path, rule):
    run = run_scheme(integrator(tmp_path, 3), {"x": normal(4, 3, 1, 1)}, layers=[{**rule, "precision": "fp32"}])
    assert {row.precision for row in run.layers if row.op != "Input"} == {"fp32"}


def test_what_a_target_runs_in_float_stays_whole(tmp_path):
    feed = {"x": normal(3, 1, 1)}
    assert [node.op for node in expanded(integrator(tmp_path, 3), feed, target="tidl").graph.nodes] == ["RNN"]


@pytest.mark.parametrize("lengths", ["", ', "", n'])
def test_shorter_sequences_are_padded_and_a_longer_one_is_not_cut(tmp_path, lengths):
    feeds = [{"x": normal(steps, 2, 5, seed=steps), "n": np.int32([steps, 2])} for steps in (3, 5, 2, 6)]
    node = f'y, h, c = LSTM<hidden_size = 3, direction = "bidirectional">(x, w, r{lengths})'
    path = saved(tmp_path, node, "y, h, c", feeds[0], w=normal(2, 12, 5), r=normal(2, 12, 3))
    session = assert_plain_and_equal(path, *feeds[:3], shown=3)
    with pytest.raises(EngineError):
        session.run(feeds[3])
