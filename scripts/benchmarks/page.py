"""Opening report.html in headless Chromium, for 2,000 layers without modules in three schemes."""

import argparse
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.figure import Figure
from benchmarks.workloads import THREE_SCHEMES, write_residual_network, write_samples
from playwright.sync_api import Browser, sync_playwright

import quantscope

# Each Relu joins its Conv's layer.
NODES = 2668
VISITS = 5
MOST_SECONDS = 2
_FLAGS = ["--disable-gpu", "--disable-background-networking", "--disable-component-update"]
_PAINTED = "new Promise((done) => requestAnimationFrame(() => setTimeout(done)))"


def run(options: argparse.Namespace) -> Iterator[Figure]:
    if not (program := shutil.which("chromium") or shutil.which("chromium-browser")):
        sys.exit("This section needs chromium on PATH.")
    with tempfile.TemporaryDirectory() as scratch:
        data = {
            role: write_samples(Path(scratch, f"{role}.npz"), 2, seed)
            for seed, role in enumerate(("eval", "calibration"))
        }
        model = write_residual_network(Path(scratch, "model.onnx"), NODES)
        config = {"model": model, "engine": "onnxruntime", "cache": False, "data": data, "schemes": THREE_SCHEMES}
        layers = len(quantscope.evaluate(config, output=Path(scratch, "result")).runs["int8"].layers)
        path = Path(scratch, "result/report.html")
        with sync_playwright() as driver:
            browser = driver.chromium.launch(executable_path=program, args=_FLAGS)
            visits = [_visit(browser, path) for _ in range(VISITS)]
        opening, unfolding = map(statistics.median, zip(*visits, strict=True))
        size = f"{path.stat().st_size / 1e6:.1f} MB"
    yield Figure(f"{layers} layers, until the page is drawn", opening, "s", MOST_SECONDS, detail=size)
    yield Figure("opening every block of the graph", unfolding, "s")


def _visit(browser: Browser, path: Path) -> tuple[float, float]:
    """In a new context, so that nothing is cached."""
    with browser.new_page(viewport={"width": 1360, "height": 860}) as page:
        start = time.perf_counter()
        page.goto(path.as_uri())
        page.evaluate(_PAINTED)
        opened = time.perf_counter()
        page.click("#open-all")
        page.evaluate(_PAINTED)
        return opened - start, time.perf_counter() - opened
