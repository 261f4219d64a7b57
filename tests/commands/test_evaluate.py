import csv
import json

import numpy as np
import pytest
from tiny import config_for, normal, reference_outputs, rows_of, run_scheme, save_model, small_cnn, sqnr

import quantscope
from quantscope import InputError

X = normal(22, 3, 8, 8)
SCHEMES = {name: {"precision": name} for name in ("int8", "int16", "amp")}


def read_trace(folder):
    manifest = json.loads((folder / "manifest.json").read_text())
    tensors = {}
    for entry in manifest["tensors"]:
        parts = [np.load(folder / entry["file"].replace("{sample}", sample)) for sample in manifest["samples"]]
        tensors[entry["name"]] = (np.concatenate(parts).astype(float) - entry.get("zero_point", 0)) * entry.get(
            "scale", 1
        )
    return [int(sample) for sample in manifest["samples"]], tensors


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_figures_equal_a_recomputation_from_the_traces(tmp_path):
    model = small_cnn(tmp_path)
    config = config_for(model, {"x": X}, SCHEMES, save_traces=True, compare={"samples": 6})
    report = quantscope.evaluate(config, output=tmp_path / "out")
    samples, saved = read_trace(tmp_path / "out/traces/baseline")
    assert samples == sorted(np.random.RandomState(0).permutation(22)[:6])
    expected = dict(zip(saved, reference_outputs(model, {"x": X[samples]}, list(saved)), strict=True))
    for name, run in report.runs.items():
        tensors = read_trace(tmp_path / "out/traces" / name)[1]
        for row in run.layers:
            np.testing.assert_allclose(saved[row.tensor], expected[row.tensor], atol=1e-5)
            assert row.sqnr_db == pytest.approx(sqnr(expected[row.tensor], tensors[row.tensor]), abs=0.05)
        local = sqnr(np.maximum(tensors["b"] + tensors["r"], 0), tensors["t"])
        assert rows_of(run)["add"].local_sqnr_db == pytest.approx(local, abs=0.05)
        assert (run.layers[-1].samples, run.outputs[0].samples) == (6, 22)


def test_metrics_cover_the_whole_evaluation_set(tmp_path):
    model = small_cnn(tmp_path)
    labels = reference_outputs(model, {"x": X})[0].argmax(axis=1)
    labels[:5] = (labels[:5] + 1) % 10
    config = config_for(model, {"x": X, "label": labels}, SCHEMES, metrics=["top1"], compare={"samples": 2})
    report = quantscope.evaluate(config)
    top1 = report.runs["int16"].metrics["top1"]
    assert (report.baseline.metrics["top1"], top1.value, top1.samples) == (17 / 22, 17 / 22, 22)


def test_the_same_bytes_at_any_thread_count_and_in_any_folder(tmp_path, monkeypatch):
    config = config_for(small_cnn(tmp_path), {"x": X}, SCHEMES, save_traces=True, compare={"samples": 9})
    results = []
    for threads in ("1", "3"):
        monkeypatch.setenv("QUANTSCOPE_THREADS", threads)
        quantscope.evaluate(config, output=tmp_path / threads)
        files = contents(tmp_path / threads)
        with_times = ("run.json", "report.html", "checksums.json")
        results.append({path: data for path, data in files.items() if path.name not in with_times})
    assert results[0] == results[1]


def test_fp32_is_exact(tmp_path):
    run = run_scheme(small_cnn(tmp_path), {"x": X}, precision="fp32")
    assert {(row.status, row.sqnr_db, row.arithmetic) for row in run.layers} == {("exact", 300, "float")}


