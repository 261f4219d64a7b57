"""GPTQ against the paper's own recurrence, with Hessians that plain onnxruntime measures."""

import numpy as np
import pytest
from rounding import as_in_the_paper, correlated, one_layer, plan_of
from tiny import config_for, network_of, normal, reference_outputs, rows_of, run_scheme, save_model, small_cnn, sqnr

import quantscope
from quantscope.core import InputError, Sample
from quantscope.model import operators
from quantscope.quant import hessians

# A node, the shape of a sample, and that of the weights.
FORMS = {
    "conv": ("Conv<pads = [1, 0, 1, 2], strides = [2, 1], dilations = [1, 2]>", (1, 3, 7, 7), (4, 3, 3, 2)),
    "grouped": ("Conv<group = 2>", (2, 4, 9), (6, 2, 3)),
    "depthwise": ("Conv<group = 3, pads = [1, 1, 1, 1]>", (1, 3, 5, 5), (6, 1, 3, 3)),
    "transposed": ("ConvTranspose<group = 2, strides = [2, 2]>", (1, 4, 4, 4), (4, 3, 3, 3)),
    "matmul": ("MatMul", (1, 5, 12), (12, 7)),
    "gemm": ("Gemm<transA = 1, transB = 1>", (12, 3), (7, 12)),
}


@pytest.mark.parametrize("form", FORMS)
def test_the_hessian_gives_the_power_of_the_output(tmp_path, form):
    node, shape, kernel = FORMS[form]
    weights, inputs = normal(*kernel), correlated(5, shape)
    network = network_of(path := one_layer(tmp_path, node, shape, weights), x=inputs[0])
    (node,) = network.graph.nodes
    upper = hessians.Hessians(network, [Sample({"x": one}) for one in inputs], {}, None).of(node).sums
    rows = operators.grouped(node, weights).reshape(len(upper), -1, upper.shape[1])
    power = np.einsum("goi,gij,goj->", rows, np.triu(upper) + np.triu(upper, 1).mT, rows)
    assert power == pytest.approx(sum((reference_outputs(path, {"x": one})[0] ** 2).sum() for one in inputs), 1e-4)


@pytest.mark.parametrize("form", FORMS)
def test_it_beats_nearest_rounding_on_other_samples(tmp_path, form):
    node, shape, kernel = FORMS[form]
    weights, inputs = normal(*kernel), correlated(40, shape)
    path, errors = one_layer(tmp_path, node, shape, weights), {}
    for rounding in ("nearest", "gptq"):
        held = plan_of(path, inputs[:32], weight_rounding=rounding).by_name["layer"].weight
        difference = one_layer(tmp_path, node, shape, held.as_operand() - weights, "error.onnx")
        errors[rounding] = sum((reference_outputs(difference, {"x": one})[0] ** 2).sum() for one in inputs[32:])
    assert errors["gptq"] < 0.9 * errors["nearest"]


def test_its_codes_are_the_papers_for_any_thread_count(tmp_path, monkeypatch):
    weights, inputs = normal(400, 3), correlated(9, (150, 400))
    path, plans = one_layer(tmp_path, "MatMul", (150, 400), weights), []
    for threads in "13":
        monkeypatch.setenv("QUANTSCOPE_THREADS", threads)
        plans.append(plan_of(path, inputs))
    assert plans[0].hash == plans[1].hash
    held = plans[0].by_name["layer"].weight
    np.testing.assert_array_equal(held.codes, as_in_the_paper(weights, inputs.reshape(-1, 400), held.encoding.scale))


def test_a_long_sum_is_rounded_in_parts(tmp_path, monkeypatch):
    monkeypatch.setattr(hessians, "_LONGEST_SUM", 5)
    weights, inputs = normal(12, 3), correlated(9, (4, 12))
    held = plan_of(one_layer(tmp_path, "MatMul", (4, 12), weights), inputs).by_name["layer"].weight
    parts = zip(np.split(weights, 3), np.split(inputs.reshape(-1, 12), 3, axis=1), strict=True)
    np.testing.assert_array_equal(held.codes, np.vstack([as_in_the_paper(*one, held.encoding.scale) for one in parts]))


