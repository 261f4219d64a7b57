"""A printed fix, pasted as its label says, gives the scheme that the finding measured."""

import io
import re

import pytest
import yaml
from made_up import report, row, run
from markdown_it import MarkdownIt
from rich.console import Console

from quantscope import Finding, InputError
from quantscope.config.root import load_config
from quantscope.config.scheme import Scheme
from quantscope.config.yaml_syntax import parse_yaml
from quantscope.report.fix_text import fixed_schemes
from quantscope.report.markdown import summary_markdown
from quantscope.report.terminal import print_summary

METHOD = {"method": "percentile", "percentile": 99.9}
NAMES = ["*", "1e3", "007", "no", "null", "a: b #c", "```", "é\xa0\u202e\x1b\n", "x y;" * 70]
SCHEMES = [
    {"precision": "int8"},
    {"precision": "int8", "activations": "int16", "calibration": "mse", "equalize": True},
    {"precision": "int8", "layers": [{"op": "Conv", "calibration": "mse"}, {"match": "a", "precision": "int16"}]},
]
FIXES = [
    {"clamp_masks": -20.0},
    {"precision": "int16", "calibration": {"method": "minmax", "headroom": 2.0}},
    {"layers": [{"match": "a", "precision": "int16"}, {"match": "b", "range": [-1e-05, 3e20]}]},
    {"layers": [{"match": "a", "calibration": METHOD}, {"match": "b", "calibration": METHOD}]},
    {"layers": [{"match": name, "precision": "fp32"} for name in NAMES]},
]


def in_terminal(made):
    print_summary(made, None, Console(file=(file := io.StringIO()), width=60))
    return re.search(r"Fix: paste (.*):\n((?:    .*\n)+)", file.getvalue()).groups()


def in_markdown(made):
    tokens = MarkdownIt().parse(summary_markdown(made))
    label = next(one for one in tokens if "Fix: paste" in one.content)
    return "".join(one.content for one in label.children), next(one.content for one in tokens if one.type == "fence")


def read(text):
    return Scheme.model_validate(parse_yaml(text, "config.yaml")[0]["schemes"]["mine"])


@pytest.mark.parametrize("keys", SCHEMES)
@pytest.mark.parametrize("fix", FIXES)
def test_a_pasted_fix_is_the_merged_scheme(keys, fix):
    scheme = Scheme.model_validate(keys)
    finding = Finding(kind="clipping", severity="error", layer="a", message="It clips.", fix=fix)
    made = report({"mine": run(row("a"), findings=[finding])})
    made.config["schemes"] = {"mine": scheme.model_dump(mode="json")}
    for label, text in (in_terminal(made), in_markdown(made)):
        replaced = re.findall(r"\w+", label.partition("in place of")[2])
        kept = yaml.safe_dump({key: value for key, value in keys.items() if key not in replaced})
        own = "".join(f"    {line}\n" for line in kept.splitlines() if line != "{}")
        assert read(f"schemes:\n  mine:\n{own}{text}") == scheme.merged(fix)
        assert not re.search("[{&]", text)
    assert read("\n  ".join(["schemes:", *fixed_schemes(made)])) == scheme.merged(fix)


def test_a_fix_under_a_scheme_in_braces_gets_advice():
    with pytest.raises(InputError, match=r"line 3.*Take the braces away"):
        parse_yaml("schemes:\n  int8: {precision: int8}  # mine\n    equalize: true\n", "config.yaml")


@pytest.mark.parametrize("fix", ["layers:\n      - {op: Conv, precision: int16}", "calibration: {method: mse}"])
def test_a_fix_in_a_config_that_is_indented_by_four_gets_advice(tmp_path, fix):
    (tmp_path / "model.onnx").touch()
    (tmp_path / "data.npz").touch()
    schemes = f"schemes:\n    equalize:\n        precision: int8\n    {fix}\n"
    (path := tmp_path / "config.yaml").write_text(
        f"model: model.onnx\ndata: {{eval: {{arrays: model.onnx}}}}\n{schemes}"
    )
    with pytest.raises(InputError, match=f"`{fix.partition(':')[0]}` is a scheme's key. Indent it"):
        load_config(path)
