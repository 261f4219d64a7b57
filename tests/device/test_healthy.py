"""What real compilers do to a healthy device's dump, in small."""

import numpy as np
import pytest
from boards import CNN_TENSORS, IMAGES, blamed, cnn, judge, matches, numbered, run_board, save_inputs, weights_of
from tiny import normal, save_model

import quantscope


@pytest.fixture
def model(tmp_path):
    return cnn(tmp_path)


def is_cleared(run):
    return (run.findings, run.trace.cause) == ([], "quantization")


@pytest.mark.parametrize("names", [{"r2": "r4", "r4": "r2"}, {"r1": "conv3", "c": "t", "p": "relu2", "r2": "u"}])
def test_a_name_of_another_tensor_or_node_gives_way_to_the_values(model, names):
    run = judge(model, {names.get(name, name): held for name, held in run_board(model, IMAGES).items()})
    assert matches(run) == {names.get(name, name): name for name in CNN_TENSORS}
    assert is_cleared(run)


def test_rknn_s_suffixed_names_are_only_hints(model):
    dump = {name: np.multiply(*held) for name, held in run_board(model, IMAGES[:1]).items()}
    dump["r2_sw"], dump["r4_tp_rs"] = dump.pop("c"), dump.pop("r4").transpose(0, 3, 2, 1)
    dump["c_rs"] = dump.pop("r3")
    (folder := model.parent / "snapshot/runtime").mkdir(parents=True)
    for name, values in dump.items():
        np.savetxt(folder / f"{name}.txt", values.ravel(), "%.6f")
    run = quantscope.compare(model, folder.parent, inputs=save_inputs(model, IMAGES[:1])).runs["device"]
    assert (matches(run)["r2_sw"], matches(run)["c_rs"]) == ("c", "r3")
    assert [(one.name, one.reason) for one in run.trace.unmatched_tensors] == [("r4_tp_rs", "it repeats 'r4'")]
    assert is_cleared(run)


@pytest.mark.parametrize("bits", [None, 8])
@pytest.mark.parametrize("bias", [0.05, 3])
def test_a_product_whose_bias_the_next_kernel_adds_is_the_tensor_before_the_bias(tmp_path, bits, bias):
    text = "m (float[N, 32, 16] x) => (float[N, 32, 16] y) { p = MatMul(x, w)  s = Add(p, b)  y = Sin(s) }"
    model = save_model(tmp_path, text, w=normal(16, 16, scale=0.2), b=normal(16, seed=1, scale=bias))
    samples = normal(2, 32, 16, seed=2)
    run = judge(model, numbered(run_board(model, samples, ("p", "y"), bits)), samples)
    assert matches(run) == {"t0": "p", "t1": "y"}
    assert is_cleared(run)


@pytest.mark.parametrize(("gain", "faults"), [(1 / 4, []), (1, [("device_fault", "scale")])])
def test_a_factor_that_the_next_layer_applies_is_no_fault(tmp_path, gain, faults):
    text = "m (float[N, 32, 16] x) => (float[N, 32, 16] y) { h = Sin(x)  [scale] s = Mul(h, k)  y = MatMul(s, w) }"
    model, samples = save_model(tmp_path, text, w=normal(16, 16), k=1 / 4), normal(2, 32, 16, seed=2)
    values = [np.sin(samples), np.sin(samples), gain * np.sin(samples) @ normal(16, 16)]
    assert blamed(judge(model, {f"t{at}": (one, None) for at, one in enumerate(values)}, samples)) == faults


def test_a_copy_of_a_layer_s_input_is_not_taken_for_a_tensor_inside_it(tmp_path):
    text = "m (float[N, 32, 16] x) => (float[N, 32, 16] y) { h = Sin(x)  p = MatMul(h, w)  y = Add(p, b) }"
    weights, bias = np.eye(16, dtype=np.float32) + normal(16, 16, scale=0.01), normal(16, seed=1)
    model, samples = save_model(tmp_path, text, w=weights, b=bias), normal(2, 32, 16, seed=2)
    values = [np.sin(samples), np.sin(samples), np.sin(samples) @ weights + bias]
    run = judge(model, {f"t{at}": (one, None) for at, one in enumerate(values)}, samples)
    assert matches(run) == {"t0": "h", "t2": "y"}


