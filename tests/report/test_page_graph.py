"""The page's graph, and its tables by block, in headless Chromium."""

import shutil
import sys
from pathlib import Path

import pytest
from made_up import device, outline, report, row, run
from tiny import config_for, normal, small_cnn

import quantscope
from quantscope import Finding
from quantscope.report.page.render import render_page
from quantscope.report.result import SavedResult
from quantscope.report.wiring import Vertex, Wiring
from quantscope.results.inspection import PlacedLayer
from quantscope.results.trace import DeviceSummary
from quantscope.results.tuning import LayerSensitivity, Sensitivity

STEPS = ("attention/query", "attention/key", "attention/scores", "add")
NAMES = [f"/net/layer.{block}/{step}" for block in range(12) for step in STEPS]
ROWS = "#layer-table tbody tr"


@pytest.fixture(scope="module")
def blocks(tmp_path_factory):
    """Twelve residual blocks at 50 dB, then a decoder on the host. Blocks 1 to 5 each have something odd."""
    vertices = [Vertex(name="x", op="Input", tensors=["x_out"])]
    for position, name in enumerate(NAMES, 1):
        stream = position - 1 - (position - 1) % 4
        sources = [[stream], [stream], [stream + 1, stream + 2], [stream, stream + 3]][(position - 1) % 4]
        vertices.append(Vertex(name=name, op="Conv", tensors=[f"{name}_out"], sources=sources))
    vertices.append(Vertex(name="/decode", op="Mul", kind="host", tensors=["y"], sources=[48]))
    odd = {
        NAMES[5]: {"local_sqnr_db": 15.0},
        NAMES[9]: {"local_sqnr_db": None},
        NAMES[13]: {"status": "nonfinite"},
        NAMES[14]: {"local_sqnr_db": 45.0},
        NAMES[17]: {"precision": "w4a8"},
    }
    layers = [row(name, 35.0, **{"local_sqnr_db": 50.0} | odd.get(name, {})) for name in ("x", *NAMES)]
    scheme = run(
        *layers,
        plan_hash="plan",
        findings=[Finding(kind="clipping", severity="error", layer=NAMES[5], message="It clips.")],
        cpu_layers=[PlacedLayer(name=NAMES[21], op="Conv", placement="cpu", reason="Too wide.", macs=1)],
    )
    board = device(*(row(name, 70.0) for name in NAMES[:5]))
    shares = [
        LayerSensitivity(**row(NAMES[place]).model_dump(), noise_share=share)
        for place, share in ((5, 0.4), (8, 0.35), (9, 0.25))
    ]
    figures = {"samples": 8, "tensors": ["y"], "sqnr_db": 20, "summed_sqnr_db": 20}
    sensitivity = Sensitivity(scheme="int8", plan_hash="plan", exhaustive=True, layers=shares, **figures)
    details = outline(["x", *NAMES]) | Wiring(vertices=vertices, is_placed=True).to_arrays()
    result = SavedResult(report({"int8": scheme, "board": board}), details, sensitivity=sensitivity)
    (folder := tmp_path_factory.mktemp("blocks")).joinpath("report.html").write_text(render_page(result), "utf-8")
    return folder


def box(name):
    return f'#canvas [aria-label^="{name},"]'


def tones(page):
    """Of the boxes that are drawn, in order."""
    return page.eval_on_selector_all("#canvas .box", r"all => all.map((one) => one.classList[1].slice(5))")


def test_a_folded_block_looks_as_bad_as_its_worst_layer(visit, blocks):
    page = visit(blocks)
    assert tones(page) == ["db4", "db4", "db1", "unknown", "invalid", *["db4"] * 8, "host"]
    assert "worst 15.0 dB" in page.text_content(box("net/layer.1"))
    assert page.locator("#canvas .alert").count() == page.locator(f"{box('net/layer.1')} .alert").count() == 1
    page.click("text=Cumulative error")
    assert tones(page) == [*["db3"] * 4, "invalid", *["db3"] * 8, "host"]
    page.click("#colourings >> text=Precision")
    assert tones(page) == [*["bits8"] * 5, "bits4", *["bits8"] * 7, "host"]
    page.click("#colourings >> text=Placement")
    assert tones(page) == ["plain", *["accelerator"] * 5, "cpu", *["accelerator"] * 6, "host"]
    page.click("#graph-runs >> text=board")
    assert tones(page) == ["plain", *["unknown"] * 12, "host"]
    page.click("text=Cumulative error")
    assert tones(page) == ["unknown", "db5", *["unknown"] * 11, "host"]


def test_the_graph_the_table_and_the_findings_lead_to_each_other(visit, blocks):
    page = visit(blocks)
    page.fill("#search", "layer.0")
    page.click(box("net/layer.11"))
    page.click(box(NAMES[47]))
    assert page.inner_text(f"{ROWS}.chosen td.name") == page.inner_text("#detail h3") == NAMES[47]
    assert page.locator("#graph-panel dt:text-is('Reads') + dd a").all_inner_texts() == [NAMES[43], NAMES[46]]

    page.click(f"{ROWS} >> text=layer.10/attention/key")
    assert page.get_attribute("#canvas .box.marked", "aria-label").startswith(NAMES[41])
    page.click("#findings >> text=in the graph")
    address = page.url
    page.goto("about:blank")
    page.goto(address)
    own, canvas = (page.locator(one).bounding_box() for one in (f"{box(NAMES[5])}.marked", "#canvas"))
    assert 0 < canvas["y"] < own["y"] < canvas["y"] + canvas["height"] < 860
    page.click("#graph-panel >> text=Go to the finding")
    assert "It clips." in page.inner_text(":focus")

    page.goto(f"{address.partition('#')[0]}#graph?layer={NAMES[30]}")
    page.wait_for_selector(f"{box(NAMES[30])}.marked")
    page.fill("#find", "layer.5 key")
    page.press("#find", "Enter")
    assert "CPU: Too wide." in page.inner_text("#graph-panel")


