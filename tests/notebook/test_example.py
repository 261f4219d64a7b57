"""The example notebook's cells run, in order and in one namespace."""

import json
from pathlib import Path

import pytest

NOTEBOOK = Path(__file__).parents[2] / "examples/notebook.ipynb"


def test_the_example_runs_and_writes_nothing(monkeypatch):
    monkeypatch.chdir(NOTEBOOK.parent)
    files, names = sorted(Path().iterdir()), {"__name__": "__main__"}
    for cell in json.loads(NOTEBOOK.read_text())["cells"]:
        if cell["cell_type"] == "code":
            assert cell["outputs"] == []
            exec("".join(cell["source"]), names)
    assert names["report"].baseline.metrics["top1"] > 0.85
    assert names["sqnr_db"] == pytest.approx(names["layer"]["worst_sample_sqnr_db"], abs=0.01)
    assert names["own"].runs["int8"].metrics["margin"].samples == 270
    assert sorted(Path().iterdir()) == files