def test_several_inputs_and_outputs(tmp_path):
    text = """g (float[N, 8] x, int64[N, 1] shift) => (low, best, top, x) {
        s = Cast<to = 1>(shift) moved = Add(x, s)
        [split] low, high = Split<axis = 1>(moved)
        best = ArgMax<axis = 1>(high)
        top, where = TopK(high, two) }"""
    x = np.float32([[0, 1, 2, 9, 5, 5.001, 0, 1], [0, 1, 2, 3, 4, 5, 6, 7]])
    run = run_scheme(save_model(tmp_path, text, two=[2]), {"x": x, "shift": np.int64([[0], [1]])})
    outputs = {row.tensor: row for row in run.outputs}
    assert [row.name for row in run.layers if row.op == "Split"] == ["split", "split:1"]
    assert (outputs["best"].equal_pct, outputs["best"].sqnr_db) == (50, None)  # 5 and 5.001 share a code
    assert (outputs["top"].status, outputs["x"].status) == ("data_dependent", "ok")


def test_a_selection_whose_size_changes_gets_no_figure(tmp_path):
    text = (
        "g (float[N, 3] x) => (y) { keep = Greater(x, zero) at = NonZero(keep) t = Transpose(at) y = GatherND(x, t) }"
    )
    output = run_scheme(save_model(tmp_path, text, zero=0.0), {"x": np.float32([[1e-4, 1, -1]])}).outputs[0]
    assert (output.status, output.sqnr_db) == ("data_dependent", None)


@pytest.mark.parametrize("last", ["y = Where(keep, s, huge)", "y = Gemm(x, w, bias)"])
def test_a_masked_output_is_judged_by_its_real_values(tmp_path, last):
    keep = np.arange(4) > 0
    constants = {"w": normal(4, 4), "keep": keep, "huge": -1e9, "bias": np.float32(np.where(keep, 0, -1e9))}
    path = save_model(tmp_path, f"g (float[N, 4] x) => (y) {{ s = MatMul(x, w) {last} }}", **constants)
    output = run_scheme(path, {"x": normal(8, 4, seed=1)}).outputs[0]
    assert (output.sqnr_db, output.masked_pct) == (0, 25)


def test_dead_scores_show_where_heads_are_joined_along_the_anchors(tmp_path):
    text = "g (float[N, 50, 2] x) => (y) { s = Sigmoid(x) head = Mul(s, size) y = Concat<axis = 1>(head, head) }"
    output = run_scheme(save_model(tmp_path, text, size=[640.0, 1.0]), {"x": normal(60, 50, 2)}).outputs[0]
    assert output.sqnr_db > 35
    assert (output.worst_channel_axis, output.worst_channel, output.worst_channel_sqnr_db) == (2, 1, 0)


def test_a_fixed_batch_gives_the_figures_of_a_free_one(tmp_path):
    runs = []
    for batch in ("N", 1, 4):
        path = save_model(tmp_path, f"g (float[{batch}, 8] x) => (y) {{ y = MatMul(x, w) }}", w=normal(8, 5))
        runs.append(quantscope.evaluate(config_for(path, {"x": normal(7, 8)}, metrics=["agreement"])).runs["int8"])
    assert [run.outputs[0].sqnr_db for run in runs] == pytest.approx([runs[0].outputs[0].sqnr_db] * 3)
    assert [run.metrics["agreement"].samples for run in runs] == [7, 7, 7]


def test_samples_of_different_lengths(tmp_path):
    path = save_model(tmp_path, "g (float[1, T, 4] x) => (y) { t = Transpose<perm = [0, 2, 1]>(x) y = MatMul(x, t) }")
    (tmp_path / "samples").mkdir()
    for length in range(2, 8):
        np.save(tmp_path / f"samples/{length}.npy", normal(1, length, 4, seed=length))
    source = {"arrays": str(tmp_path / "samples")}
    config = config_for(path, {}, data={"eval": source, "calibration": source}, save_traces=True)
    assert 30 < quantscope.evaluate(config, output=tmp_path / "out").runs["int8"].outputs[0].sqnr_db < 50
    manifest = json.loads((tmp_path / "out/traces/int8/manifest.json").read_text())
    assert manifest["tensors"][-1]["shape"] == [1, -1, -1]


