"""Evaluates a scheme, applies a finding's fix, and holds the gain that it states against a new evaluation."""

from functools import reduce

import yaml
from tiny import config_for

import quantscope
from quantscope.config.scheme import Scheme


def evaluate(config, scheme):
    return quantscope.evaluate({**config, "schemes": {"run": scheme}}).runs["run"]


def figure(run, gain):
    if gain.figure == "metric":
        return run.metrics[gain.of].value
    return getattr(next(row for row in (*run.outputs, *run.layers) if row.tensor == gain.of), gain.figure)


def fixed(config, scheme, before, finding):
    """The run with a finding's fix, which must show exactly the gains that the finding states."""
    together = any(gain.with_others for gain in finding.gains)
    fixes = [one.fix for one in before.findings if one.severity == "error" and one.fix] if together else [finding.fix]
    after = evaluate(config, reduce(Scheme.merged, fixes, Scheme(**scheme)).model_dump(exclude_none=True))
    for gain in finding.gains:
        assert (gain.before, gain.after) == (figure(before, gain), figure(after, gain))
    if finding.gains and (first := finding.gains[0]).figure.endswith("db"):
        assert f" to {first.after:.1f} dB" in finding.message
    return after


def diagnose(model, data, kind, layer, scheme=None, severity="error", /, **keys):
    """The runs before and after the fix of the only finding."""
    config, scheme = config_for(model, data) | keys, {"precision": "int8", **(scheme or {})}
    before = evaluate(config, scheme)
    assert [(found.kind, found.layer, found.severity) for found in before.findings] == [(kind, layer, severity)], (
        before.findings
    )
    after = fixed(config, scheme, before, before.findings[0])
    assert not after.findings
    return before, after


def output_db(run):
    return run.outputs[0].sqnr_db


def profile(folder, **keys):
    (path := folder / "target.yaml").write_text(yaml.safe_dump({"name": "test", **keys}))
    return str(path)
