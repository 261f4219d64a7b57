"""The page in headless Chromium. These tests are skipped where there is none on PATH."""

import html
import json
import re
import shutil
import subprocess

import numpy as np
import pytest
import yaml
from made_up import device, outline, report, row, run
from tiny import normal

import quantscope
from quantscope import Finding
from quantscope.compare.plots import TensorPlot, plot_arrays
from quantscope.compare.statistics import ErrorStatistics
from quantscope.core.encoding import Encoding
from quantscope.core.tensor import Tensor
from quantscope.report.page.render import render_page
from quantscope.report.result import SavedResult
from quantscope.results.along_time import AlongTime, StepSpan
from quantscope.results.files import read_report

ROWS = "#layer-table tbody tr"


def listed(page):
    return page.locator(f"{ROWS} td.name").all_inner_texts()


def chosen(page):
    return page.inner_text("#detail h3")


def large_result(layers, runs):
    """Every layer has all three plots at their full size."""
    values, encoding = normal(1, 128, 200), Encoding.of(np.int8, 0.03)
    tensor, plot, statistics = Tensor(encoding.quantize(values), encoding), TensorPlot(), ErrorStatistics()
    plot.update(values, tensor)
    statistics.update(values, tensor, axis=1)
    names = [
        f"/model/encoder/layers.{number // 20}/self_attention/part{number % 20}/MatMul" for number in range(layers)
    ]
    keys = ("sqnr_db", "local_sqnr_db", "worst_channel_sqnr_db", "within_tolerance_pct", "clipped_pct", "max_abs_error")
    figures = np.random.default_rng(0).uniform(10, 50, (layers, len(keys))).tolist()
    rows = [
        row(name, worst_channel=3, **dict(zip(keys, own, strict=True)))
        for name, own in zip(names, figures, strict=True)
    ]
    tensors = [one.tensor for one in rows]
    arrays = plot_arrays("", dict.fromkeys(tensors, plot), dict.fromkeys(tensors, statistics))
    details = {f"run{number}{key}": array for number in range(runs) for key, array in arrays.items()}
    return SavedResult(report({f"run{number}": run(*rows) for number in range(runs)}), details | outline(names))


def test_the_first_screen_has_the_verdict_the_rules_and_the_figures(visit, passing):
    page, int8 = visit(passing), read_report(passing).runs["int8"]
    assert page.inner_text("#verdict .word") == "PASS"
    assert f"margin {int8.rules[1].figure - 15:+.1f} dB" in page.inner_text("#rules")
    assert f"{int8.metrics['top1'].delta_ci[0]:+.4f}" in page.inner_text("#figures")
    for part in ("#runs", "#findings"):
        box = page.locator(part).bounding_box()
        assert box["y"] + box["height"] < 860
    assert page.evaluate("[...document.images].map((image) => image.naturalWidth)") == [8] * len(int8.shifts.flips)


def test_the_table_sorts_searches_and_switches_runs(visit, passing):
    page, runs = visit(passing), read_report(passing).runs
    by_sqnr = [one.name for one in sorted(runs["int8"].layers, key=lambda one: one.sqnr_db)]
    page.click("#layer-table th >> text=SQNR, dB")
    assert listed(page) == by_sqnr
    page.click("#layer-table th >> text=SQNR, dB")
    figures = {one.name: one.sqnr_db for one in runs["int8"].layers}
    assert figures[listed(page)[0]] == pytest.approx(figures[by_sqnr[-1]])  # a Flatten ties with its input
    page.fill("#search", "RELU2")
    assert (listed(page), chosen(page)) == (["add"], "add")
    page.click("#run-tabs >> text=int16")
    wide = next(one for one in runs["int16"].layers if one.name == "add")
    assert f"{wide.sqnr_db:.1f} dB on 8 samples" in page.inner_text("#detail")
    page.fill("#search", "no such layer")
    assert (listed(page), page.inner_text("#pager")) == ([], "No layer matches.")


def test_a_click_on_the_chart_or_a_row_shows_that_layer(visit, passing):
    page = visit(passing)
    box = page.locator("#cumulative svg").bounding_box()
    page.click("#cumulative svg", position={"x": box["width"] - 30, "y": 80})
    assert chosen(page) == "fc"
    page.click("#layer-table th >> text=#")
    page.click(f"{ROWS} >> text=conv1")
    assert "conv1, relu1" in page.inner_text("#detail")
    assert page.locator("#detail svg").count() == 3
    assert (page.locator("#detail .edge").count(), page.locator("#detail .bars, #detail .worst").count()) == (2, 8)
    page.keyboard.press("ArrowDown")
    assert chosen(page) == "conv2"
    page.click("#legend >> text=int16")
    assert page.locator("#cumulative .trend").count() == 1


