"""The text of `tuned.yaml`: the whole config, with one scheme whose every change has its reason."""

import math
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

import yaml

from quantscope.config.data import Source
from quantscope.config.root import Config
from quantscope.config.scheme import Scheme
from quantscope.config.short_form import short_form
from quantscope.core import printable
from quantscope.results.tuning import TUNED_SCHEME
from quantscope.tuning.path import Point

_WIDTH = 118
_GAINS = "The gains below are on the samples that chose the changes, so `eval` tends to show less."


def config_text(config: Config, start: str, trail: Sequence[Point], heading: Sequence[str]) -> str:
    """Device traces are left out, since they came from another scheme, and so is `output`, which holds its results.

    So is the evaluation set's `limit`: it has no part in the scheme, and is seldom meant for signing off.
    A device stays only if it runs the export of `start`, the scheme that was tuned, and then runs the tuned one's.
    """
    keys = config.model_dump(mode="json", exclude_defaults=True, exclude={"schemes", "traces", "output"})
    devices = keys.pop("devices", {})
    if kept := [name for name, device in config.devices.items() if device.scheme == device.expected == start]:
        renamed = dict.fromkeys(("scheme", "expect"), TUNED_SCHEME)
        keys["devices"] = {name: {key: renamed.get(key, one) for key, one in devices[name].items()} for name in kept}
    if list(keys["model"]) == ["path"]:
        keys["model"] = keys["model"]["path"]
    keys["data"]["eval"].pop("limit", None)
    heading = [*heading, *([_GAINS] if len(trail) > 1 else []), *config_notes(config)]
    keys.get("signoff", {}).pop("runs", None)
    wrapper = textwrap.TextWrapper(_WIDTH, break_long_words=False, break_on_hyphens=False)
    comments = [f"# {line}" for text in heading for line in wrapper.wrap(printable(text))]
    body = yaml.safe_dump(keys, sort_keys=False, default_flow_style=None, allow_unicode=True, width=math.inf)
    scheme = [f"    {line}" for line in _scheme_lines(trail)]
    return "\n".join([*comments, body.rstrip(), "schemes:", f"  {TUNED_SCHEME}:", *scheme]) + "\n"


def config_notes(config: Config) -> list[str]:
    """Where tuned.yaml may not be what its reader expects. A `limit` is often left over from a trial."""
    notes = []
    if config.objects:
        notes.append(
            f"tuned.yaml has stand-ins for what was in memory ({', '.join(config.objects)}). Put paths there, or in "
            "Python add `tuned_scheme` to the config's schemes."
        )
    for role in ("eval", "calibration", "tune"):
        source = getattr(config.data, role)
        if isinstance(source, Source) and source.limit is not None:
            setting = f"data.{role}.limit: {source.limit}"
            notes.append(
                f"tuned.yaml leaves out {setting}, so that `eval` measures the whole set."
                if role == "eval"
                else f"tuned.yaml keeps {setting}, since the result holds for those samples. Without it, tune again."
            )
    return notes


def scheme_keys(scheme: Scheme) -> dict[str, Any]:
    """What a user would write: no defaults, and short forms."""
    # Beside TIDL options there are no defaults: any key outranks them.
    bare = Scheme(precision="int8", tidl_options=scheme.tidl_options)
    plain = bare.model_dump(mode="json", exclude_none=True, exclude={"precision", "tidl_options"})
    keys = scheme.model_dump(mode="json", exclude_none=True)
    return {key: short_form(value) for key, value in keys.items() if key not in plain or plain[key] != value}


def _scheme_lines(trail: Sequence[Point]) -> list[str]:
    keys = scheme_keys(trail[-1].scheme)
    rules = keys.pop("layers", [])
    set_by = {key: point for point in trail for key in point.change.settings}
    lines = []
    for key, value in keys.items():
        comment = f"  # {_outcome(set_by[key], key)}" if key in set_by else ""
        lines.append(f"{key}: {_inline(value)}{comment}")
    if rules:
        lines.append("layers:")
    reasons, latest = trail[-1].reasons, None
    for rule, written in zip(trail[-1].scheme.layers, rules, strict=True):
        step, reason = reasons.get(rule, (latest, None))
        if step and step is not latest:
            lines.append(f"  # {printable(step.change.description)}: {_outcome(latest := step)}")
        lines.append(f"  - {_inline(written)}" + (f"  # {printable(reason)}" if reason else ""))
    return lines


_PURPOSES: Mapping[str, str] = {
    "clamp_masks": "keeps the mask constant out of the ranges",
    "equalize": "evens out the channels' ranges",
    "smooth": "moves activation outliers into the weights",
    "bias_correction": "cancels the weights' mean error",
    "calibration": "the best method tried for activations",
    "weight_calibration": "the best method tried for weights",
    "weight_rounding": "lets the weights' errors cancel",
}


def _outcome(point: Point, key: str | None = None) -> str:
    gain = f"{point.gain.db:+.1f} dB"
    if key is None:
        if point.gain.db < 0 and point.change.kind == "precision":
            gain += " on the search's samples, but needed by the other samples or a later step"
        return f"{gain}, at cost {point.figures.cost:.3f}"
    purpose = printable(point.change.description) if point.change.kind == "fix" else _PURPOSES[key]
    return f"{purpose}: {gain}{point.change.remark}"


def _inline(value: Any, key: str = "") -> str:
    """A name is always quoted, so that it is read back as the same text."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_inline(name)}: {_inline(item, name)}" for name, item in value.items()) + "}"
    if key == "match" or (isinstance(value, str) and not value.isidentifier()):
        return yaml.safe_dump(value, default_style='"', allow_unicode=True, width=math.inf).strip()
    return yaml.safe_dump([value], default_flow_style=True, width=math.inf).strip()[1:-1]
