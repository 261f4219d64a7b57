import json

import numpy as np
import pytest
import yaml
from PIL import Image
from tiny import command, config_for, normal, save_model, small_cnn


@pytest.fixture
def config(tmp_path):
    schemes = {name: {"precision": name} for name in ("int8", "int16", "amp")}
    path = tmp_path / "config.yaml"
    path.write_text(yaml.safe_dump(config_for(small_cnn(tmp_path), {"x": normal(8, 3, 8, 8)}, schemes)))
    return path


def test_eval_prints_one_screen_and_writes_the_result(config, tmp_path):
    done = command("eval", config, "--output", tmp_path / "out", "--set", "compare.samples=3")
    report = json.loads((tmp_path / "out/report.json").read_text())
    assert done.returncode == 0
    assert f"{report['runs']['int8']['outputs'][0]['sqnr_db']:.1f}" in done.stdout
    assert len(done.stdout.splitlines()) <= 30
    assert report["config"]["compare"] == {"samples": 3, "rtol": 0.1, "atol": 0, "local": True}
    assert {"layers.csv", "run.json", "encodings.json"} < {path.name for path in (tmp_path / "out").iterdir()}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["eval", "missing.yaml"], "missing.yaml does not exist"),
        (["eval", "model.onnx"], "quantscope init"),
        (["eval", "config.yaml", "--set", "model=data.npz"], "not an ONNX model"),
        (["eval", "config.yaml", "--output", "data.npz"], "cannot be the output folder"),
        (["init"], "--example"),
        (["init", "model.onnx"], "config.yaml exists"),
    ],
)
def test_bad_input_is_one_line_and_exit_2(config, arguments, message):
    done = command(*arguments, cwd=config.parent)
    assert done.returncode == 2
    assert message in done.stderr
    assert len(done.stderr.splitlines()) == 1


def test_a_name_cannot_style_the_terminal(tmp_path):
    model = save_model(tmp_path, 'g (float[N, 4] x) => (y) { ["[/red]\x1b[2J"] y = Sigmoid(x) }')
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(config_for(model, {"x": normal(4, 4)})))
    assert "[/red]\\x1b[2J" in command("eval", tmp_path / "config.yaml").stdout


def test_the_config_from_init_runs_once_the_data_is_there(tmp_path):
    assert command("init", small_cnn(tmp_path), "--output", tmp_path / "study").returncode == 0
    (tmp_path / "study/images").mkdir()
    for number, pixels in enumerate(np.random.default_rng(0).integers(0, 255, (10, 12, 9, 3), np.uint8)):
        Image.fromarray(pixels).save(tmp_path / f"study/images/{number}.png")
    assert command("eval", tmp_path / "study/config.yaml", "--set", "engine=onnxruntime").returncode == 0
    assert list(json.loads((tmp_path / "study/runs/first/report.json").read_text())["runs"]) == ["int8", "int16", "amp"]