def test_the_page_unpacks_the_plots_that_were_saved(visit, passing):
    page, details = visit(passing), np.load(passing / "details.npz")
    plot = page.evaluate("unpack(JSON.parse(byId('data').textContent).runs[0].rows[1][4])")
    counts = details["int8/plots/counts"][1, :, : len(plot["shares"][0])]
    assert np.allclose(plot["shares"], counts / counts[0].sum(), rtol=0.05)
    saved = read_report(passing).runs["int8"].layers[1]
    assert plot["covered"] == pytest.approx([(code - saved.zero_point) * saved.scale for code in (-128, 127)])
    assert np.allclose(plot["points"], details["int8/plots/points"][1].T, atol=1e-3)
    assert np.allclose(plot["channelDb"], details["int8/plots/channel_sqnr_db"][1, :8], atol=0.1)


def test_names_stay_text(visit, hostile, hostile_names):
    embedded = re.search(r'type="application/json">(.*?)</script>', (hostile / "report.html").read_text())[1]
    assert "<" not in embedded
    assert set(hostile_names) < {one["name"] for one in json.loads(embedded)["tensors"]}
    page = visit(hostile)
    for one in page.locator(ROWS).all():
        one.click()
    page.hover("#local svg")
    page.hover("#canvas .marked.box")
    name = chosen(page)
    page.reload()
    assert chosen(page) == name
    assert set(hostile_names[:4]) < set(listed(page))
    assert page.locator("img, b:text-is('bold')").count() == 0
    assert "\u202e" not in page.inner_text("body")


def test_a_finding_leads_to_its_layer_in_a_trace_without_outputs(visit, tmp_path, hostile_names):
    name = hostile_names[-1]
    fault = Finding(kind="device_fault", severity="error", layer=name, message="Far off.")
    layers = row("a", None, status="nonfinite"), row(name, 5, trace_name="t7", matched_by="value", doubtful=True)
    board = device(*layers, outputs=[], findings=[fault], trace={"missing_outputs": ["y"]})
    (tmp_path / "report.html").write_text(
        render_page(SavedResult(report({"int8": run(row("a")), "board": board}))), "utf-8"
    )
    page = visit(tmp_path)
    page.click("#run-tabs >> text=int8")
    page.click("#findings .finding a")
    assert "t7, by value: doubtful" in page.inner_text("#detail")
    assert page.locator("#cumulative .ring").count() == 1


@pytest.fixture(scope="module")
def tuned(passing, tmp_path_factory):
    """A folder after `sensitivity`, `tune`, and `eval` of tuned.yaml, with what the first two returned."""
    config, folder = passing.parent / "config.yaml", tmp_path_factory.mktemp("tuned")
    keys = {"scheme": "int8", "output": folder, "overrides": ["tune.min_sqnr_db=40"]}
    sensitivity, tuning = quantscope.sensitivity(config, **keys), quantscope.tune(config, **keys)
    quantscope.evaluate(folder / "tuned.yaml", output=folder)
    return folder, sensitivity, tuning


def test_the_tuned_schemes_page_keeps_the_sensitivity_and_names_the_changed_layers(visit, tuned):
    folder, sensitivity, tuning = tuned
    page = visit(folder)
    assert page.inner_text("#sensitivity h2") == "Sensitivity of int8, before tuning"
    page.click("#sensitivity a")
    assert chosen(page) == sensitivity.layers[0].name
    assert page.get_attribute("#tuning-curve .dots", "d").count("M") == len(tuning.curve)
    raised = {one.name for one in read_report(folder).runs["tuned"].layers if one.precision != "int8"}
    raised -= {"pool", "flatten"}  # these follow their inputs
    named = page.locator("#changed tr:has-text('precision') a").all_inner_texts()
    assert raised
    assert set(named) == raised


def test_every_axis_has_a_title(visit, tuned, long):
    script = "charts => charts.map((one) => [...one.querySelectorAll('.axis')].map((axis) => axis.textContent))"
    page = visit(tuned[0])
    page.fill("#search", "conv1")
    titles = page.eval_on_selector_all(".chart > svg", script)
    assert len(titles) == 9  # two of the network, the tuning curve, and a layer's three in two places
    titles.append(visit(long).locator("#time .axis").all_text_contents())
    assert all(len(pair) == 2 and all(pair) for pair in titles)


def test_the_page_fits_a_phone(visit, tuned, hostile, passing):
    spill = """[document.documentElement, ...document.querySelectorAll('.scroll, .card')]
        .map((one) => one.scrollWidth - one.clientWidth)"""
    shrinking = "all => all.map((one) => one.getBoundingClientRect().width / one.viewBox.baseVal.width)"
    for folder in (tuned[0], hostile, passing):
        page = visit(folder, width=360)
        assert max(page.evaluate(spill)) == 0
        assert min(page.eval_on_selector_all(".chart > svg", shrinking)) > 0.95


