import csv
import io
import json
import re
import runpy
from pathlib import Path
from xml.etree import ElementTree

import jsonschema
import numpy as np
import pytest
import yaml
from made_up import device, judged, report, row, run
from markdown_it import MarkdownIt
from rich.console import Console
from tiny import normal, save_model

import quantscope
from quantscope.core.names import printable
from quantscope.report import wording
from quantscope.report.diff import print_difference
from quantscope.report.junit import junit_xml
from quantscope.report.markdown import summary_markdown
from quantscope.report.plain_text import markdown_table
from quantscope.report.save import spreadsheet_cell
from quantscope.report.scope import not_checked
from quantscope.report.side_by_side import side_by_side
from quantscope.report.terminal import print_summary
from quantscope.results.difference import Change, Difference
from quantscope.results.files import read_report

ROOT = Path(__file__).parents[2]
RULE = {"layers": "*", "min_sqnr_db": 20}


def printed(one_report, width=80):
    console = Console(file=io.StringIO(), width=width)
    print_summary(one_report, None, console)
    return console.file.getvalue()


def inline_tokens(text):
    blocks = MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse(text)
    return [block.children for block in blocks if block.type == "inline"]


def test_names_stay_text_in_markdown(hostile, hostile_names):
    for name in [*hostile_names, "a|b @c|d `` ~~e~~ &amp; \\| $x$ ![i](u)"]:
        _, cell = inline_tokens(markdown_table(["head"], [[name]]))
        assert {token.type for token in cell} <= {"text", "code_inline"}
        assert "".join(token.content for token in cell).replace("\N{DIVIDES}", "|") == printable(name)
        assert not any(mark in token.content for token in cell if token.type == "text" for mark in ("@", "://", "#1"))
    kinds = {token.type for line in inline_tokens((hostile / "summary.md").read_text()) for token in line}
    assert kinds == {"text", "code_inline", "strong_open", "strong_close"}


