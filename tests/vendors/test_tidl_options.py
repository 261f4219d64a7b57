import numpy as np
import pytest
from tiny import config_for, network_of, normal, rows_of, small_cnn

import quantscope
from quantscope.config.scheme import Scheme
from quantscope.core.errors import InputError
from quantscope.targets.profile import ActivationRule, ActivationRules, load_target
from quantscope.vendors.tidl.options import apply_tidl_options

GENERIC = load_target("generic")
PASTED = """
compile_options = {
    "tidl_tools_path": os.environ["TIDL_TOOLS_PATH"],  # never run
    'tensor_bits': 16,
    "accuracy_level": 9,
    "advanced_options:bias_calibration": True,
    "advanced_options:activation_clipping": False,
    "advanced_options:per_channel_quantization": 1,
    "advanced_options:calibration_frames": 12,
    "advanced_options:weight_cliping": 0,
    "deny_list:layer_type": None,
}
"""


@pytest.fixture(scope="module")
def network(tmp_path_factory):
    return network_of(small_cnn(tmp_path_factory.mktemp("model")), x=normal(1, 3, 8, 8))


def applied(network, options, target=GENERIC, **keys):
    scheme = Scheme(tidl_options=options, **keys)
    return apply_tidl_options(scheme, scheme.tidl_options, network, target, "s")[:3]


def test_a_pasted_dict_gets_one_note_for_each_key(network):
    scheme, target, notes = applied(network, PASTED)
    assert (scheme.precision, scheme.bias_correction, scheme.calibration.method) == ("int16", True, "mean")
    assert scheme.weight_calibration.method == "median" and target.weights.per_channel is False
    said = {
        key: [note for note in notes if f"option {key}: " in note] for key in Scheme(tidl_options=PASTED).tidl_options
    }
    assert [len(found) for found in said.values()] == [1] * 9
    assert "does not document" in said["advanced_options:per_channel_quantization"][0]
    assert "no effect" in said["advanced_options:calibration_frames"][0]
    assert "nearest known one is weight_clipping" in said["advanced_options:weight_cliping"][0]


@pytest.mark.parametrize(("level", "method", "corrects"), [(0, "mean", False), (1, "trimmed_mean", True)])
def test_switches_count_at_level_nine_only(network, level, method, corrects):
    switches = {"bias_calibration": int(not corrects), "channel_wise_quantization": 1}
    scheme, target, notes = applied(network, {"accuracy_level": level, "advanced_options": switches})
    assert (scheme.calibration.method, scheme.bias_correction, target.weights.per_channel) == (method, corrects, False)
    assert sum("no effect unless accuracy_level is 9" in note for note in notes) == 2


@pytest.mark.parametrize(
    ("kind", "expected"), [(0, (True, False, False)), (1, (True, True, False)), (4, (False, False, True))]
)
def test_the_scale_type_sets_the_targets_rules(network, kind, expected):
    _, target, _ = applied(network, {"advanced_options:quantization_scale_type": kind})
    assert (target.activations.int8.symmetric, target.power_of_two_scales, target.weights.per_channel) == expected


def test_lists_become_rules_before_the_schemes_own(network):
    options = {
        "advanced_options:output_feature_16bit_names_list": "r, x_netFormat,",
        "advanced_options:params_16bit_names_list": ["y"],
        "deny_list:layer_type": "MaxPool, Relu, TopK",
        "deny_list:layer_name": "conv2,relu1",
    }
    scheme, _, notes = applied(network, options, bias_correction=False, layers=[{"match": "fc", "precision": "int8"}])
    assert [rule.model_dump(exclude_none=True) for rule in scheme.layers] == [
        {"match": "x", "calibration": {"method": "minmax"}},
        {"match": "conv1", "activations": "int16"},
        {"match": "x", "activations": "int16"},
        {"match": "fc", "weights": "int16"},
        {"op": "MaxPool", "precision": "fp32"},
        {"match": "conv2", "precision": "fp32"},
        {"match": "fc", "precision": "int8"},
    ]
    assert "no effect on Relu" in notes[2] and "TopK, which the model lacks" in notes[2]
    assert "no effect on relu1" in notes[3] and scheme.bias_correction is False and "bias_correction" in notes[-1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tensor_bits": 12}, "one of 8, 16, 32"),
        ("{'tensor_bits': bits}", "tensor_bits is 'bits'"),
        ({"quantization_scale_type": 3}, "encodings: model"),
        ({"quantization_scale_type": 4}, "target generic lacks"),
        ({"deny_list:layer_name": "conv_2"}, "Did you mean 'conv2'"),
    ],
)
def test_refusals(network, options, message):
    symmetric = GENERIC.model_copy(update={"activations": ActivationRules(int8=ActivationRule(symmetric=True))})
    with pytest.raises(InputError, match=message):
        applied(network, options, symmetric)


@pytest.mark.parametrize(
    "value", ["{'a': 1", "{**base}", "[1]", {}, "{'a': 1, 'a': 2}", {"a": 1, "advanced_options:a": 1}]
)
def test_what_is_no_single_dict_is_refused(value):
    with pytest.raises(ValueError, match=r"dict|twice|compile options"):
        Scheme(tidl_options=value)


def test_the_options_reach_the_run(tmp_path):
    options = {"advanced_options:quantization_scale_type": 1, "deny_list:layer_name": "fc"}
    config = config_for(small_cnn(tmp_path), {"x": normal(8, 3, 8, 8)}, {"ti": {"tidl_options": options}})
    rows = rows_of(quantscope.evaluate(config).runs["ti"])
    assert rows["fc"].precision == "fp32" and rows["conv1"].zero_point == rows["conv2"].zero_point == 0
    assert np.log2(rows["conv1"].scale).is_integer()
