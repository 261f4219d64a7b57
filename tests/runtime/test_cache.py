import os
import signal
import subprocess
import sys

import numpy as np
import onnx
import pytest
import yaml
from onnx import numpy_helper
from PIL import Image
from tiny import config_for, normal, reference_outputs, small_cnn

import quantscope
from quantscope.compare import batches
from quantscope.compare.baseline import Baseline
from quantscope.engines.onnxruntime import OnnxRuntimeEngine
from quantscope.quant import calibration
from quantscope.report.folder import staged
from quantscope.runtime import cache, cache_entry

SCHEMES = {"int8": {"precision": "int8", "calibration": "mse"}, "amp": {"precision": "amp"}}
RULE = "schemes.int8.layers=[{match: fc, precision: int16}]"


@pytest.fixture
def config(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(batches, "MOST_SAMPLES", 16)  # as for a model whose outputs are worth keeping
    arrays = {"x": normal(150, 3, 8, 8), "label": np.arange(150) % 10}
    return config_for(small_cnn(tmp_path), arrays, SCHEMES, metrics=["top1"], compare={"samples": 6}, cache=True)


@pytest.fixture
def work(monkeypatch):
    """What has run, one item a sample or pass."""
    done = []

    def counted(owner, name, label):
        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args, **keys: done.append(label) or original(*args, **keys))

    counted(OnnxRuntimeEngine, "run", "scheme")
    counted(Baseline, "run", "baseline")
    counted(calibration, "SampleSession", "calibration")
    return done


def assert_fresh(config, before):
    """The cache gives what a run without it gives, and that is not the earlier result."""
    report = quantscope.evaluate(config)
    assert report == quantscope.evaluate({**config, "cache": False})
    assert (report.runs, report.baseline) != (before.runs, before.baseline)


def test_a_second_run_computes_nothing_and_writes_the_same_files(config, work, tmp_path):
    quantscope.evaluate(config, output=tmp_path / "first")
    work.clear()
    quantscope.evaluate(config, output=tmp_path / "second")
    assert work == ["baseline"]  # the trial of the metrics on one sample
    for name in ("report.json", "encodings.json", "layers.csv", "details.npz"):
        assert (tmp_path / "first" / name).read_bytes() == (tmp_path / "second" / name).read_bytes()


def test_editing_a_rule_runs_that_scheme_alone(config, work):
    quantscope.evaluate(config)
    work.clear()
    edited = quantscope.evaluate(config, overrides=[RULE])
    assert [work.count(label) for label in ("calibration", "scheme", "baseline")] == [0, 150, 1 + 6]
    assert edited == quantscope.evaluate(config, overrides=[RULE, "cache=false"])