def test_names_stay_text_in_xml_csv_and_the_terminal(hostile, hostile_names):
    cases = [case.get("name") for case in ElementTree.parse(hostile / "junit.xml").iter("testcase")]
    assert cases[:-1] == [f"layers {printable(name)}: SQNR at least 90 dB" for name in hostile_names]
    with (hostile / "layers.csv").open(newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    assert f"'{hostile_names[2]}" in [one["name"] for one in rows]
    assert not any(cell.startswith("=") for one in rows for cell in one.values())
    text = printed(read_report(hostile))
    assert "[red]x[/red]" in text
    assert not {"\x1b", "\u202e"} & set(text)


def test_junit_is_red_for_a_deciding_run_that_does_not_pass():
    runs = {
        "good": run(row("c")),
        "bad": run(row("c", 3)),
        "unsure": device(row("c", doubtful=True)),
        "aside": run(row("c", 3)),
    }
    root = ElementTree.fromstring(junit_xml(judged(runs, RULE, signoff={"runs": ["good", "bad", "unsure"]})))
    assert [suite.find("testcase")[0].tag for suite in root] == ["system-out", "failure", "error", "skipped"]
    assert [root.get(key) for key in ("tests", "failures", "errors", "skipped")] == ["4", "1", "1", "1"]
    assert [suite.get("skipped") for suite in root] == ["0", "0", "0", "1"]
    assert ElementTree.fromstring(junit_xml(report(runs))).get("skipped") == "4"


def test_a_near_miss_is_not_rounded_to_the_limit():
    rule = judged({"r": run(row("c", 19.9996))}, RULE).runs["r"].rules[0]
    assert (wording.rule_figure(rule), wording.rule_margin(rule)) == ("19.9996 dB", "-0.0004 dB")


def test_summaries_give_a_traces_answer_and_gaps():
    gaps = {
        "missing_outputs": ["c_out"],
        "unmatched_layers": ["b", "c"],
        "coverage_pct": 33,
        "answer": "Layer a is at fault.",
    }
    trace = report({"board": device(row("a"), outputs=[], trace=gaps)})
    for text in (printed(trace), summary_markdown(trace)):
        assert all(part in text for part in ("Layer a is at fault.", "1 model output", "Not in the trace: 2 layers"))
        assert "Nothing was measured on a device" not in text


def test_the_terminal_folds_a_repeated_blocks_layers():
    blocks = [row(f"/a/very/long/path/to/the/encoder/layer.{n}/attention/Where", 3 + n / 10) for n in range(6)]
    lines = printed(report({"int8": run(*blocks, row("head", 12))})).splitlines()
    assert sum("attention/Where +5 alike" in line for line in lines) == 1
    assert any(line.endswith("head") for line in lines)


@pytest.mark.parametrize("width", [20, 80, 400])
def test_the_terminal_keeps_a_long_name_whole_on_the_line_of_its_figures(width, monkeypatch, capsys):
    name = "model/dense 1/BiasAdd;" * 8 + "end"
    new = judged({"int8": run(row(name, 12.5))}, RULE)
    lines = [line for line in printed(new, width).splitlines() if "BiasAdd" in line]
    assert [name in line and "12.5" in line for line in lines] == [True]
    assert lines[0].startswith(name) if width == 400 else lines[0].endswith(name)

    monkeypatch.setenv("COLUMNS", str(width))
    change = Change(run="int8", kind="layer", subject=name, old="31.5", new="12.5", regression=False)
    print_difference(Difference(old="a", new="b", regression=False, context=[], changes=[change]))
    assert [name in line for line in capsys.readouterr().out.splitlines() if "12.5" in line] == [True]


def test_a_mask_is_not_called_all_zeros(tmp_path):
    text = """m (float[N, 4] x) => (float[N, 4] y, float[N, 4] z) {
        hidden = Less(x, zero)  [mask] m = Where(hidden, low, zero)  [add] s = Add(x, m)  [softmax] y = Softmax(s)
        [dead] z = Mul(x, zero) }"""
    model = save_model(tmp_path, text, zero=np.float32(0), low=np.float32(-1e9))
    np.savez(data := tmp_path / "data.npz", x=normal(12, 4))
    keys = {"data": {"eval": {"arrays": str(data)}}, "schemes": {"half": {"precision": "bf16"}}}
    result = quantscope.evaluate({"model": str(model), "engine": "onnxruntime", **keys})
    notes = {note.text.partition(" in the baseline")[0]: note.names for note in not_checked(result)}
    assert (notes["A mask or not finite"], notes["All zeros"]) == (("mask",), ("dead",))


def test_the_terminal_says_once_what_holds_for_several_runs():
    text = printed(report({name: run(row("c"), notes=["The model is cut."]) for name in ("a", "b")}))
    assert [line for line in text.splitlines() if "is cut" in line] == ["a, b: The model is cut."]


def test_sensitivity_is_shown_only_beside_its_own_plan(passing, result):
    config = passing.parent / "config.yaml"
    quantscope.sensitivity(config, scheme="int8", output=result)
    quantscope.render(result)
    assert "Sensitivity of int8" in (result / "report.html").read_text()
    quantscope.evaluate(config, output=result, overrides=["schemes.int8.per_channel=false"])
    page = (result / "report.html").read_text()
    assert "Sensitivity of" not in page
    assert "sensitivity.json is not shown" in page


def schema(name):
    return json.loads((ROOT / f"schemas/{name}.schema.json").read_text())


def test_the_published_schemas_are_current():
    for path, text in runpy.run_path(str(ROOT / "scripts/write_schemas.py"))["schema_files"]().items():
        assert path.read_text() == text, "run scripts/write_schemas.py"


@pytest.mark.parametrize("path", sorted((ROOT / "configs").glob("*.yaml")), ids=lambda path: path.name)
def test_the_config_schema_takes_the_examples_and_no_misspelled_key(path):
    config = yaml.safe_load(path.read_text())
    validator = jsonschema.Draft202012Validator(schema("config"))
    validator.validate(config)
    assert not validator.is_valid(config | {"schemes": {"int8": {"presicion": "int8"}}})


def test_the_config_schema_takes_short_forms():
    scheme = {"precision": "int8", "calibration": "entropy", "weight_calibration": "mse", "smooth": 0.5}
    config = {
        "model": "m.onnx",
        "metrics": "top1",
        "schemes": {"s": scheme},
        "traces": {"t": {"path": "dump", "inputs": "x.npz", "map": "names.yaml"}},
        "signoff": {"runs": "t", "rules": [RULE]},
    }
    jsonschema.validate(config, schema("config"))


@pytest.mark.parametrize("page", sorted((ROOT / "docs").glob("*.md")), ids=lambda path: path.name)
def test_the_config_schema_takes_the_configs_in_the_docs(page):
    """Most are a part of one. A block with other keys than a config's is a target's profile."""
    whole = {"model": "m.onnx", "data": {"eval": {"arrays": "x.npz"}}, "schemes": {"s": {"precision": "int8"}}}
    validator = jsonschema.Draft202012Validator(schema("config"))
    for block in re.findall(r"```yaml\n(.*?)```", page.read_text(), re.DOTALL):
        if isinstance(part := yaml.safe_load(block), dict) and part.keys() <= quantscope.Config.model_fields.keys():
            validator.validate(whole | part)


@pytest.mark.parametrize(
    ("keys", "is_valid"),
    [
        ({"compare": None, "metrics": None, "traces": None}, True),
        ({"schemes": {"s": {"precision": "int8", "smooth": True, "compile": {"passes": "FoldConstant"}}}}, True),
        ({"signoff": {"rules": [{"outputs": "*", "min_cosine": 1}]}}, True),
        ({"signoff": {"rules": [{"outputs": "*", "min_cosine": 99}]}}, False),
        ({"signoff": {"rules": [{"metric": "top1", "min_relative": 0}]}}, False),
        ({"signoff": {"rules": [{"metric": "top1", "max_drop": -0.01}]}}, False),
    ],
)
def test_the_config_schema_knows_bounds_and_empty_sections(keys, is_valid):
    config = yaml.safe_load((ROOT / "configs/quickstart.yaml").read_text()) | keys
    assert jsonschema.Draft202012Validator(schema("config")).is_valid(config) == is_valid


@pytest.mark.parametrize("delimiter", [",", ";"])
def test_no_cell_is_a_formula_whichever_the_spreadsheets_separator(delimiter):
    text = io.StringIO()
    csv.writer(text).writerow(map(spreadsheet_cell, ["a", "a;=1+1", "b\n=2+2", 'c;"@x"', " -1", ["d", "e; +1"]]))
    cells = [cell for line in csv.reader(text.getvalue().splitlines(), delimiter=delimiter) for cell in line]
    assert not [cell for cell in cells if cell.strip(' "').startswith(("=", "+", "-", "@"))]


def test_a_pass_says_what_it_does_not_cover():
    result = judged({"board": device(row("c"), trace={"reference": "pc"})}, RULE)
    assert "compared with the trace pc, not with fp32" in wording.headline(result)
    assert "1 of 3 tensors in board" in wording.partial_passes(result)[0]


def test_a_report_meets_its_schema(passing):
    contents = json.loads((passing / "report.json").read_text())
    validator = jsonschema.Draft202012Validator(schema("report"))
    validator.validate(contents)
    jsonschema.validate(contents["config"], schema("config"))
    assert not validator.is_valid(contents | {"verdict": "maybe"})


def figures_of(*outputs):
    return {line.label: line.cells[0].value for line in side_by_side(report({"int8": run(outputs=list(outputs))}))}


def test_no_output_hides_a_worse_one_of_integers():
    right, wrong = row("a", None, status="exact", equal_pct=100), row("b", None, equal_pct=10)
    assert figures_of(right, wrong) == {"worst output": "10.0% equal"}
    assert figures_of(row("c", 45), right, wrong) == {"worst output": "45.0 dB", "integer outputs": "10.0% equal"}


@pytest.mark.parametrize(("share", "text"), [(99.97, ">99.9%"), (100, "100.0%"), (99.9, "99.9%"), (0.01, "<0.1%")])
def test_a_share_is_not_rounded_to_all_or_none(share, text):
    assert figures_of(row("a", within_tolerance_pct=share))["in tolerance"] == text
    assert figures_of(row("a", None, equal_pct=share))["output SQNR"] == f"{text} equal"


def test_the_summary_has_a_trace_s_notes():
    text = summary_markdown(report({"board": device(row("a"), notes=["This is the simulator."])}))
    assert "board: This is the simulator." in text
