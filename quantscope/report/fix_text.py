"""A finding's fix as block YAML for the config. The pasted text gives the scheme that `Scheme.merged` gives."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import reduce
from typing import Any

import yaml

from quantscope.config.scheme import TRANSFORMS
from quantscope.config.short_form import short_form
from quantscope.results import Report

# What a resolved scheme holds without its user having written it, unless its scales come from elsewhere.
_DEFAULTS = {"calibration": "minmax", "weight_calibration": "minmax", **dict.fromkeys(TRANSFORMS, False)}
_SHORT_LINES = 24


@dataclass(frozen=True)
class FixText:
    """The `lines` to paste, not indented, and `where` they go."""

    where: str
    lines: list[str]

    @property
    def is_short(self) -> bool:
        """Whether it fits a summary."""
        return len(self.lines) <= _SHORT_LINES


def fix_text(report: Report, run: str, fix: Mapping[str, Any]) -> FixText:
    """A key may stand only once, so a fix's `layers` repeat the scheme's own rules."""
    scheme = _written(report, run)
    merged = _merged(scheme, fix)
    changed = {key: merged.get(key) for key in (*fix, *(key for key in scheme if key not in merged))}
    # A resolved config does not say whether its user wrote a default out.
    clashes = (key if key in scheme else f"{key} (if set)" for key in changed if key in scheme or key in _DEFAULTS)
    replaced = " and ".join(clashes)
    where = f"under schemes.{run}" + (f", in place of its {replaced}" if replaced else "")
    return FixText(where, _block(changed))


def fixed_schemes(report: Report) -> list[str]:
    """The lines of each scheme that has fixes, whole, with them all."""
    schemes = {
        name: reduce(_merged, fixes, _written(report, name))
        for name, run in report.runs.items()
        if (fixes := [one.fix for one in run.findings if one.fix])
    }
    return _block(schemes) if schemes else []


def _written(report: Report, run: str) -> dict[str, Any]:
    keys = short_form(report.config.get("schemes", {}).get(run, {}))
    defaults = {} if "tidl_options" in keys else _DEFAULTS
    return {key: value for key, value in keys.items() if value != defaults.get(key, [])}


def _merged(scheme: Mapping[str, Any], fix: Mapping[str, Any]) -> dict[str, Any]:
    """On plain values: the files that a saved scheme names need not exist where it is rendered."""
    dropped = ("layers", "activations", "weights") if "precision" in fix else ("layers",)
    kept = {key: value for key, value in scheme.items() if key not in dropped}
    changes = {key: short_form(value) for key, value in fix.items()}
    added = changes.pop("layers", [])
    rules = [*(rule for rule in scheme.get("layers", ()) if rule not in added), *added]
    return kept | changes | ({"layers": rules} if rules else {})


class _Dumper(yaml.SafeDumper):
    """A writer that indents lists, and uses no aliases."""

    def increase_indent(self, flow: bool = False, indentless: bool = False) -> None:
        super().increase_indent(flow, indentless=False)

    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_text(self, text: str) -> yaml.ScalarNode:
        """Quoted unless it is one word, since the config's reader and this writer differ on what a number is."""
        return self.represent_scalar("tag:yaml.org,2002:str", text, None if _is_word(text) else '"')


_Dumper.add_representer(str, _Dumper.represent_text)


def _is_word(text: str) -> bool:
    return text.isascii() and text.isidentifier() and text.lower() not in ("true", "false", "null")


def _block(values: Mapping[str, Any]) -> list[str]:
    """Any character that would not survive a terminal or a clipboard makes the text ASCII, with escapes."""

    def lines(unicode: bool) -> list[str]:
        text = yaml.dump(dict(values), Dumper=_Dumper, sort_keys=False, allow_unicode=unicode, width=math.inf)
        return text.rstrip("\n").split("\n")

    readable = lines(unicode=True)
    return readable if all(map(str.isprintable, readable)) else lines(unicode=False)
