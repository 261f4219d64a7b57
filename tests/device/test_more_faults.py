"""The property that adding a fault never improves the answer."""

import numpy as np
import pytest
from boards import IMAGES, blamed, cnn, judge, numbered, run_board, save_dump, save_inputs
from tiny import normal, save_model

import quantscope

LAYERS = {"r1": "conv1", "r2": "conv2", "c": "conv3", "r4": "conv4", "y": "fc"}


def noisy(share):
    return lambda values: values * (1 + normal(*values.shape, seed=values.size, scale=share))


def swapped(values):
    return values[:, [0, 1, 7, 3, 4, 5, 6, 2, 8, 9]]


def halved(values):
    return values / 2


@pytest.mark.parametrize(
    ("seed", "bits", "rename", "kinds"),
    [
        (0, None, dict, [noisy(0.02)]),
        (1, None, numbered, [noisy(0.02), swapped, halved]),
        (2, 8, numbered, [noisy(0.3), swapped, halved]),
        (3, 8, dict, [halved]),
    ],
)
def test_each_further_fault_is_blamed_with_all_before_it(tmp_path, seed, bits, rename, kinds):
    model, random, faults = cnn(tmp_path), np.random.default_rng(seed), {}
    for tensor in random.permutation(list(LAYERS)):
        faults[str(tensor)] = kinds[random.integers(len(kinds))]
        run = judge(model, rename(run_board(model, IMAGES, bits=bits, faults=faults)))
        assert run.trace.cause == "device"
        assert set(blamed(run)) == {("device_fault", LAYERS[name]) for name in faults}


def test_a_row_of_wrong_scales_does_not_pass_for_equalization(tmp_path):
    model, faults = cnn(tmp_path), {name: lambda values: 1.15 * values for name in ("r1", "r2", "c")}
    run = judge(model, run_board(model, IMAGES, bits=8, faults=faults))
    assert (blamed(run), run.trace.rescaled_layers) == ([("device_fault", LAYERS[name]) for name in faults], [])


def dense_chain(folder, offsets, target="generic", bare=False):
    """Four dense layers in QDQ form, and their codes by hand. `offsets` are added to a layer's codes, by its number."""
    random, scale = np.random.default_rng(0), 0.25
    constants = {"s": scale, "sw": 1 / 512, "zero": np.int8(0)}
    codes = random.integers(-60, 60, (2, 64, 16))
    samples, dump = (codes * scale).astype(np.float32), {"x": (codes.astype(np.int8), scale)}
    lines = ["q0 = QuantizeLinear(x, s, zero)  d0 = DequantizeLinear(q0, s, zero)"]
    for at in range(1, 5):
        constants[f"w{at}"] = random.integers(-127, 128, (16, 16)).astype(np.int8)
        lines.append(f"""v{at} = DequantizeLinear(w{at}, sw, zero)  [dense{at}] m{at} = MatMul(d{at - 1}, v{at})
            q{at} = QuantizeLinear(m{at}, s, zero)  d{at} = DequantizeLinear(q{at}, s, zero)""")
        codes = np.rint(codes @ constants[f"w{at}"].astype(np.int64) / 512).astype(np.int64) + offsets.get(at, 0)
        dump[f"m{at}"] = codes.astype(np.int8), scale
    shape = "float[N, 64, 16]"
    model = save_model(folder, f"m ({shape} x) => ({shape} d4) {{ {' '.join(lines)} }}", **constants)
    path = folder / "dump.npz"
    if bare:  # and unsigned, as some compilers have them
        np.savez(path, **{name: held.view(np.uint8) ^ 128 for name, (held, _) in numbered(dump).items()})
    trace = {"path": path if bare else save_dump(folder / "dump", dump), "inputs": save_inputs(model, samples)}
    config = {"model": model, "target": target, "engine": "onnxruntime", "schemes": {"own": {"encodings": "model"}}}
    return quantscope.evaluate(config | {"traces": {"board": trace | {"expect": "own"}}}).runs["board"]


def some_codes(steps):
    return steps * (np.random.default_rng(1).random((2, 64, 16)) < 0.04)


@pytest.mark.parametrize("count", [1, 3, 4])
@pytest.mark.parametrize(("target", "steps"), [("generic", 2), ("litert", 1)])
def test_deviant_layers_do_not_excuse_each_other(tmp_path, target, steps, count):
    run = dense_chain(tmp_path, dict.fromkeys(range(1, count + 1), some_codes(steps)), target)
    assert blamed(run) == [("device_fault", f"dense{at}") for at in range(1, count + 1)]


def test_one_step_on_a_target_that_is_not_bit_exact_is_a_figure(tmp_path):
    run = dense_chain(tmp_path, {2: some_codes(1)})
    assert (run.findings, run.trace.cause) == ([], "quantization")
    assert run.layers[2].mismatched_codes == some_codes(1).sum()
    assert any(f"({some_codes(1).sum()} of 10,240) differ" in note for note in run.notes)


def test_one_step_on_every_code_is_no_rounding(tmp_path):
    assert blamed(dense_chain(tmp_path, {2: 1})) == [("device_fault", "dense2")]


@pytest.mark.parametrize(("offsets", "faults"), [({}, []), ({3: some_codes(3)}, [("device_fault", "dense3")])])
def test_codes_without_scales_take_the_expected_scheme_s(tmp_path, offsets, faults):
    run = dense_chain(tmp_path, offsets, bare=True)
    assert (blamed(run), run.trace.coverage_pct) == (faults, 100)
    assert (run.layers[-1].scale, run.layers[-1].zero_point) == (0.25, 128)