def test_a_changed_model_or_data_file_misses_even_with_its_old_size_and_time(config, tmp_path):
    def change_model(path):
        model = onnx.load(path)
        weight = model.graph.initializer[0]
        weight.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(weight)[::-1].copy(), weight.name))
        onnx.save(model, path)

    def change_labels(path):
        np.savez(path, x=normal(150, 3, 8, 8), label=np.arange(150) // 15)

    for path, change in ((tmp_path / "model.onnx", change_model), (tmp_path / "data.npz", change_labels)):
        before, status = quantscope.evaluate(config), path.stat()
        change(path)
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
        assert path.stat().st_size == status.st_size
        assert_fresh(config, before)


@pytest.mark.parametrize("setting", ["seed=1", "compare.rtol=0.01", "data.eval.limit=20", "data.calibration.limit=2"])
def test_a_changed_setting_misses(config, setting):
    before = quantscope.evaluate(config)
    assert_fresh(quantscope.load_config(config, [setting]).model_dump(mode="json"), before)


def test_a_changed_image_misses(config, tmp_path):
    for number, pixels in enumerate(np.random.default_rng(0).integers(0, 255, (60, 8, 8, 3), np.uint8)):
        (tmp_path / f"images/{number % 10}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(tmp_path / f"images/{number % 10}/{number}.png")
    config["data"] = {"eval": {"images": str(tmp_path / "images"), "preprocess": {"divide": 50, "mean": 2.5}}}
    before = quantscope.evaluate(config)
    Image.fromarray(np.zeros((8, 8, 3), np.uint8)).save(tmp_path / "images/3/3.png")
    assert_fresh(config, before)


DECODE = "def decode(outputs, sample):\n    return outputs['y'] * {}\n"
# The hook's file, and that of `side.py` beside it.
HOOKS = {
    "itself": (DECODE.format("{sign}"), ""),
    "a file it loads": ("SIGN = int(open('{side}').read())\n" + DECODE.format("SIGN"), "{sign}"),
    "a file it reads late": (DECODE.format("(int(open('{side}').read()) if sample.index != {first} else 1)"), "{sign}"),
    "a file that numpy reads": ("import numpy\n" + DECODE.format("numpy.fromfile('{side}', sep=' ')"), "{sign}"),
    "a module it imports": ("from side import SIGN\n" + DECODE.format("SIGN"), "SIGN = {sign}"),
    "a module it imports late": (DECODE.format("__import__('side').SIGN"), "SIGN = {sign}"),
    "a variable": ("import os\nSIGN = int(os.environ['SIGN'])\n" + DECODE.format("SIGN"), ""),
}


@pytest.mark.parametrize("change", HOOKS)
def test_a_changed_hook_shows_in_the_next_call(config, tmp_path, monkeypatch, change):
    config |= {"postprocess": f"{tmp_path}/hooks.py:decode", "schemes": {"amp": SCHEMES["amp"]}}
    inputs = normal(150, 3, 8, 8)
    (scores,) = reference_outputs(tmp_path / "model.onnx", {"x": inputs})
    np.savez(tmp_path / "data.npz", x=inputs, label=scores.argmax(axis=1))
    for sign, top1 in ((1, 1), (-1, 0)):
        monkeypatch.setenv("SIGN", str(sign))
        fields = {"sign": sign, "side": tmp_path / "side.py", "first": np.random.RandomState(0).permutation(150)[0]}
        for name, text in zip(("hooks.py", "side.py"), HOOKS[change], strict=True):
            (tmp_path / name).write_text(text.format(**fields))
        report = quantscope.evaluate(config)
        measured = report.baseline.metrics["top1"], report.runs["amp"].metrics["top1"].value
        assert measured == pytest.approx((top1, top1), abs=0.05)


def test_a_scoring_hook_keeps_the_calibration_and_the_fp32_pass(config, tmp_path, work):
    (tmp_path / "hooks.py").write_text(DECODE.format(1))
    config["postprocess"] = f"{tmp_path}/hooks.py:decode"
    first = quantscope.evaluate(config)
    work.clear()
    assert quantscope.evaluate(config) == first
    assert [work.count(label) for label in ("calibration", "scheme", "baseline")] == [0, 2 * 150, 1 + 6]


def test_a_preprocess_hook_that_changes_gives_a_new_calibration(config, tmp_path, monkeypatch):
    hook = "import os\ndef prepare(arrays):\n    return arrays['x'] * float(os.environ['GAIN'])\n"
    (tmp_path / "prepare.py").write_text(hook)
    config["data"]["eval"]["preprocess"] = f"{tmp_path}/prepare.py:prepare"
    config["data"]["calibration"]["preprocess"] = f"{tmp_path}/prepare.py:prepare"
    monkeypatch.setenv("GAIN", "1")
    before = quantscope.evaluate(config)
    monkeypatch.setenv("GAIN", "-9")
    assert_fresh(config, before)


def test_a_python_source_is_known_by_its_samples(config, tmp_path, monkeypatch):
    source = "import os, numpy as np\ndef load():\n    rng = np.random.default_rng(int(os.environ['DRAW']))\n"
    (tmp_path / "source.py").write_text(source + "    return [(rng.normal(size=(3, 8, 8)), 1) for _ in range(20)]\n")
    config["data"] = {"eval": {"python": f"{tmp_path}/source.py:load"}}
    monkeypatch.setenv("DRAW", "1")
    before = quantscope.evaluate(config)
    monkeypatch.setenv("DRAW", "2")
    assert_fresh(config, before)


def test_another_version_misses(config, work, monkeypatch):
    quantscope.evaluate(config)
    work.clear()
    monkeypatch.setattr(cache_entry, "environment", lambda: "another")
    quantscope.evaluate(config)
    assert (work.count("calibration"), work.count("scheme")) == (1, 300)


def test_damaged_entries_are_rebuilt(config, tmp_path, work):
    expected = quantscope.evaluate(config)
    for number, entry in enumerate(sorted(tmp_path.glob("cache/quantscope/results/*"))):
        content = entry.read_bytes()
        entry.write_bytes(content[:-9] if number % 2 else content[:-1] + bytes([content[-1] ^ 1]))
    assert quantscope.evaluate(config) == expected
    work.clear()
    assert quantscope.evaluate(config) == expected
    assert "scheme" not in work


KILLED = """
import itertools, os, signal, sys, quantscope
from quantscope.compare import batches
from quantscope.runtime import cache_entry
batches.MOST_SAMPLES = 20
cache_entry.CHECKPOINT_SECONDS = 0
offer, offers = cache_entry.Checkpoint.offer, itertools.count(1)
def offer_and_die(self, total):
    offer(self, total)
    if next(offers) == 2 + 5:  # the shards of the 6 compared samples, and of 100 others
        os.kill(os.getpid(), signal.SIGKILL)
cache_entry.Checkpoint.offer = offer_and_die
cache_entry.time = type("Clock", (), {"monotonic": lambda: 0})
quantscope.evaluate(sys.argv[1])
"""


def test_a_killed_run_resumes_to_the_same_report(config, tmp_path, work):
    path = tmp_path / "config.yaml"
    path.write_text(yaml.safe_dump(config, sort_keys=False))
    assert subprocess.run([sys.executable, "-c", KILLED, path], check=False).returncode == -signal.SIGKILL
    resumed = quantscope.evaluate(path)
    assert work.count("scheme") <= 2 * (150 - 100)
    assert not list(tmp_path.glob("runs/config/.*"))
    assert resumed == quantscope.evaluate({**config, "cache": False})


def full_disk(path, *_, **__):
    raise OSError(28, "No space left on device", str(path))


def test_a_full_cache_disk_costs_only_a_warning(config, monkeypatch, caplog):
    monkeypatch.setattr(cache, "_write", full_disk)
    assert quantscope.evaluate(config) == quantscope.evaluate({**config, "cache": False})
    assert "No space left" in caplog.text


def test_a_full_output_disk_leaves_earlier_results(config, tmp_path, monkeypatch):
    quantscope.evaluate(config, output=tmp_path / "out")
    before = {path.name: path.read_bytes() for path in (tmp_path / "out").iterdir()}
    monkeypatch.setattr(np, "save", full_disk)
    with pytest.raises(quantscope.EngineError, match="No space left"):
        quantscope.evaluate({**config, "save_traces": True}, output=tmp_path / "out")
    assert {path.name: path.read_bytes() for path in (tmp_path / "out").iterdir()} == before


def test_a_folder_in_use_is_refused(config, tmp_path):
    with staged(tmp_path / "out"), pytest.raises(quantscope.InputError, match="Another run is writing"):
        quantscope.evaluate(config, output=tmp_path / "out")


@pytest.mark.parametrize("is_cached", [True, False])
def test_schemes_that_take_turns_give_the_same_report_and_share_the_fp32_pass(config, monkeypatch, work, is_cached):
    together = quantscope.evaluate({**config, "cache": False})
    monkeypatch.setattr("quantscope.commands.schemes._MOST_WEIGHT_BYTES", 0)
    work.clear()
    assert quantscope.evaluate({**config, "cache": is_cached}) == together
    # The trial of the metrics, the whole set, and the compared samples once more for the second scheme.
    assert work.count("baseline") == 1 + 150 + 6