def test_a_link_to_a_neighbour_keeps_the_focus_in_the_panel(visit, blocks):
    page = visit(blocks)
    page.press("#graph-panel dt:text-is('Read by') + dd a", "Enter")
    assert page.inner_text("#graph-panel:focus h3") == NAMES[6]


def chain_page(visit, folder, one):
    """Of a run on the layers a, b, c and d, one after the other."""
    vertices = [
        Vertex(name=name, op="Conv", nodes=[name, f"{name}_relu"], tensors=[f"{name}_out"], sources=[*range(at)][-1:])
        for at, name in enumerate("abcd")
    ]
    vertices.append(Vertex(name="d_out", op="Output", kind="output", sources=[3]))
    result = SavedResult(report({"run": one}), outline("abcd") | Wiring(vertices=vertices).to_arrays())
    (folder / "report.html").write_text(render_page(result), "utf-8")
    return visit(folder)


def test_every_fallback_of_a_device_is_coloured_or_listed(visit, tmp_path):
    nodes = ["a_relu", "b_out (ADD)", "Identity_int8 (SOFTMAX)", "fused_17 (Erf)"]
    summary = DeviceSummary(runner="litert", samples=8, cpu_nodes=nodes)
    page = chain_page(visit, tmp_path, device(row("c"), row("d", trace_name="Identity_int8"), device=summary))
    page.click("#colourings >> text=Placement")
    assert tones(page) == ["cpu", "cpu", "unknown", "cpu", "plain"]
    assert "matched to no box: 1 node (fused_17 (Erf))" in page.inner_text("#graph-key")
    assert page.inner_text("#listed") == "All 2 layers of run. Not measured in this run: 2 more layers."


def test_an_output_that_breaks_after_the_compared_samples_shows(visit, tmp_path):
    layers = [row(name, 50.0, local_sqnr_db=50.0) for name in "abcd"]
    page = chain_page(visit, tmp_path, run(*layers, outputs=[row("d", 50.0, status="nonfinite", samples=400)]))
    assert tones(page) == [*["db4"] * 3, "invalid", "invalid"]
    assert "nonfinite" in page.inner_text(f"{ROWS} >> nth=0")
    page.click(box("d"))
    assert page.inner_text("#detail dt:text-is('As an output') + dd") == "nonfinite on 400 samples"


@pytest.mark.parametrize("fault", ["did not load", "could not lay out"])
def test_a_result_outlives_a_failure_of_graphviz(tmp_path, monkeypatch, caplog, fault):
    with monkeypatch.context() as broken:
        if fault == "did not load":
            broken.setitem(sys.modules, "pygraphviz", None)
        else:
            broken.setattr("quantscope.report.page.layout._STYLE", "} {")
        quantscope.evaluate(config_for(small_cnn(tmp_path), {"x": normal(2, 3, 8, 8)}), output=tmp_path / "out")
    assert f"the page has no graph. Graphviz {fault}" in caplog.text
    assert f"There is no graph. Graphviz {fault}" in (tmp_path / "out/report.html").read_text("utf-8")
    quantscope.render(tmp_path / "out")
    assert 'id="canvas"' in (tmp_path / "out/report.html").read_text("utf-8")


def test_open_blocks_leave_no_boxes_on_each_other(visit, blocks):
    page = visit(blocks)
    page.click("#open-all")
    script = "all => all.map((one) => one.getBoundingClientRect().toJSON())"
    boxes = page.eval_on_selector_all("#canvas .body", script)
    assert len(boxes) == 50 + 24
    for number, one in enumerate(boxes):
        for other in boxes[:number]:
            sides = (("left", "right"), ("top", "bottom"))
            assert any(one[end] <= other[start] or other[end] <= one[start] for start, end in sides)
    page.click(box("net/layer.1"))
    assert page.locator("#canvas .body").count() == 50 + 24 - 5


def test_the_table_and_the_sensitivity_group_by_block(visit, blocks):
    page = visit(blocks)
    page.check("#group-layers")
    assert page.locator(f"{ROWS}.block td.name").all_inner_texts()[:2] == ["net/layer.3", "net/layer.1"]
    assert page.locator(f"{ROWS}.block >> nth=1 >> td").all_inner_texts()[2:6] == ["4 layers", "int8", "35.0", "15.0"]
    assert page.locator(f"{ROWS}.block >> nth=0 >> td").all_inner_texts()[4:6] == ["nonfinite", "45.0"]
    page.click(f"{ROWS}.block >> nth=1")
    assert page.locator(f"{ROWS}.inside td.name").all_inner_texts() == [NAMES[5], NAMES[4], NAMES[6], NAMES[7]]
    page.check("#group-shares")
    assert [one.split() for one in page.locator("#shares tbody tr").all_inner_texts()] == [
        ["net/layer.2", "2", "layers", "60.0%"],
        ["net/layer.1", "1", "layer", "40.0%"],
    ]


def test_a_released_result_says_why_it_has_no_graph(visit, tmp_path):
    folder = shutil.copytree(Path(__file__).parents[1] / "compatibility/0.1.0/result", tmp_path / "old")
    quantscope.render(folder)
    page = visit(folder)
    assert "There is no graph" in page.inner_text("#graph")
    page.click("#sensitivity a")
    page.check("#group-layers")
    assert page.locator(f"{ROWS}.chosen").count() == 1
