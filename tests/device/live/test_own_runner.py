import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from tiny import normal, reference_outputs, save_model, small_cnn, sqnr

import quantscope
from quantscope import InputError, Tensor
from quantscope.config.devices import DeviceSource
from quantscope.core import Sample
from quantscope.device.live.outputs import match_outputs
from quantscope.device.live.process import RunnerProcess
from quantscope.device.live.run import as_device_run
from quantscope.results import Run
from quantscope.results.trace import DeviceSummary, TappedOutput, TraceSummary

BOARD = f"{Path(__file__).parent / 'boards.py'}:Board"
SAMPLES = normal(24, 3, 8, 8)


def config(model, options=None, device=None, arrays=None, **keys):
    np.savez(data := model.parent / "data.npz", **(arrays or {"x": SAMPLES}))
    board = {"runner": BOARD, "model": str(model), "options": options or {}, **(device or {})}
    usual = {"model": str(model), "engine": "onnxruntime", "compare": {"samples": 2}}
    return {**usual, "data": {"eval": {"arrays": str(data)}}, "devices": {"board": board}, **keys}


def calls(folder):
    """The first value of each sample that the board has run since the last look."""
    log = folder / "calls.txt"
    values = [float(line) for line in log.read_text().split()] if log.exists() else []
    log.unlink(missing_ok=True)
    return values


def test_whole_set_is_scored_and_signed_off_from_the_untapped_model(tmp_path):
    model = small_cnn(tmp_path)
    labels = reference_outputs(model, {"x": SAMPLES})[0].argmax(1)
    labels[:6] = (labels[:6] + 1) % 10
    options = {"gain": 0.9, "tapped_gain": 1.0, "inner": ["r", "b", "t"], "cpu_nodes": ["pool"]}
    rules = {"rules": [{"outputs": "*", "min_sqnr_db": 30}, {"layers": "conv*", "min_sqnr_db": 30}]}
    settings = config(model, options, arrays={"x": SAMPLES, "label": labels}, metrics=["top1"], signoff=rules)
    report = quantscope.evaluate(settings, output=tmp_path / "out")

    run = report.runs["board"]
    assert (run.source, run.metrics["top1"].samples, run.metrics["top1"].value) == ("device", 24, 0.75)
    assert (run.outputs[0].samples, run.outputs[0].sqnr_db) == (24, pytest.approx(20, abs=1e-3))
    assert [(row.name, row.samples) for row in run.layers] == [("conv1", 2), ("conv2", 2), ("add", 2), ("fc", 2)]
    assert (run.trace.cause, report.verdict) == ("unknown", "fail")
    assert [rule.verdict for rule in run.rules] == ["fail", "inconclusive"]
    assert [(one.name, one.samples) for one in run.device.changed_by_taps] == [("y", 2)]
    summary = (tmp_path / "out/summary.md").read_text()
    assert "Changed by exposing the layers" in summary and "own CPU kernels: 1 node" in summary
    assert calls(tmp_path) == SAMPLES[np.random.RandomState(0).permutation(24), 0, 0, 0].tolist()
    assert (tmp_path / "closed.txt").exists()
    assert {"devices.board.model", "devices.board.runner"} <= {one.role for one in report.evidence.inputs}


def test_codes_are_dequantized_and_outputs_told_apart_by_value(tmp_path):
    text = "two (float[1, 3, 8, 8] x) => (float[1, 3, 8, 8] y, float[1, 3, 8, 8] z) { y = Tanh(x) z = Abs(x) }"
    options = {"scale": 0.01, "names": {"y": "out1", "z": "out0"}}
    run = quantscope.evaluate(config(save_model(tmp_path, text), options)).runs["board"]
    for row, values in zip(run.outputs, (np.tanh(SAMPLES), np.abs(SAMPLES)), strict=True):
        assert row.sqnr_db == pytest.approx(sqnr(values, np.rint(values / 0.01) * 0.01), abs=0.01)
    assert [(row.trace_name, row.matched_by, row.zero_point) for row in run.outputs] == [
        ("out1", "value", 3),
        ("out0", "value", 3),
    ]


def test_fp32_results_in_another_layout_are_read_and_prove_nothing(tmp_path):
    model = save_model(tmp_path, "one (float[1, 3, 8, 8] x) => (float[1, 3, 8, 8] y) { y = Abs(x) }")
    rules = {"rules": [{"outputs": "*", "min_sqnr_db": 30}]}
    report = quantscope.evaluate(config(model, {"channels_last": True}, signoff=rules))
    run = report.runs["board"]
    assert (run.outputs[0].status, run.outputs[0].trace_layout) == ("exact", "channels last")
    assert report.verdict == "inconclusive" and any("fell back to float" in note for note in run.notes)