def test_an_einsum_is_listed_as_float_and_costs_as_float(tmp_path):
    text = 'g (float[1, 1, 4] x) => (y) { [mix] y = Einsum<equation = "bti,oi->bto">(x, w) }'
    run = run_scheme(save_model(tmp_path, text, w=normal(8, 4)), {"x": normal(5, 1, 4)})
    assert [(node.name, node.op) for node in run.float_nodes] == [("mix", "Einsum")]
    assert (run.layers[1].arithmetic, run.layers[1].dtype, run.int8_mac_share) == ("float", "int8", 0)


def test_a_sample_that_the_model_rejects_is_named(tmp_path):
    path = save_model(tmp_path, "g (int64[N, 1] ids) => (y) { y = Gather(table, ids) }", table=normal(10, 4))
    with pytest.raises(InputError, match="sample 10"):
        run_scheme(path, {"ids": np.arange(11)[:, None]})


def test_names_stay_text_in_the_spreadsheet_and_out_of_paths(tmp_path):
    text = 'g (float[N, 4] x) => (y) { ["=SUM(A1)"] "../../up" = Neg(x) y = Neg("../../up") }'
    config = config_for(save_model(tmp_path, text), {"x": normal(2, 4)}, save_traces=True)
    quantscope.evaluate(config, output=tmp_path / "out")
    with (tmp_path / "out/layers.csv").open(encoding="utf-8-sig") as file:
        assert [row["name"] for row in csv.DictReader(file)] == ["x", "'=SUM(A1)", "y"]
    assert sorted(path.name for path in tmp_path.glob("out/traces/int8/0000/*")) == [
        "0000_x.npy",
        "0001_up.npy",
        "0002_y.npy",
    ]


@pytest.mark.parametrize(("failure", "raised"), [("ValueError", InputError), ("KeyboardInterrupt", KeyboardInterrupt)])
def test_a_failed_run_leaves_earlier_results_whole(tmp_path, failure, raised):
    config = config_for(small_cnn(tmp_path), {"x": X}, save_traces=True, metrics=["agreement"])
    quantscope.evaluate(config, output=tmp_path / "out")
    before = contents(tmp_path / "out")
    hook = (
        f"def decode(outputs, sample):\n    if sample.index == 12:\n        raise {failure}\n    return outputs['y']\n"
    )
    (tmp_path / "hooks.py").write_text(hook)
    with pytest.raises(raised):
        quantscope.evaluate({**config, "postprocess": f"{tmp_path}/hooks.py:decode"}, output=tmp_path / "out")
    assert contents(tmp_path / "out") == before


def test_traces_of_an_earlier_run_are_replaced_but_a_devices_dump_is_not(tmp_path):
    config = config_for(small_cnn(tmp_path), {"x": X}, save_traces=True)
    for samples in (5, 2):
        quantscope.evaluate({**config, "compare": {"samples": samples}}, output=tmp_path / "out")
    assert len(list(tmp_path.glob("out/traces/int8/0*"))) == 2
    (tmp_path / "out/traces/int8/manifest.json").write_text("{}")
    with pytest.raises(InputError, match="quantscope did not write it"):
        quantscope.evaluate(config, output=tmp_path / "out")


def test_only_integer_schemes_need_calibration_data(tmp_path):
    config = config_for(small_cnn(tmp_path), {"x": X}, {"amp": {"precision": "amp"}})
    config["data"]["calibration"] = "none"
    assert quantscope.evaluate(config).samples.calibration == 0
    with pytest.raises(InputError, match="needs calibration data"):
        quantscope.evaluate({**config, "schemes": SCHEMES})


def test_traces_that_have_no_folder_are_not_dropped_in_silence(tmp_path, caplog):
    quantscope.evaluate(config_for(small_cnn(tmp_path), {"x": normal(2, 3, 8, 8)}, save_traces=True))
    assert "`save_traces` saves nothing" in caplog.text
