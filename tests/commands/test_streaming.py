"""`model.state`: every command sees the error that builds up when a run feeds back its own state."""

import tracemalloc

import numpy as np
import pytest
from rich.console import Console
from tiny import config_for, normal, rows_of, save_model, sqnr

import quantscope
from quantscope.core import InputError
from quantscope.model import load_model
from quantscope.model.state import guess_state
from quantscope.report.terminal import print_summary

LEAKY = """g (float[1, 4] x, float[1, 4] h) => (float[1, 4] y, float[1, 4] h_out) {
    [write] new = Mul(x, gain) [keep] old = Mul(h, leak) [sum] h_out = Add(old, new) [head] y = Neg(h_out) }"""
GAIN, LEAK = 0.004, 0.998


def sequences(count=2, steps=120):
    return normal(count, steps, 4, scale=0.3) + np.float32([1, -1, 0.1, 0.05])


def streaming(folder, x, text=LEAKY, state=None, label=None, **keys):
    path = save_model(folder, text, gain=GAIN, leak=LEAK)
    config = config_for(path, {"x": x} | ({} if label is None else {"label": label}), **keys)
    return config | {"model": {"path": str(path), "state": state or {"h": "h_out"}}}


def played(x, rows=None):
    """The outputs by hand, rounded to the encodings of `rows`."""

    def held(values, name):
        if not rows or name not in rows:
            return values
        scale, zero = rows[name].scale, rows[name].zero_point
        return (np.clip(np.rint(values / scale) + zero, -128, 127) - zero) * scale

    h, outputs = np.zeros_like(x[:, 0]), []
    for step in range(x.shape[1]):
        h = held(held(held(h, "h") * LEAK, "keep") + held(held(x[:, step], "x") * GAIN, "write"), "sum")
        outputs.append(held(-h, "head"))
    return np.stack(outputs, axis=1)


@pytest.mark.parametrize("engine", ["onnxruntime", "tvm"])
def test_each_run_feeds_back_its_own_state(tmp_path, engine):
    x = sequences(steps=300)
    report = quantscope.evaluate(streaming(tmp_path, x, engine=engine), output=tmp_path / "out")
    run, exact = report.runs["int8"], played(x)
    rows, y = rows_of(run), run.outputs[0]
    rounded = played(x, rows)
    # Calibration has seen the state that builds up, not only zeros.
    assert rows["h"].scale == pytest.approx(np.ptp(exact[:, :-1]) / 255, rel=1e-4)
    assert y.sqnr_db == pytest.approx(sqnr(exact, rounded), abs=0.3) and y.sqnr_db < 15
    assert rows["head"].sqnr_db == pytest.approx(y.sqnr_db) and rows["sum"].local_sqnr_db > 35
    assert (y.samples, y.worst_channel_axis) == (2, 1)
    assert y.worst_sample_sqnr_db == pytest.approx(min(map(sqnr, exact, rounded)), abs=0.3)

    spans = run.along_time[0].spans
    assert [(span.first_step, span.last_step) for span in spans][-2:] == [(182, 255), (256, 300)]
    assert spans[-1].sqnr_db == pytest.approx(sqnr(exact[:, 255:], rounded[:, 255:]), abs=0.3)
    console = Console(record=True, width=200)
    print_summary(report, None, console)
    assert f"{spans[-1].sqnr_db:.1f} dB over steps 256-300" in console.export_text()
    assert "Error along time" in (tmp_path / "out/report.html").read_text()


def test_a_findings_fix_is_measured_with_the_state_fed_back(tmp_path):
    config = streaming(tmp_path, sequences(steps=300))
    found = next(one for one in quantscope.evaluate(config).runs["int8"].findings if one.kind == "coarse_state")
    config["schemes"]["int8"] |= found.fix
    assert found.severity == "error" and quantscope.evaluate(config).runs["int8"].outputs[0].sqnr_db > 30


def test_sensitivity_feeds_each_layers_error_back(tmp_path):
    x = sequences()
    config = streaming(tmp_path, x)
    rows = rows_of(quantscope.evaluate(config).runs["int8"])
    ranked = {layer.name: layer.sqnr_db for layer in quantscope.sensitivity(config, exhaustive=True).layers}
    for name in ("h", "sum"):
        assert ranked[name] == pytest.approx(sqnr(played(x), played(x, {name: rows[name]})), abs=0.2)
    assert ranked["head"] > ranked["sum"] + 15


def test_tuning_reaches_its_goal_over_whole_sequences(tmp_path):
    config = streaming(tmp_path, sequences(4, 60), tune={"min_sqnr_db": 36})
    tuning = quantscope.tune(config)
    assert tuning.met and tuning.curve[0].figures.sqnr_db < 30
    config["schemes"]["int8"] = tuning.tuned_scheme
    assert quantscope.evaluate(config).runs["int8"].outputs[0].sqnr_db > 35


def test_an_export_is_checked_on_steps_with_the_built_up_error(tmp_path):
    config = streaming(tmp_path, sequences(steps=300))
    check = quantscope.export(config, to="qdq", output=tmp_path / "out").check
    assert check.simulated_sqnr_db == pytest.approx(quantscope.evaluate(config).runs["int8"].outputs[0].sqnr_db, abs=2)
    assert check.plain_sqnr_db == pytest.approx(check.simulated_sqnr_db, abs=0.5)