@pytest.fixture(scope="module")
def long(tmp_path_factory):
    """Two runs of 60 layers, in which all that a screen shortens is long. The board has every third layer."""
    names = [f"/block{number // 10}/unit{number}" for number in range(60)]
    layers = [
        row(name, 20 + number, op="Add" if number % 2 else "Conv", precision="int16" if number < 6 else "int8")
        for number, name in enumerate(names)
    ]
    layers[7] = row(names[7], None, op="Add", status="zero_reference", masked_pct=50.0)
    findings = [
        Finding(kind="clipping", severity="warning", layer=name, message=f"{name} clips.") for name in names[:4]
    ]
    findings.append(Finding(kind="outliers", severity="warning", layer=names[9], message="A long tail."))
    spans = [StepSpan(first_step=step, last_step=step, sqnr_db=40 - step) for step in (1, 2)]
    host = run(
        *layers,
        findings=findings,
        along_time=[AlongTime(tensor="y", is_state=False, spans=spans)],
        uncompared_layers=[f"twinless{number}" for number in range(230)],
    )
    board = device(*(row(name, 10.0) for name in names[::3]))
    result = SavedResult(report({"host": host, "a & b=#c": board}), outline(names))
    (folder := tmp_path_factory.mktemp("long")).joinpath("report.html").write_text(render_page(result), "utf-8")
    return folder


def test_the_table_filters_by_operator_precision_and_finding(visit, long):
    page = visit(long)
    page.select_option("#filter-precision", "int16")
    assert listed(page) == [f"/block0/unit{number}" for number in range(6)]
    page.select_option("#filter-op", "Add")
    page.select_option("#filter-finding", "clipping")
    assert listed(page) == ["/block0/unit1", "/block0/unit3"]
    assert "2 of the 60 layers of host, by operator Add, precision int16, finding clipping" in page.inner_text(
        "#listed"
    )
    page.click("#listed a")
    page.select_option("#filter-finding", "any")
    assert len(listed(page)) == 5
    page.click("#listed a")
    page.fill("#search", "unit7")
    assert "a mask" in page.inner_text(ROWS)


def test_the_address_brings_back_the_view(visit, long):
    def view():
        state = [page.input_value("#search"), page.inner_text("#run-tabs [aria-pressed=true]"), chosen(page)]
        return [*state, listed(page), page.locator("#cumulative .trend").count()]

    page = visit(long)
    page.click("#legend >> text=host")
    page.click("#run-tabs >> text=a & b=#c")
    page.fill("#search", "/block unit")
    page.click("#layer-table th >> text=Layer")
    page.click("#layer-table th >> text=Layer")
    page.click(f"{ROWS} >> text=unit33")
    before, address = view(), page.url
    page.goto("about:blank")
    page.goto(address)
    assert view() == before
    assert before[:3] == ["/block unit", "a & b=#c", "/block3/unit33"]
    assert 0 <= page.locator(f"{ROWS}.chosen").bounding_box()["y"] < 860

    page.click("#findings .finding a")
    assert chosen(page) == "/block0/unit0"
    page.go_back()
    page.wait_for_selector("#detail h3:has-text('unit33')")
    page.goto(address.replace("unit33", "<b>gone") + "&sort=x&colour=constructor&open=9999.1&from=1e9&box=70000")
    assert "“/block3/<b>gone” in a & b=#c" in page.inner_text("#lost:visible")


def test_back_returns_to_the_top_of_the_page(visit, long):
    page = visit(long)
    page.click("nav >> text=Layers")
    assert page.evaluate("scrollY") > 0
    page.go_back()
    page.wait_for_function("() => scrollY === 0")


def test_long_names_fit_a_phone_and_keep_their_spaces(visit, tmp_path):
    made = report({"x" * 100: run(row("two  spaces"))})
    (tmp_path / "report.html").write_text(render_page(SavedResult(made)), "utf-8")
    page = visit(tmp_path, width=360)
    assert (page.evaluate("document.documentElement.scrollWidth"), chosen(page)) == (360, "two  spaces")


def test_tab_moves_the_focus_and_enter_chooses(visit, long):
    page = visit(long)
    page.click(f"{ROWS} >> nth=0")
    page.keyboard.press("Tab")
    page.keyboard.press("Tab")
    assert (page.inner_text(":focus td.name"), chosen(page)) == ("/block0/unit2", "/block0/unit0")
    page.keyboard.press("Enter")
    assert (page.inner_text(":focus td.name"), chosen(page)) == ("/block0/unit2", "/block0/unit2")


