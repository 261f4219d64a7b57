"""Each folder here holds what one release wrote and offered. Later code must open all of it: never write one again."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from compatibility.surface import surface
from tiny import reference_outputs, sqnr

import quantscope

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/surface.txt"))


@pytest.fixture(params=RELEASES, ids=lambda path: path.name)
def release(request, tmp_path):
    return shutil.copytree(request.param, tmp_path / "release")


def load(path):
    return json.loads(path.read_bytes())


def leaves(value, path=()):
    if isinstance(value, dict | list):
        for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(inner, (*path, key))
    else:
        yield path, value


def lost(saved, now, rel):
    """The saved values that `now` lacks or holds otherwise. It may hold more."""
    found = dict(leaves(now))
    wanted = {path: pytest.approx(one, rel=rel) if isinstance(one, float) else one for path, one in leaves(saved)}
    return [path for path, value in wanted.items() if found.get(path, ...) != value]


def test_there_is_a_release_to_check():
    assert RELEASES


def test_no_name_argument_flag_or_key_is_gone(release):
    assert set((release / "surface.txt").read_text().splitlines()) - set(surface()) == set()


def test_the_result_renders_whole_and_gets_its_verdict_again(release, tmp_path):
    saved = load(release / "result/report.json")
    quantscope.render(release / "result", overrides=["signoff.confidence=0.95"], output=tmp_path / "again")
    assert lost(saved, load(tmp_path / "again/report.json"), rel=1e-9) == []
    page = (tmp_path / "again/report.html").read_text()
    assert ('id="sensitivity"' in page, 'id="tuning"' in page) == (True, True)


def test_the_result_verifies(release):
    written_in = Path(load(release / "result/report.json")["config"]["model"]["path"]).parent
    verification = quantscope.verify(release / "result", moved={str(written_in): release})
    assert verification.ok
    assert {"model", "config", "encodings"} <= {check.role for check in verification.checks}


def test_the_config_gives_the_saved_encodings_and_no_regression(release, tmp_path):
    quantscope.evaluate(release / "config.yaml", output=tmp_path / "now")
    saved = load(release / "result/encodings.json")
    # The hash covers the last bit of every scale, which differs between processors.
    assert [
        path for path in lost(saved, load(tmp_path / "now/encodings.json"), rel=1e-4) if "plan_hash" not in path
    ] == []
    assert not quantscope.diff(release / "result", tmp_path / "now").regression


def test_the_tuned_config_loads(release):
    overrides = [f"model={release / 'model.onnx'}", f"data={{eval: {{arrays: {release / 'data.npz'}}}}}"]
    overrides += [f"target={profile}" for profile in release.glob("npu.yaml")]
    assert quantscope.load_config(release / "result/tuned.yaml", overrides).schemes["tuned"].layers


def test_the_trace_opens_with_the_figure_that_its_bytes_give(release):
    traces = release / "result/traces"
    manifest = load(traces / "int8/manifest.json")
    entry = next(entry for entry in manifest["tensors"] if entry["name"] == "y")
    files = [traces / "int8" / entry["file"].format(sample=sample) for sample in manifest["samples"]]
    codes = np.stack([np.load(file)[0] for file in files]).astype(float)
    inputs = np.load(release / "data.npz")["x"][[int(sample) for sample in manifest["samples"]]]
    (expected,) = reference_outputs(release / "model.onnx", {"x": inputs.astype(np.float32)})

    run = quantscope.compare(release / "model.onnx", traces / "int8", inputs=traces / "baseline/inputs").runs["device"]
    assert (len(run.layers), run.findings) == (len(manifest["tensors"]), [])
    assert run.outputs[0].sqnr_db == pytest.approx(
        sqnr(expected, (codes - entry["zero_point"]) * entry["scale"]), abs=0.01
    )
