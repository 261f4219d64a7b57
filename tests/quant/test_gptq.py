"""GPTQ against the paper's own recurrence, with Hessians that plain onnxruntime measures."""

import numpy as np
import pytest
from tiny import network_of, normal, reference_outputs, run_scheme, save_model, small_cnn

from quantscope.config.scheme import Scheme
from quantscope.core import InputError, Sample
from quantscope.model import operators
from quantscope.quant import hessians
from quantscope.quant.schemes import ResolvedScheme, SchemePlanner
from quantscope.quant.settings import resolve_settings
from quantscope.targets.profile import load_target

# A node, the shape of a sample, and that of the weights.
FORMS = {
    "conv": ("Conv<pads = [1, 0, 1, 2], strides = [2, 1], dilations = [1, 2]>", (1, 3, 7, 7), (4, 3, 3, 2)),
    "grouped": ("Conv<group = 2>", (2, 4, 9), (6, 2, 3)),
    "depthwise": ("Conv<group = 3, pads = [1, 1, 1, 1]>", (1, 3, 5, 5), (6, 1, 3, 3)),
    "transposed": ("ConvTranspose<group = 2, strides = [2, 2]>", (1, 4, 4, 4), (4, 3, 3, 3)),
    "matmul": ("MatMul", (1, 5, 12), (12, 7)),
    "gemm": ("Gemm<transA = 1, transB = 1>", (12, 3), (7, 12)),
}


def correlated(count, shape):
    return normal(count, *shape, seed=2) + 3 * normal(count, *[1] * len(shape), seed=3)


def one_layer(folder, node, shape, weights, file="model.onnx"):
    text = f"m (float{list(shape)} x) => (float[] y) {{ [layer] y = {node}(x, w) }}"
    return save_model(folder, text, file=file, w=weights)


def plan_of(path, inputs, **keys):
    network, target = network_of(path, x=inputs[0]), load_target("generic")
    scheme = Scheme(**{"precision": "int8", "weight_rounding": "gptq", **keys})
    resolved = ResolvedScheme(scheme, resolve_settings(scheme, network, target, "scheme"))
    return SchemePlanner(network, target, [Sample({"x": one}) for one in inputs]).plan(resolved)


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


def as_in_the_paper(weights, vectors, scales, last=127):
    """Frantar et al.'s update by the inverse Hessian, strongest input first. `weights` are [inputs, outputs]."""
    hessian = vectors.T.astype(np.float64) @ vectors
    diagonal = hessian.diagonal().copy()
    inverse = np.linalg.inv(hessian + np.diag(0.01 * diagonal.mean() + 0.3 * len(hessian) / len(vectors) * diagonal))
    weights, codes, scales = weights.astype(np.float64), np.zeros(weights.shape), np.broadcast_to(scales, weights.shape)
    for at in np.argsort(-diagonal):
        codes[at] = np.clip(np.rint(weights[at] / scales[at]), -last, last)
        weights -= np.outer(inverse[at] / inverse[at, at], weights[at] - codes[at] * scales[at])
        inverse -= np.outer(inverse[at], inverse[at]) / inverse[at, at]
    return codes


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
