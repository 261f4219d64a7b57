"""Objects in place of files: the same results, no stale ones, and provenance that says what it knows."""

import json
import threading
from collections import UserList
from functools import partial

import numpy as np
import onnx
import onnxruntime
import pytest
from PIL import Image
from tiny import normal

import quantscope
from quantscope import InputError, Sample, evaluate
from quantscope.config.root import load_config
from quantscope.report.scope import not_checked
from quantscope.runtime.in_memory import InMemory


class Pairs:
    """As torch's data sets are."""

    def __init__(self, x, y):
        self.x, self.y = x, y

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return self.x[index], self.y[index]


def with_data(config, data, **keys):
    return config | {"data": {"eval": data}, **keys}


def in_files(config, folder, **arrays):
    np.savez(folder / "data.npz", **arrays)
    return config | {"model": folder / "model.onnx", "data": {"eval": {"arrays": folder / "data.npz"}}}


def test_every_form_of_data_gives_what_files_give_and_nothing_is_written_or_changed(
    config, model, x, y, tmp_path, monkeypatch
):
    config |= {"cache": False}
    expected = evaluate(in_files(config, tmp_path, x=x, label=y))
    before = model.SerializeToString(), x.copy(), sorted(tmp_path.iterdir())
    monkeypatch.chdir(tmp_path)
    forms = [
        {"x": x, "labels": y.tolist()},
        {"images": x, "labels": y},
        (x, y),
        {"arrays": np.asfortranarray(x), "labels": y},
        {"arrays": list(x), "labels": y},
        list(zip(x, y, strict=True)),
        [{"x": one, "label": label} for one, label in zip(x, y, strict=True)],
        [Sample({"x": one}, label) for one, label in zip(x, y, strict=True)],
        Pairs(x, y),
        {"python": lambda: zip(x, y, strict=True)},
        {"arrays": (x / 2, y), "preprocess": partial(np.multiply, 2)},
        {"x": x / 2, "label": y, "preprocess": {"divide": 0.5}},
        {"arrays": x, "labels": [f"c{9 - label}" for label in y], "classes": [f"c{9 - one}" for one in range(10)]},
    ]
    for form in forms:
        report = evaluate(with_data(config, form))
        assert report.runs["int8"].layers == expected.runs["int8"].layers
        assert report.runs["int8"].metrics == expected.runs["int8"].metrics
    assert (model.SerializeToString(), sorted(tmp_path.iterdir())) == (before[0], before[2])
    assert np.array_equal(x, before[1])