def test_fp32_that_is_not_exact_proves_nothing_either(tmp_path):
    model, rules = small_cnn(tmp_path), {"rules": [{"outputs": "*", "min_sqnr_db": 10}]}
    alone = quantscope.evaluate(config(model, {"gain": 1.000001}, signoff=rules))
    assert (alone.runs["board"].outputs[0].status, alone.verdict) == ("ok", "inconclusive")

    settings = config(model, {"gain": 1.000001}, {"expect": "q"}, signoff=rules, schemes={"q": {"precision": "int8"}})
    runs = quantscope.evaluate(settings).runs
    assert (runs["q"].verdict, runs["board"].verdict) == ("pass", "inconclusive")
    assert "did not run that scheme" in runs["board"].objections[0].message


@pytest.mark.parametrize("is_flat", [False, True])
def test_layout_holds_at_lengths_that_make_layouts_alike(is_flat):
    def stored(values):
        moved = values.transpose(0, 2, 1)
        return {"y": Tensor.plain(moved.ravel() if is_flat else moved)}

    first = normal(1, 4, 7)
    match = match_outputs(stored(first), {"y": first}, {}, {}, ())["y"]
    for length in (1, 4, 9):
        values = normal(1, 4, length)
        assert np.array_equal(match.restore(stored(values), "y", values, "0").codes, values)
    with pytest.raises(InputError, match="Check that the device runs this model"):
        match.restore(stored(first), "y", values, "0")


def test_map_that_takes_an_output_away_is_named():
    with pytest.raises(InputError, match="takes 'y' for 'logit'"):
        match_outputs({"y": Tensor.plain(SAMPLES)}, {"y": SAMPLES}, {}, {"y": "logit"}, ())


def test_index_that_changes_with_the_taps_is_not_called_worse():
    changed = TappedOutput(name="k", samples=1, untapped_sqnr_db=None, tapped_sqnr_db=None)
    device = DeviceSummary(runner="board", samples=9, changed_by_taps=[changed])
    trace = TraceSummary(format="board", samples=2, compared=2, cause="quantization", answer="", coverage_pct=100)
    run = as_device_run(Run(source="trace", layers=[], outputs=[], trace=trace), device, {})
    assert run.trace.cause == "unknown" and "k differs" in run.trace.answer


def test_host_completes_what_a_device_hands_over_at_the_cut(tmp_path):
    head = "[conv] c = Conv(x, w)"
    weights = {"w": normal(4, 3, 1, 1)}
    whole = save_model(tmp_path, f"m (float[1, 3, 8, 8] x) => (float[1, 4, 8, 8] y) {{ {head} y = Exp(c) }}", **weights)
    part = save_model(
        tmp_path, f"m (float[1, 3, 8, 8] x) => (float[1, 4, 8, 8] c) {{ {head} }}", file="p.onnx", **weights
    )
    settings = config(whole, {"gain": 0.99}, {"model": str(part)}) | {"model": {"path": str(whole), "cut": ["c"]}}
    run = quantscope.evaluate(settings).runs["board"]
    before = np.einsum("oc,nchw->nohw", weights["w"][..., 0, 0], SAMPLES)
    assert run.outputs[0].sqnr_db == pytest.approx(sqnr(np.exp(before), np.exp(0.99 * before)), abs=0.01)


def test_streaming_device_is_fed_its_own_state(tmp_path):
    text = """g (float[1, 4] x, float[1, 4] h) => (float[1, 4] y, float[1, 4] next) {
        [keep] old = Mul(h, leak) [sum] next = Add(old, x) [head] y = Neg(next) }"""
    model, x = save_model(tmp_path, text, leak=0.99), normal(3, 40, 4) + 1

    def states(gain):
        h = [np.zeros_like(x[:, 0])]
        for step in range(40):
            h.append(gain * (0.99 * h[-1] + x[:, step]))
        return np.stack(h[1:], 1)

    settings = config(model, {"gain": 0.99, "inner": ["old"]}, arrays={"x": x}, compare={"samples": "all"})
    run = quantscope.evaluate(settings | {"model": {"path": str(model), "state": {"h": "next"}}}).runs["board"]
    expected = sqnr(states(1), states(0.99))
    assert expected < 20  # one step alone has 40 dB
    assert [row.sqnr_db for row in (*run.outputs, run.layers[-1])] == pytest.approx([expected] * 3, abs=0.01)
    assert run.layers[0].sqnr_db < 20