def test_a_click_on_the_chart_never_opens_a_hidden_run(visit, long):
    page = visit(long)
    page.click("#legend >> text=host")
    width = page.locator("#cumulative svg").bounding_box()["width"]
    # At the last layer, which only the hidden run has.
    page.click("#cumulative svg", position={"x": width - 16, "y": 30})
    assert (page.inner_text("#run-tabs [aria-pressed=true]"), chosen(page)) == ("a & b=#c", "/block5/unit57")


@pytest.mark.skipif(not shutil.which("pdftotext"), reason="there is no pdftotext on PATH")
def test_the_printed_page_has_every_row_and_list_and_says_what_is_filtered(visit, long):
    def sheets():
        text = subprocess.run(["pdftotext", "-layout", "-", "-"], input=page.pdf(), capture_output=True, check=True)
        return [" ".join(one.split()) for one in text.stdout.decode().split("\f")[:-1]]

    page = visit(long)
    page.fill("#search", "int8")
    printed = sheets()
    whole, a_row = " ".join(printed), r"/block\d/unit\d+ (?:Add|Conv) int8"
    assert len(re.findall(a_row, whole)) == 54 + 20
    assert "Filtered to 54 of the 60 layers of host, by the search “int8”" in whole
    assert len(set(re.findall(r"twinless\d+", whole))) == 230
    assert "A long tail." in whole
    with_rows = [one for one in printed if re.search(a_row, one)]
    assert len(with_rows) > 1
    assert all(re.search(r"Layer of .{4,8}, filtered Operator", one) for one in with_rows)
    assert all("quantscope · model.onnx" in one for one in printed)
    assert (len(listed(page)), page.locator("#findings details[open]").count()) == (25, 0)


def test_a_fix_from_the_page_makes_a_valid_config(visit, tmp_path, hostile_names):
    own, fix = {"match": "a", "precision": "int16"}, {"layers": [{"match": hostile_names[-1], "precision": "fp32"}]}
    finding = Finding(kind="clipping", severity="error", layer="a", message="It clips.", fix=fix)
    made = report({"int8": run(row("a"), findings=[finding])})
    made.config["schemes"] = {"int8": {"precision": "int8", "layers": [own]}}
    (tmp_path / "report.html").write_text(render_page(SavedResult(made)), "utf-8")
    page = visit(tmp_path)
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    assert "under schemes.int8, in place of its layers" in page.inner_text(".finding")
    page.click(".finding button")
    pasted = "schemes:\n  int8:\n    precision: int8\n" + page.evaluate("navigator.clipboard.readText()")
    expected = {"int8": {"precision": "int8", "layers": [own, *fix["layers"]]}}
    assert yaml.safe_load(pasted) == {"schemes": expected}
    # Where a page has no clipboard, its reader selects the text.
    assert pasted.endswith(f"int8\n{page.text_content('.finding pre')}")
    assert yaml.safe_load("schemes:\n" + page.text_content("#fixed-schemes pre")) == {"schemes": expected}


def test_the_page_works_in_a_sandboxed_frame(visit, passing):
    page = visit(passing)
    page.goto("about:blank")
    text = (passing / "report.html").read_text("utf-8").replace("<head>", '<head><base href="about:srcdoc">', 1)
    page.set_content(
        f'<iframe sandbox="allow-scripts" width="1300" height="800" srcdoc="{html.escape(text)}"></iframe>'
    )
    frame = page.frame_locator("iframe")
    frame.locator("nav >> text=Layers").click()
    frame.locator(f"{ROWS} >> text=conv2").click()
    assert frame.locator("#graph-panel h3").inner_text() == "conv2"


def test_2000_layers_make_a_light_page(visit, tmp_path):
    result = large_result(2000, runs=3)
    (tmp_path / "report.html").write_text(render_page(result), "utf-8")
    assert (tmp_path / "report.html").stat().st_size < 15e6
    page = visit(tmp_path)
    page.click("#pager >> text=Next")
    ranked = sorted(result.report.runs["run0"].layers, key=lambda one: one.local_sqnr_db)
    assert listed(page) == [one.name for one in ranked[25:50]]
    page.fill("#search", ranked[-1].name)
    assert (chosen(page), page.locator("#detail svg").count()) == (ranked[-1].name, 3)
    assert page.locator("*").count() < 2500


def test_plots_give_way_to_keep_the_size_with_many_runs():
    assert len(render_page(large_result(2000, runs=10)).encode()) < 15e6


def test_the_layer_table_fits_a_laptops_screen(visit, passing):
    page = visit(passing)
    page.set_viewport_size({"width": 1280, "height": 800})
    page.evaluate("document.querySelector('#layer-table tbody td:nth-child(3)').textContent = 'LayerNormalization'")
    assert (
        page.evaluate("(box => box.scrollWidth - box.clientWidth)(document.querySelector('#layer-table').parentNode)")
        == 0
    )
