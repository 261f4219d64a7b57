"""The README's commands run, and the manual's links lead somewhere."""

import json
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from tiny import reference_outputs

ROOT = Path(__file__).resolve().parent.parent
README = (ROOT / "README.md").read_text()
PROGRAMS = {"quantscope": [sys.executable, "-m", "quantscope"], "python": [sys.executable]}


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", README, re.DOTALL)


def commands():
    """Without those that install or run these tests, which `.ci/run` covers."""
    for line in "".join(blocks("sh")).splitlines():
        for command in line.split(" && "):
            program, *arguments = shlex.split(command.removeprefix(".venv/bin/"))
            if program not in ("python3", "pip", "bash"):
                yield [*PROGRAMS[program], *arguments]
    yield from ([sys.executable, "-c", block] for block in blocks("python"))


def test_the_readmes_commands_do_what_it_says(tmp_path):
    for folder in ("configs", "datasets", "scripts"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    for command in commands():
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
        assert done.returncode == 0, (command, done.stdout, done.stderr)

    first, tuned, device = (
        json.loads((tmp_path / "runs" / name / "report.json").read_bytes())
        for name in ("quickstart", "tuned", "compare")
    )
    assert (first["verdict"], first["samples"]["evaluated"], tuned["verdict"]) == ("pass", 9744, "pass")
    assert {run["engine"] for run in first["runs"].values()} == {"tvm"}
    findings = device["runs"]["device"]["findings"]
    assert [(one["kind"], one["layer"]) for one in findings] == [("device_fault", "/block2/attention/Mul")]
    data = np.load(ROOT / "datasets/fashion_mnist/test.npz")
    (logits,) = reference_outputs(tmp_path / "runs/deploy/model_qdq.onnx", {"image": data["image"][:500].astype("f")})
    assert np.mean(logits.argmax(axis=1) == data["label"][:500]) > 0.88


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))], ids=lambda page: page.name
)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`.*?`", "", page.read_text(), flags=re.DOTALL)
    for file, anchor in re.findall(r"\]\((?!https://)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), (file, anchor)
    assert page.name == "README.md" or f"(docs/{page.name})" in README
