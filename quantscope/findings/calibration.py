"""`calibration_mismatch`: the calibration samples are not in the units of the evaluation samples."""

from collections.abc import Sequence

import numpy as np

from quantscope.core import InputError, Sample
from quantscope.findings.fix_measurement import FixMeasurer, gains
from quantscope.findings.scheme_evidence import MeasuredScheme
from quantscope.results import Finding

_SAMPLES = 16
# [0, 1] against [-1, 1] is the mildest slip: twice the spread, and a mean that is one spread away.
_SPREAD_RATIO, _SHIFT = 1.8, 1.0
# No change of scene explains this ratio, so it is worth a warning even where it does no harm.
_OTHER_UNITS = 20.0
_LEAST_GAIN_DB = 6.0


def calibration_finding(measured: MeasuredScheme, damaged: bool) -> Finding | None:
    """An error if calibrating on evaluation samples repairs the outputs. The cure is no key of a scheme: no fix."""
    inputs = [layer for layer in measured.network.layers if not layer.nodes and layer.tensor in measured.steps]
    calibrated = [layer for layer in inputs if not measured.plan.by_name[layer.name].is_recorded]
    least = _SPREAD_RATIO if damaged else _OTHER_UNITS
    for layer in calibrated if measured.calibration else ():
        if layer.tensor not in measured.samples[0].inputs or not _range_differs(measured, layer.tensor, least):
            continue
        (mean, spread), (own_mean, own_spread) = (
            _typical(samples, layer.tensor) for samples in (measured.calibration, measured.samples)
        )
        smaller, larger = sorted((spread, own_spread))
        is_gross = larger > _OTHER_UNITS * smaller
        if larger <= _SPREAD_RATIO * smaller and abs(mean - own_mean) <= _SHIFT * smaller:
            continue
        evidence = (
            f"A typical calibration sample has a mean of {mean:.3g} and a deviation of {spread:.3g} in "
            f"{layer.tensor!r}, but an evaluation sample {own_mean:.3g} and {own_spread:.3g}"
        )
        cure = "Give `data.calibration` samples like the real ones, with the same preprocessing."
        if damaged and (effect := _recalibrated(measured)):
            message = f"{evidence}; {effect}. {cure}"
            return Finding(kind="calibration_mismatch", severity="error", layer=layer.name, message=message)
        if is_gross:
            message = f"{evidence}. {cure}"
            return Finding(kind="calibration_mismatch", severity="warning", layer=layer.name, message=message)
    return None


def _range_differs(measured: MeasuredScheme, tensor: str, ratio: float) -> bool:
    """From figures at hand, so that a healthy run reads no sample again."""
    profile = measured.statistics.profiles[tensor]
    low, high = (float(end.max()) for end in measured.plan.baseline_encoding(tensor).real_range)
    shared = min(high, profile.high) - max(low, profile.low)
    return max(high, profile.high) - min(low, profile.low) >= 0.8 * ratio * shared


def _typical(samples: Sequence[Sample], tensor: str) -> tuple[float, float]:
    """The medians of the samples' means and deviations, which a few odd samples do not move."""
    arrays = (samples[position].inputs[tensor] for position in range(min(_SAMPLES, len(samples))))
    finite = [kept.astype(np.float64) for values in arrays if (kept := values[np.isfinite(values)]).size]
    if not finite:
        return 0.0, 0.0
    means = [values.mean() for values in finite]
    centre = float(np.median(means))
    return centre, float(np.median([np.sqrt(np.square(values - centre).mean()) for values in finite]))


def _recalibrated(measured: MeasuredScheme) -> str | None:
    measurer = FixMeasurer(measured, 2 * _SAMPLES, ())
    try:
        plan = measured.calibrated_on(measurer.samples)
    except InputError:  # a transform of the scheme's does not hold on these samples
        return None
    before, after = measurer.outcome([]), measurer.simulate(plan)
    found = gains(before, after) if before and after else []
    for gain in (one for one in found if one.after - one.before >= _LEAST_GAIN_DB):
        return f"calibrating on {len(measurer.samples)} evaluation samples takes {gain.describe()} on them"
    return None
