"""The README's and the tutorial's commands run, and the manual's links and paths lead somewhere."""

import json
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import yaml

ROOT = Path(__file__).resolve().parent.parent
README = (ROOT / "README.md").read_text()
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
PROGRAMS = {"quantscope": [sys.executable, "-m", "quantscope"], "python": [sys.executable], "cp": ["cp"]}


def follow(page, folder):
    """Does what a page's blocks say, in order. A YAML block replaces those keys of `config.yaml`."""
    for language, block in re.findall(r"```(\w+)\n(.*?)```", page, re.DOTALL):
        if language == "python":
            run([sys.executable, "-c", block], folder)
        elif language == "yaml":
            config = folder / "config.yaml"
            config.write_text(yaml.safe_dump(yaml.safe_load(config.read_text()) | yaml.safe_load(block)))
        elif language == "sh":
            for command in block.replace(" && ", "\n").splitlines():
                command, _, code = command.partition("# exits with ")
                program, *arguments = shlex.split(command.removeprefix(".venv/bin/"))
                if program not in ("python3", "pip", "bash"):  # these install or run the tests, as `.ci/run` does
                    run([*PROGRAMS[program], *arguments], folder, int(code or 0))


def run(command, folder, code=0):
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    assert done.returncode == code, (command, done.stdout, done.stderr)


def result(folder, name, file="report.json"):
    return json.loads((folder / "runs" / name / file).read_bytes())


def test_the_readmes_commands_do_what_it_says(tmp_path):
    for folder in ("configs", "datasets", "scripts"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    # A part of the images takes less time, and its wider intervals make the pass harder. The tutorial runs them all.
    with np.load(images := tmp_path / "datasets/fashion_mnist/test.npz") as arrays:
        part = {name: values[:4256] for name, values in arrays.items()}
    np.savez(images, **part)
    follow(README, tmp_path)

    first, device = result(tmp_path, "quickstart"), result(tmp_path, "compare")
    assert (first["verdict"], first["samples"]["evaluated"]) == ("pass", 4000)
    assert {run["engine"] for run in first["runs"].values()} == {"tvm"}
    findings = device["runs"]["device"]["findings"]
    assert [(one["kind"], one["layer"]) for one in findings] == [("device_fault", "/block2/attention/Mul")]


def test_the_tutorial_leads_from_a_fail_to_a_pass(tmp_path):
    follow((ROOT / "docs/tutorial.md").read_text(), tmp_path)

    first, tuned = result(tmp_path, "first"), result(tmp_path, "tuned")
    assert (first["verdict"], first["runs"]["int8"]["findings"]) == ("fail", [])
    assert first["runs"]["int8"]["outputs"][0]["sqnr_db"] == pytest.approx(28.2, abs=0.2)
    assert result(tmp_path, "first", "sensitivity.json")["layers"][0]["name"] == "/stem/Conv"
    assert (tuned["verdict"], tuned["samples"]["evaluated"], tuned["runs"]["tuned"]["cost"]) == ("pass", 9744, 1)
    data = np.load(ROOT / "datasets/fashion_mnist/test.npz")
    session = onnxruntime.InferenceSession(tmp_path / "deploy/model_qdq.onnx")
    logits = np.concatenate([session.run(None, {"image": x[None].astype("f")})[0] for x in data["image"][:500]])
    assert np.mean(logits.argmax(axis=1) == data["label"][:500]) > 0.88


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`.*?`", "", page.read_text(), flags=re.DOTALL)
    for file, anchor in re.findall(r"\]\((?!https://)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), (file, anchor)
    assert page.name == "README.md" or f"({page.relative_to(ROOT).as_posix()})" in README


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_source_paths_exist(page):
    text = page.read_text()
    paths = re.findall(r"(?<![\w/.-])(?:quantscope|scripts|tests|configs)/[\w/.*-]*[\w/]", text)
    if page.name == "architecture.md":  # its paths are inside the package
        inner = re.findall(r"`(?!quantscope/|scripts/|tests/)(\w+/[\w/.]*)`", text)
        paths += [f"quantscope/{path}" for path in inner]
    assert [path for path in paths if not any(ROOT.glob(path.replace("NAME", "*")))] == []


def test_the_architecture_has_the_sources_packages_and_names():
    text = (ROOT / "docs/architecture.md").read_text()
    contract = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]["contracts"][0]
    rows = re.findall(r"^\| (`.*?`) \|", text.split("\n## ")[1], re.MULTILINE)
    assert [row.replace("`", "").replace(",", " |") for row in rows] == contract["layers"]

    source = "\n".join(path.read_text() for path in (ROOT / "quantscope").rglob("*.py"))
    defined = re.findall(r"^(?:class |def )?(\w+)", source, re.MULTILINE)
    assert set(re.findall(r"`([A-Z_]\w+)`", text)) <= set(defined)