@pytest.mark.parametrize(
    ("trouble", "cause"),
    [
        ("raise", r"ConnectionError: the cable came out \(.*boards.py, line \d+\)"),
        ("crash", "Segmentation fault"),
        ("shape", r"\[1, 12\].* is \[1, 10\]"),
        ("missing", "did not return 'y'"),
        ("codes", "int8 codes with no scale"),
    ],
)
def test_failure_names_the_sample_and_the_cause(tmp_path, trouble, cause):
    (tmp_path / "trouble.txt").write_text(trouble)
    with pytest.raises(InputError, match=cause) as caught:
        quantscope.evaluate(config(small_cnn(tmp_path)))
    assert f"on sample {np.random.RandomState(0).permutation(24)[3]}" in str(caught.value)


def test_hung_runner_is_stopped_with_what_it_started(tmp_path):
    (tmp_path / "trouble.txt").write_text("hang")
    with pytest.raises(InputError, match=r"hung on sample \d+: it gave no answer in 2 s.*`timeout`"):
        quantscope.evaluate(config(small_cnn(tmp_path), device={"timeout": 2}))
    status = Path(f"/proc/{(tmp_path / 'child.txt').read_text()}/status")
    time.sleep(0.1)
    assert not status.exists() or "zombie" in status.read_text()


@pytest.mark.parametrize(("how", "cause"), [("raise", "ConnectionError: the cable came out"), ("exit", "exit code 7")])
def test_a_failure_to_close_is_noted_and_the_result_stands(tmp_path, how, cause):
    run = quantscope.evaluate(config(small_cnn(tmp_path), {"closing": how, "gain": 0.9})).runs["board"]
    assert (run.outputs[0].samples, run.outputs[0].sqnr_db) == (24, pytest.approx(20, abs=1e-3))
    assert ["while closing" in note for note in run.notes if cause in note] == [True]


def test_runner_is_closed_when_stopped_during_a_call(tmp_path):
    (tmp_path / "trouble.txt").write_text("slow")
    model = small_cnn(tmp_path)
    process = RunnerProcess(DeviceSource(runner=BOARD, model=model), model)
    sample = Sample(index=0, inputs={"x": SAMPLES[:1]})
    with ThreadPoolExecutor(1) as thread:
        running = thread.submit(lambda: [process.run(sample, False, lambda: None) for _ in range(1000)])
        while not (tmp_path / "slow.txt").exists() and not running.done():
            time.sleep(0.01)
        process.stop()
    process.release()
    assert (tmp_path / "closed.txt").exists() and len(calls(tmp_path)) == 4


def test_cpu_nodes_must_be_a_list(tmp_path):
    with pytest.raises(InputError, match="`cpu_nodes` is a str"):
        quantscope.evaluate(config(small_cnn(tmp_path), {"cpu_nodes": "pool"}))


def test_results_are_reused_only_on_request_and_only_for_the_same_inputs(tmp_path):
    model = small_cnn(tmp_path)
    settings = config(model, {"gain": 0.99})
    (trouble := tmp_path / "trouble.txt").write_text("raise")
    with pytest.raises(InputError, match=r"3 sample\(s\) are kept.*--resume"):
        quantscope.evaluate(settings)
    trouble.unlink()
    calls(tmp_path)

    resumed = quantscope.evaluate(settings, resume=True).runs["board"]
    assert (len(calls(tmp_path)), resumed.device.reused) == (21, 3)
    assert any("from an earlier command" in note for note in resumed.notes)
    anew = quantscope.evaluate(settings).runs["board"]
    assert (len(calls(tmp_path)), anew.device.reused) == (24, 0)
    assert (anew.outputs, anew.layers) == (resumed.outputs, resumed.layers)

    changed = SAMPLES.copy()
    changed[5] = 0.5
    quantscope.evaluate(config(model, {"gain": 0.99}, arrays={"x": changed}), resume=True)
    assert calls(tmp_path) == [0.5]
    assert quantscope.evaluate(config(model, {"gain": 0.98}), resume=True).runs["board"].device.reused == 0


@pytest.mark.parametrize(
    ("device", "message"),
    [
        ({"runner": "lite-rt"}, "Did you mean litert"),
        ({"runner": "absent.py:Board"}, "does not exist"),
        ({"model": None}, "either `model`"),
        ({"model": None, "scheme": "int8"}, "there is no scheme 'int8'"),
        ({"timeout": 0}, "timeout"),
    ],
)
def test_bad_section_is_refused_before_any_work(tmp_path, device, message):
    with pytest.raises(InputError, match=message):
        quantscope.load_config(config(small_cnn(tmp_path), device=device))
