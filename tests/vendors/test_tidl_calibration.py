"""TIDL's passes over the quantized network, its prototxt as input, and its symmetric tensors."""

import json

import numpy as np
import pytest
from tiny import config_for, normal, save_model, small_cnn

import quantscope
from quantscope import InputError
from quantscope.commands.experiment import open_experiment
from quantscope.config.root import load_config

IMAGES = {"x": normal(8, 3, 8, 8)}
TYPE_4 = {"quantization_scale_type": 4}
PATH = "advanced_options:quant_params_proto_path"


def plan_of(model, scheme, arrays=IMAGES, target="tidl"):
    experiment = open_experiment(load_config(config_for(model, arrays, {"s": scheme}, target=target)))
    return experiment.plans(experiment.config.schemes)["s"]


@pytest.fixture
def copying(tmp_path):
    """A layer that copies its input, which is 1 in one frame and 3 in the next, once calibration has shuffled them."""
    text = "g (float[1, 1, 1, 1] x) => (float[1, 1, 1, 1] y) { [conv] c = Conv(x, w, b) y = Relu(c) }"
    return save_model(tmp_path, text, w=[[[[1.0]]]], b=[0.0]), {"x": np.float32([3, 1]).reshape(2, 1, 1, 1)}


@pytest.mark.parametrize(
    ("options", "top"),
    [
        ({}, 2),
        # The second frame is cut to 2, so the mean is 1.5, and it saturates.
        ({"calibration_iterations": 1}, 1.5 * 1.025),
        ({"calibration_iterations": 2}, (1 + 1.5 * 1.025) / 2 * 1.025),
        ({"calibration_iterations": 1, "calibration_frames": 1}, 1),
    ],
)
def test_each_pass_takes_the_mean_of_what_the_quantized_layer_gives(copying, options, top):
    model, arrays = copying
    plan = plan_of(model, {"tidl_options": TYPE_4 | {"bias_calibration": 0} | options}, arrays)
    assert plan.by_name["conv"].ranges["y"][1] == pytest.approx(top, abs=0.008)


def test_a_pass_takes_a_twentieth_of_the_mean_error_out(copying):
    model, arrays = copying
    plan = plan_of(model, {"tidl_options": TYPE_4 | {"calibration_iterations": 1}}, arrays)
    assert plan.by_name["conv"].float_bias == pytest.approx([(2 - 1.5) / 20], abs=4e-4)


def test_a_layer_that_a_rule_changes_keeps_the_float_pass(copying):
    model, arrays = copying
    rules = [{"match": "conv", "calibration": "minmax"}]
    plan = plan_of(model, {"tidl_options": TYPE_4 | {"calibration_iterations": 1}, "layers": rules}, arrays)
    assert plan.by_name["conv"].ranges["y"][1] == 3
    assert any("rules change conv" in note for note in plan.notes)


@pytest.mark.parametrize("count", [0, -1, "many", 2.5])
def test_a_number_of_passes_must_be_one(copying, count):
    with pytest.raises(InputError, match="Write a number from 1"):
        plan_of(copying[0], {"tidl_options": {"calibration_iterations": count}}, copying[1])


def exported(folder, scheme, target="tidl"):
    config = config_for(small_cnn(folder), IMAGES, {"s": scheme}, target=target)
    options, prototxt = quantscope.export(config, to="tidl", output=folder / "out").files
    return json.loads(options.read_text()) | {PATH: str(prototxt)}, prototxt


@pytest.mark.parametrize("target", ["tidl", "tidl-tda4vm"])
def test_exported_options_with_their_prototxt_give_the_scheme_again(tmp_path, target):
    rules = [{"match": "conv2", "precision": "int16"}, {"match": "conv1", "range": [0, 3]}]
    scheme = {"precision": "int8", "bias_correction": True, "layers": rules}
    options, _ = exported(tmp_path, scheme, target)
    options = {key: value for key, value in options.items() if "16bit" not in key}
    first = plan_of(tmp_path / "model.onnx", scheme, target=target)
    again = plan_of(tmp_path / "model.onnx", {"tidl_options": options}, {"x": IMAGES["x"] * 5}, target)
    assert again.encodings == first.encodings
    for name in ("conv1", "conv2", "fc"):
        np.testing.assert_array_equal(again.by_name[name].bias.codes, first.by_name[name].bias.codes)


def test_a_prototxt_as_encodings_keeps_the_multipliers_error(tmp_path):
    _, prototxt = exported(tmp_path, {"precision": "int16"})
    first, back = (plan_of(tmp_path / "model.onnx", one) for one in ({"precision": "int16"}, {"encodings": prototxt}))
    for name in ("conv1", "conv2", "fc"):
        ours, theirs = (plan.by_name[name].weight.as_operand() for plan in (first, back))
        np.testing.assert_allclose(theirs, ours, atol=2e-5)


def test_a_prototxt_that_lacks_a_layer_brings_calibration_back(tmp_path):
    options, prototxt = exported(tmp_path, {"precision": "int8", "layers": [{"match": "conv1", "range": [0, 30]}]})
    config = config_for(tmp_path / "model.onnx", IMAGES, {"s": {"tidl_options": options}}, target="tidl", cache=True)

    def run():
        return quantscope.evaluate(config).runs["s"]

    assert run().layers[1].scale == pytest.approx(30 / 255)
    prototxt.write_text(prototxt.read_text().replace('layer_name: "b"', 'layer_name: "other"'))
    assert (after := run()).layers[1].scale < 5 / 255 and any("no range for conv2" in note for note in after.notes)
    prototxt.write_text("something else")
    with pytest.raises(InputError, match="is no TIDL quantization prototxt"):
        run()
    prototxt.unlink()
    assert any("is empty or not there" in note for note in run().notes)


@pytest.mark.parametrize(
    ("reader", "is_symmetric"),
    [
        ("p = AveragePool<kernel_shape = [2, 2]>(a)", True),
        ("t = Transpose<perm = [0, 1, 3, 2]>(a) p = GlobalAveragePool(t)", True),
        ('p = Resize<mode = "linear">(a, , twice)', True),
        ('p = Resize<coordinate_transformation_mode = "asymmetric", nearest_mode = "floor">(a, , twice)', False),
        ("p = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(a)", False),
        ("p = MatMul(a, a)", True),
        ("p = Mul(a, a)", False),
    ],
)
def test_tensors_around_some_layers_have_no_zero_point(tmp_path, reader, is_symmetric):
    text = f"g (float[N, 3, 8, 8] x) => (float[N, C, H, W] y) {{ a = Conv(x, w, b) {reader} y = Conv(p, w, b) }}"
    constants = {"w": normal(3, 3, 1, 1, scale=0.3), "b": [1.0, 1.0, 0.0], "twice": [1.0, 1.0, 2.0, 2.0]}
    encodings = plan_of(save_model(tmp_path, text, **constants), {"precision": "int8"}).encodings
    assert (encodings["a"].zero_point == 0) == is_symmetric
    assert encodings["y"].zero_point == 0 and (encodings["p"].zero_point == 0 or not is_symmetric)


def test_a_softmax_has_256_steps_under_type_0(tmp_path):
    model = save_model(tmp_path, "g (float[N, 3, 8, 8] x) => (float[N, 3, 8, 8] y) { y = Softmax(x) }")
    assert plan_of(model, {"tidl_options": {"accuracy_level": 0}}).encodings["y"].scale == 1 / 256