def test_metrics_and_hooks_get_all_steps(tmp_path):
    x = sequences(steps=270)
    (tmp_path / "hook.py").write_text(
        "def all_steps(outputs, sample):\n"
        "    assert outputs['y'].shape == (sample.steps, 1, 4) and outputs['h_out'].shape == (1, 1, 4)\n"
        "    assert (outputs['y'][-1] * outputs['h_out'][-1] <= 0).all()\n"
        "    return outputs['y']\n"
    )
    keys = {"metrics": ["mae"], "postprocess": f"{tmp_path}/hook.py:all_steps", "schemes": {"s": {"precision": "fp32"}}}
    report = quantscope.evaluate(streaming(tmp_path, x, label=played(x) + 0.25, **keys))
    assert report.runs["s"].metrics["mae"].value == pytest.approx(0.25, abs=1e-4)


def test_one_label_a_sequence_is_held_against_the_last_step(tmp_path):
    x = np.zeros((4, 9, 4), np.float32)
    x[:, 0, 0], x[np.arange(4), -1, [1, 2, 3, 1]] = -1, -5  # class 0 leads until the last step
    config = streaming(
        tmp_path, x, LEAKY.replace("y, float[1, 4] h_out", "h_out, float[1, 4] y"), label=[1, 2, 3, 0], metrics=["top1"]
    )
    assert quantscope.evaluate(config).baseline.metrics["top1"] == 0.75


def test_layers_are_not_held_for_a_whole_sequence(tmp_path):
    text = LEAKY.replace("[head] y = Neg(h_out)", "wide = Tile(h_out, times) y = ReduceMax(wide)")
    path = save_model(
        tmp_path, text.replace("float[1, 4] y", "y"), file="wide.onnx", gain=GAIN, leak=LEAK, times=[1, 2**13]
    )
    peaks = []
    for steps in (40, 200):
        config = streaming(tmp_path, sequences(1, steps), schemes={"s": {"precision": "int16"}})
        config["model"]["path"] = str(path)
        tracemalloc.start()
        quantscope.evaluate(config)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < peaks[0] + 2**21  # the further steps of `wide` would take 20 MB


GROWING = "g (float[1, 4] x, float[T, 4] h) => (y, h_out) { h_out = Concat<axis = 0>(h, x) y = Neg(x) }"


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"state": {"hh": "h_out"}}, "no input 'hh'. Did you mean 'h'"),
        ({"state": {"h": "h_next"}}, "no output 'h_next'. Did you mean 'h_out'"),
        ({"state": {"h_out": "h"}}, "Write the input first: {h: h_out}"),
        ({"state": {"h": "h_out", "x": "y"}}, "none is left for the data"),
        (
            {"text": LEAKY.replace("Neg", "ReduceMax").replace("float[1, 4] y", "y"), "state": {"h": "y"}},
            r"shapes differ, \[1, 1\] and \[1, 4\]",
        ),
        ({"text": GROWING}, "changes its size at each step"),
        ({"x": normal(5, 4)}, "a sample is a whole sequence"),
        ({"x": normal(5, 1, 4)}, "has one step"),
        ({"save_traces": True}, "`save_traces` cannot be used with `model.state`"),
    ],
)
def test_a_wrong_state_is_refused(tmp_path, keys, message):
    with pytest.raises(InputError, match=message):
        quantscope.evaluate(streaming(tmp_path, **{"x": sequences(2, 3), **keys}))


def test_a_stateful_model_without_state_is_warned_of(tmp_path):
    config = config_for(save_model(tmp_path, LEAKY, gain=GAIN, leak=LEAK), {"x": normal(4, 4), "h": normal(4, 4)})
    assert any("model.state: {h: h_out}" in warning for warning in quantscope.evaluate(config).warnings)
    config["model"] = {"path": config["model"], "state": {}}
    assert not any("stateful" in warning for warning in quantscope.evaluate(config).warnings)
    with pytest.raises(InputError, match=r"input 'h'.*set `model.state: {h: h_out}`"):
        quantscope.evaluate(config_for(tmp_path / "model.onnx", {"x": sequences()}))


@pytest.mark.parametrize(
    ("inputs", "outputs", "expected"),
    [
        ("x h0 c0", "y cn hn", {"h0": "hn", "c0": "cn"}),
        ("state input", "stateN output", {"state": "stateN"}),
        ("src r1i r2i", "pha r2o r1o", {"r1i": "r1o", "r2i": "r2o"}),
        ("input_1 input_2", "Identity Identity_1", {"input_2": "Identity_1"}),
        ("left right", "disparity", {}),
        ("image mask", "output", {}),
    ],
)
def test_guessing_the_state(tmp_path, inputs, outputs, expected):
    declared = ", ".join(f"float[N, 4] {name}" for name in inputs.split())
    nodes = " ".join(f"{name} = Sum({', '.join(inputs.split())})" for name in outputs.split())
    path = save_model(tmp_path, f"g ({declared}) => ({', '.join(outputs.split())}) {{ {nodes} }}")
    assert guess_state(load_model(path)) == expected