def test_a_rule_sets_it_for_its_layers_however_many_passes_there_are(tmp_path, monkeypatch):
    path, inputs = small_cnn(tmp_path), correlated(6, (1, 3, 8, 8))
    everywhere, nowhere = plan_of(path, inputs), plan_of(path, inputs, weight_rounding="nearest")
    monkeypatch.setattr(hessians, "_PASS_VALUES", 1)
    ruled = plan_of(path, inputs, layers=[{"match": "conv2", "weight_rounding": "nearest"}])
    for name, like, unlike in (
        ("conv1", everywhere, nowhere),
        ("conv2", nowhere, everywhere),
        ("fc", everywhere, nowhere),
    ):
        codes = ruled.by_name[name].weight.codes
        assert np.array_equal(codes, like.by_name[name].weight.codes)
        assert not np.array_equal(codes, unlike.by_name[name].weight.codes)


def test_an_input_of_zeros_gives_the_nearest_codes_and_a_huge_one_is_refused(tmp_path):
    weights, inputs = normal(6, 3), np.zeros((2, 1, 6), np.float32)
    path = one_layer(tmp_path, "MatMul", (1, 6), weights)
    held = plan_of(path, inputs).by_name["layer"].weight
    np.testing.assert_array_equal(held.codes, np.rint(weights / held.encoding.scale))
    with pytest.raises(InputError, match=r"'layer'.*overflow"):
        plan_of(path, inputs + np.float32(1e25))


def test_a_note_names_the_layers_that_it_cannot_take(tmp_path):
    text = "m (float[4, 4] x) => (float[4, 4] y) { [left] a = MatMul(v, x) [right] y = MatMul(a, w) }"
    model, data = save_model(tmp_path, text, v=normal(4, 4), w=normal(4, 4, seed=1)), {"x": normal(8, 4, 4)}
    assert any("left were rounded to nearest" in one for one in run_scheme(model, data, weight_rounding="gptq").notes)
    assert any(
        "changed nothing" in one for one in run_scheme(model, data, precision="amp", weight_rounding="gptq").notes
    )


def test_layers_that_share_weights_pool_their_inputs(tmp_path):
    text = "m (float[4, 12] x) => (float[4, 12] y) { [one] h = MatMul(x, w) [two] y = MatMul(h, w) }"
    weights, inputs = normal(12, 12, scale=0.3), correlated(9, (4, 12))
    plan = plan_of(save_model(tmp_path, text, w=weights), inputs)
    vectors = np.vstack([inputs, inputs @ weights]).reshape(-1, 12)
    for held in (plan.by_name[name].weight for name in ("one", "two")):
        np.testing.assert_array_equal(held.codes, as_in_the_paper(weights, vectors, held.encoding.scale))


def test_it_weighs_the_state_that_builds_up(tmp_path):
    text = "m (float[1, 12] x, float[1, 12] h) => (y, next) { [sum] next = Add(x, h) [fc] y = MatMul(h, w) }"
    weights, steps = normal(12, 3), correlated(2 * 20, (12,)).reshape(2, 20, 12)
    config = config_for(save_model(tmp_path, text, w=weights), {"x": steps})
    config["model"] = {"path": config["model"], "state": {"h": "next"}}
    config["schemes"]["int8"]["weight_rounding"] = "gptq"
    states, scales = (np.cumsum(steps, axis=1) - steps).reshape(-1, 12), np.abs(weights).max(axis=0) / 127
    expected = sqnr(weights, as_in_the_paper(weights, states, scales) * scales)
    assert rows_of(quantscope.evaluate(config).runs["int8"])["fc"].weight_sqnr_db == pytest.approx(expected, abs=0.01)