def test_a_tensor_that_is_clipped_before_its_relu_is_a_copy(model):
    dump = run_board(model, IMAGES)
    run = judge(
        model, {"a": dump["r1"], "b": dump["r2"]} | {name: (np.multiply(*one), None) for name, one in dump.items()}
    )
    assert list(matches(run)) == list(CNN_TENSORS)
    assert is_cleared(run)


@pytest.mark.parametrize(("wrong", "faults"), [(0, []), (1, [("device_fault", "join")])])
def test_a_concat_may_read_its_inputs_before_they_saturate(tmp_path, wrong, faults):
    text = "m (float[N, 64] x) => (float[N, 128] y) { a = Neg(x)  b = Abs(x)  [join] y = Concat<axis = 1>(a, b) }"
    model, samples = save_model(tmp_path, text), normal(2, 64, scale=0.3).clip(-1, 1)
    samples[0, 5] = -2.5
    joined = np.concatenate([-samples, np.abs(samples)], 1)
    joined[0, 9] += wrong
    held = {"a": (-samples, 0.01), "b": (np.abs(samples), 0.02), "y": (joined, 0.02)}
    dump = {
        name: (np.rint(values / step).clip(-128, 127).astype(np.int8), step) for name, (values, step) in held.items()
    }
    assert blamed(judge(model, dump, samples)) == faults


def retrained(model, share):
    return {
        name: values + normal(*values.shape, seed=50, scale=0.15 * share) for name, values in weights_of(model).items()
    }


@pytest.mark.parametrize(("bits", "share", "rename"), [(8, 0.2, numbered), (8, 3, dict), (None, 0.02, dict)])
def test_other_weights_are_the_model_s_doing(model, bits, share, rename):
    run = judge(model, rename(run_board(model, IMAGES, bits=bits, weights=retrained(model, share))))
    assert (run.trace.cause, [finding.kind for finding in run.findings]) == ("model", ["model_mismatch"])


def test_other_weights_do_not_hide_a_faulty_kernel(model):
    faults = {"c": lambda values: values + normal(*values.shape, scale=0.3)}
    run = judge(model, run_board(model, IMAGES, weights=retrained(model, 0.2), faults=faults))
    assert (run.trace.cause, blamed(run)[1:]) == ("device", [("device_fault", "conv3")])


def test_whole_pixels_do_not_make_a_float_device_a_quantized_one(model):
    pixels, faults = np.rint(IMAGES * 20), {"r1": lambda values: values * (1 + normal(*values.shape, scale=0.015))}
    run = judge(model, {"x": (pixels, None)} | run_board(model, pixels, bits=None, faults=faults), pixels)
    assert blamed(run) == [("device_fault", "conv1")]


@pytest.mark.parametrize(("error", "found"), [(1e-7, []), (1e-3, [("device_fault", "again")])])
def test_mean_of_centred_values_is_judged_by_the_size_of_its_terms(tmp_path, error, found):
    text = """g (float[N, 40, 32] x) => (float[N, 40, 32] y) {
        [mean] m = ReduceMean<axes = [2]>(x) [centre] c = Sub(x, m)
        [again] z = ReduceMean<axes = [2]>(c) [out] y = Sub(c, z) }"""
    model, samples = save_model(tmp_path, text), normal(2, 40, 32)
    faults = {"z": lambda values: values + normal(*values.shape, scale=error)}
    run = judge(model, run_board(model, samples, ("m", "c", "z", "y"), bits=None, faults=faults), samples)
    assert (blamed(run), run.trace.cause) == (found, "device" if found else "quantization")


def test_tensor_held_under_the_name_of_its_transpose_takes_no_other_entry(tmp_path):
    text = """g (float[N, 3, 12, 12] x) => (float[N, 12, 12, 3] y) {
        [double] a = Add(x, x) [elu] e = Elu(a) [move] y = Transpose<perm = [0, 2, 3, 1]>(e) }"""
    model = save_model(tmp_path, text)
    dump = run_board(model, IMAGES, ("a", "y"), bits=None)
    dump["helper"] = np.maximum(dump["a"][0], 0), None
    run = judge(model, dump)
    assert (blamed(run), matches(run)) == ([], {"a": "a", "y": "y"})