def test_groups_limits_and_overrides(config, x, y, tmp_path):
    arrays, overrides = {"x": x, "label": y, "group": np.arange(20) // 2}, ["data.eval.limit=12"]
    expected = evaluate(in_files(config, tmp_path, **arrays), overrides=overrides)
    for source in (with_data(config, arrays), quantscope.load_config(with_data(config, arrays))):
        report = evaluate(source, overrides=overrides)
        assert report.runs == expected.runs
        assert [one.key for one in report.overrides] == ["data.eval.limit"]
    assert report.samples.evaluated == 12
    assert report.runs["int8"].basis.groups


def test_a_change_in_place_is_never_served_from_the_cache(config, model, x, y, capsys):
    scale, figures = [1.0], []
    scaled = {"x": x, "label": y, "preprocess": lambda arrays: arrays["x"] * scale[0]}

    def run(data):
        report = evaluate(with_data(config, data), progress=True)
        was_cached = "From the cache" in capsys.readouterr().err
        figures.append(report.runs)
        return was_cached

    arrays, listed, opaque = {"x": x, "label": y}, [(one, 0) for one in x], Pairs(x, y)
    for data in (arrays, listed):
        run(data)
        assert run(data)
    for data in (scaled, opaque):
        assert [run(data), run(data)] == [False, False]
    scale[0] = 3
    run(scaled)
    x *= 1.5
    assert [run(arrays), run(listed)] == [False, False]
    y[:] = 0
    assert not run(arrays)
    model.graph.initializer[0].CopyFrom(onnx.numpy_helper.from_array(normal(8, 3, 3, 3, scale=0.1), "w1"))
    assert not run(arrays)
    assert figures[0] == figures[1] == figures[4] == figures[6]
    assert len({runs["int8"].model_dump_json() for runs in (figures[0], *figures[8:])}) == 5
    assert figures[10] == figures[11], "the list's labels were all 0 already"


def test_an_edited_scoring_hook_is_run_again(config):
    def top1(hook):
        return evaluate(config | {"postprocess": hook}).baseline.metrics["top1"]

    def constant(score):
        metrics = [lambda prediction, sample: 1, lambda prediction, sample: score]
        return evaluate(config | {"metrics": metrics}).baseline.metrics["lambda_2"]

    assert top1(lambda outputs, sample: np.eye(10)[sample.label]) == 1
    assert top1(lambda outputs, sample: np.eye(10)[sample.label - 1]) == 0
    assert [constant(0.25), constant(0.5)] == [0.25, 0.5]


def test_values_that_differ_have_different_hashes():
    zeros = np.zeros(4, np.int32)
    values = [
        zeros,
        zeros.view(np.float32),
        zeros.reshape(2, 2),
        [zeros],
        {"a": zeros},
        {"b": zeros},
        [[1], 2],
        [[1, 2]],
    ]
    values += [Sample({"a": zeros}), Sample({"a": zeros}, 1), ["1"], [1], np.array(["a"], object), np.array(0)]
    hashes = [InMemory(value, "values", "").sha256() for value in values]
    assert len(set(hashes) - {None}) == len(values)
    for opaque in ([object()], type("Lazy", (list,), {})(), [Sample({"a": zeros}, meta={"f": print})]):
        assert InMemory(opaque, "samples", "").sha256() is None


def test_metrics_as_functions_objects_and_classes(config):
    class Hit:
        name, direction, unit = "of_class", "higher", ""

        def score(self, prediction, sample):
            return prediction.argmax() == sample.label

    def plain(prediction, label):
        return prediction.argmax() == label

    made = Hit()
    made.name = "of_object"
    missed = {"name": "missed", "score": lambda prediction, y: prediction.argmax() != y, "direction": "lower"}
    report = evaluate(config | {"metrics": ["top1", Hit, made, plain, missed]})
    metrics = report.runs["int8"].metrics
    assert {metrics[name].value for name in ("of_class", "of_object", "plain")} == {metrics["top1"].value}
    assert metrics["missed"].value == pytest.approx(1 - metrics["top1"].value)
    assert not metrics["missed"].higher_is_better
    assert [text for text in report.warnings if "direction" in text] == [
        "The metric plain has no `direction`, and is shown as if higher were better."
    ]
    with pytest.raises(InputError, match="does not say which way is better"):
        evaluate(config | {"metrics": {"hit": plain}, "signoff": {"rules": [{"metric": "hit", "max_drop": 0.1}]}})


@pytest.mark.parametrize("collection", [set, UserList, np.array])
def test_any_collection_lists_metrics(config, collection):
    assert load_config(config | {"metrics": collection(["top1"])}).metrics == ("top1",)


def test_a_function_prepares_image_files(config, tmp_path):
    (folder := tmp_path / "images").mkdir()
    pixels = np.random.default_rng(0).integers(0, 256, (6, 8, 8, 3), np.uint8)
    for index, one in enumerate(pixels):
        Image.fromarray(one).save(folder / f"{index}.png")
    source = {"images": folder, "preprocess": lambda image: np.asarray(image).transpose(2, 0, 1) / 255}
    reports = [evaluate(with_data(config, data, metrics=[])) for data in (source, pixels.transpose(0, 3, 1, 2) / 255)]
    assert reports[0].runs["int8"].layers == reports[1].runs["int8"].layers


def test_provenance_and_verify_say_what_was_not_checked(config, x, tmp_path):
    report = evaluate(config, output=tmp_path / "out")
    from_file = evaluate(config | {"model": tmp_path / "model.onnx"})
    assert report.evidence.in_memory[0].sha256 == from_file.evidence.inputs[0].sha256

    def statuses(**given):
        result = quantscope.verify(tmp_path / "out", **given)
        return result.ok, {check.role: check.status for check in result.checks if "memory" in check.path}

    assert statuses() == (False, {"model.path": "unchecked", "data.eval.arrays": "unchecked"})
    assert statuses(config=config) == (True, {"model.path": "ok", "data.eval.arrays": "ok"})
    x[3] += 1
    assert statuses(config=config) == (False, {"model.path": "ok", "data.eval.arrays": "changed"})

    config |= {"metrics": [{"name": "own", "score": lambda prediction, sample: 1.0, "direction": "higher"}]}
    report = evaluate(config, output=tmp_path / "out")
    assert statuses(config=config)[0] is False
    assert statuses(config=config)[1]["metrics.0"] == "unchecked"
    assert ["metrics.0: <own in memory>"] in [note.names for note in not_checked(report)]
    assert json.loads((tmp_path / "out/report.json").read_text())["config"]["model"]["path"] == "<model cnn in memory>"
    assert quantscope.render(tmp_path / "out") == report
    with pytest.raises(InputError, match="need the metric <own in memory>"):
        quantscope.render(tmp_path / "out", overrides=["signoff={rules: [{metric: own, min: 0.5}]}"])
    with pytest.raises(InputError, match="was a Python object"):
        evaluate(report.config)


def test_a_report_is_saved_and_judged_afterwards(config, tmp_path):
    report = evaluate(config, output=tmp_path / "first")
    judged = quantscope.render(report, overrides=["signoff={rules: [{outputs: '*', min_sqnr_db: 90}]}"])
    assert (report.verdict, judged.verdict) == (None, "fail")
    quantscope.render(report, output=tmp_path / "later")
    for file in (tmp_path / "first").iterdir():
        assert (
            file.name in ("checksums.json", "details.npz")
            or file.read_bytes() == (tmp_path / "later" / file.name).read_bytes()
        )
    assert quantscope.verify(tmp_path / "later", config=config).ok


def test_diff_pairs_reports_only_on_the_same_samples(config, x, y):
    first, same, other = (evaluate(with_data(config, Pairs(one, y))) for one in (x, x.copy(), x[::-1]))
    assert quantscope.diff(first, same).context == ["In memory and not hashed, so they may differ: data.eval.python."]
    assert any("ran on other samples" in text for text in quantscope.diff(first, other).context)


def test_the_other_commands_take_objects(config, model, x, y, tmp_path):
    config |= {"tune": {"min_sqnr_db": 10}}
    files = in_files(config, tmp_path, x=x, label=y)
    assert quantscope.sensitivity(config) == quantscope.sensitivity(files)
    assert quantscope.inspect(model, "tidl").layers == quantscope.inspect(tmp_path / "model.onnx", "tidl").layers
    assert quantscope.tune(config, output=tmp_path / "tuned").curve == quantscope.tune(files).curve
    with pytest.raises(InputError, match="<model cnn in memory> was a Python object"):
        evaluate(tmp_path / "tuned/tuned.yaml")
    ours, theirs = (quantscope.export(one, output=tmp_path / name) for name, one in (("a", config), ("b", files)))
    assert ours.files[0].read_bytes() == theirs.files[0].read_bytes()
    for_tidl = quantscope.export(config | {"target": "tidl"}, to="tidl", output=tmp_path / "c")
    assert "model_tidl.onnx" in [file.name for file in for_tidl.files]

    quantized = {"schemes": {"file": {"encodings": "model"}}}
    held = evaluate(config | quantized | {"model": onnx.load(ours.files[0]), "baseline": model})
    assert held.runs == evaluate(files | quantized | {"model": ours.files[0], "baseline": files["model"]}).runs


def test_a_runner_class_in_memory(config, model):
    calls, release = [], threading.Event()

    class Board:
        def __init__(self, model, options):
            self.session, self.options = onnxruntime.InferenceSession(model), options

        def run(self, inputs, all_layers):
            calls.append(all_layers)
            if self.options.get("hangs"):
                release.wait()
            return {"y": self.session.run(None, inputs)[0] * self.options["gain"]}

    def run(**keys):
        devices = {"board": {"runner": Board, "model": model, **keys}}
        return evaluate(config | {"schemes": {}, "devices": devices}, resume=True)

    report = run(options={"gain": 1.1})
    assert report.runs["board"].outputs[0].sqnr_db == pytest.approx(20, abs=0.01)
    assert run(options={"gain": 1.1}).runs["board"].device.reused == 0
    with pytest.raises(InputError, match="board is a live device"):
        report.tensors("y")
    with pytest.raises(InputError, match=r"the runner failed on sample .* KeyError: 'gain'"):
        run()
    with pytest.raises(InputError, match="the runner hung"):
        run(options={"hangs": True}, timeout=0.1)
    release.set()


def test_what_cannot_be_used_is_refused_by_name(config, model, x, y, tmp_path):
    external = onnx.ModelProto.FromString(model.SerializeToString())
    onnx.save(external, tmp_path / "external.onnx", save_as_external_data=True, size_threshold=0)
    loader = type("DataLoader", (), {"dataset": x})()
    for keys, message in [
        ({"data": {"eval": iter(x)}}, "data.eval: samples are read by index.*Make it a list"),
        ({"data": {"eval": loader}}, r"Give its `\.dataset`"),
        ({"data": {"eval": []}}, "<eval list in memory> has no samples"),
        ({"data": {"eval": (x, y[:5])}}, r"<eval labels in memory>: the labels have shape \[5\]"),
        ({"data": {"eval": {"x": [x[0], x[1, :2]]}}}, "is not one array"),
        ({"data": {"eval": np.ma.masked_less(x, 0)}}, "has masked values"),
        ({"data": {"eval": x[:, :2]}}, "<eval array in memory>, sample .* has shape"),
        ({"model": model.graph}, "model: expected a path or an onnx.ModelProto, not a GraphProto"),
        ({"model": onnx.ModelProto()}, "it has no graph"),
        ({"model": external}, "weights are still in files"),
        ({"schemes": {"int8": {"encodings": model}}}, "schemes.int8.encodings: .* not a ModelProto"),
        ({"metrics": lambda y_true, y_pred: 1}, "takes the prediction first"),
        ({"metrics": lambda scores, truth: scores.argmax() != truth}, "is the Sample. Name that parameter `label`"),
        ({"metrics": lambda scores, truth: int(scores.argmax()) != truth}, "is the Sample"),
        ({"metrics": lambda scores, one_hot: scores.argmax() == np.argmax(one_hot)}, "is the Sample"),
        ({"postprocess": lambda outputs: 1}, r"postprocess: lambda\(outputs\) cannot .* with \(outputs, sample\)"),
        ({"data": {"eval": {"arrays": x, "preprocess": lambda x, y: x}}}, r"data.eval.preprocess: .* \(inputs\)"),
        ({"postprocess": lambda outputs, sample: 1 / 0}, "the hook lambda failed on sample .* ZeroDivisionError"),
    ]:
        with pytest.raises(InputError, match=message):
            evaluate(config | keys)
    with pytest.raises(InputError, match="postprocess is <lambda in memory>, which cannot be hashed"):
        evaluate(config | {"postprocess": lambda outputs, sample: outputs["y"]}, scheduler="tcp://127.0.0.1:1")
    with pytest.raises(InputError, match="A config is a path or a dict, not a ModelProto"):
        evaluate(model)
    with pytest.raises(InputError, match="`model` takes a path here"):
        quantscope.init(model, output=tmp_path)
