"""A streaming model's error along time, in words and as a chart."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from quantscope.results import Report
from quantscope.results.along_time import AlongTime, StepSpan

WIDTH, HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 1000, 200, 44, 24, 10, 24
_CEILING_DB = 120
_MOST_CHARTS = 6
# Between the last span and the one of half its steps. An error that adds up like noise loses 3 dB.
_STILL_FALLING_DB = 2.0


@dataclass(frozen=True)
class Chart:
    """One output's curves as SVG coordinates. Ticks are (position, text); a curve has its run's number and points."""

    title: str
    steps: list[tuple[float, str]]
    levels: list[tuple[float, str]]
    curves: list[tuple[int, list[tuple[float, float, str]]]]


def sentences(report: Report) -> Iterator[tuple[str, str]]:
    """For each run, the course of the output that ends worst. A state counts only where there is no other output."""
    for name, run in report.runs.items():
        curves = [one for one in run.along_time if not one.is_state] or run.along_time
        if curve := min(curves, key=lambda one: _rank(one.spans[-1]), default=None):
            yield name, _sentence(curve)


def _rank(span: StepSpan) -> float:
    return -math.inf if span.sqnr_db is None else span.sqnr_db


def _sentence(curve: AlongTime) -> str:
    spans, last = curve.spans, len(curve.spans) - 1
    worst = min(range(len(spans)), key=lambda position: _rank(spans[position]))
    shown = ", ".join(_text(spans[position]) for position in sorted({0, last // 2, worst, last}))
    falls = last > 4 and worst == last and _rank(spans[last - 2]) - _rank(spans[last]) > _STILL_FALLING_DB
    return f"Along time, {curve.tensor!r} has {shown}." + " It is still falling: try longer sequences." * falls


def _text(span: StepSpan) -> str:
    figure = "no figure" if span.sqnr_db is None else f"{span.sqnr_db:.1f} dB"
    one = span.first_step == span.last_step
    return f"{figure} at step {span.first_step}" if one else f"{figure} over steps {span.first_step}-{span.last_step}"


def charts(report: Report) -> list[Chart]:
    by_output: dict[tuple[bool, str], list[tuple[int, AlongTime]]] = {}
    for number, run in enumerate(report.runs.values()):
        for curve in run.along_time:
            if any(span.sqnr_db is not None for span in curve.spans):
                by_output.setdefault((curve.is_state, curve.tensor), []).append((number, curve))
    shown = sorted(by_output, key=lambda key: key[0])[:_MOST_CHARTS]
    return [_chart(name + " (state)" * is_state, by_output[is_state, name]) for is_state, name in shown]


def _chart(title: str, curves: list[tuple[int, AlongTime]]) -> Chart:
    spans = [span for _, curve in curves for span in curve.spans]
    figures = [min(span.sqnr_db, _CEILING_DB) for span in spans if span.sqnr_db is not None]
    low, high = 10 * math.floor(min(figures) / 10), 10 * math.floor(max(figures) / 10) + 10
    longest = max(2, *(span.last_step for span in spans))

    def x(step: float) -> float:
        return round(_LEFT + (WIDTH - _LEFT - _RIGHT) * math.log(step) / math.log(longest), 1)

    def y(figure: float) -> float:
        return round(_TOP + (HEIGHT - _TOP - _BOTTOM) * (high - min(figure, _CEILING_DB)) / (high - low), 1)

    def points(curve: AlongTime) -> list[tuple[float, float, str]]:
        drawn = [(span, span.sqnr_db) for span in curve.spans if span.sqnr_db is not None]
        return [(x(math.sqrt(span.first_step * span.last_step)), y(figure), _text(span)) for span, figure in drawn]

    steps = [step for power in range(10) for step in (10**power, 3 * 10**power) if step <= longest]
    levels = range(low, high + 1, 10 * math.ceil((high - low) / 60))
    return Chart(
        title,
        [(x(step), f"{step:,}") for step in steps],
        [(y(level), f"{level} dB") for level in levels],
        [(number, points(curve)) for number, curve in curves],
    )
