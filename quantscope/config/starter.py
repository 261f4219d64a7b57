"""The commented config that `init` writes for a model."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jinja2

from quantscope.core import InputSpec, printable


@dataclass(frozen=True)
class Guess:
    """A setting that the model suggests but does not state, and `why`, which is written beside it."""

    value: Any
    why: str


@dataclass(frozen=True)
class Task:
    """What a model seems to be for, as settings. `source` is the key of its likely data, and `note` is for the top."""

    source: str = "arrays"
    note: str | None = None
    model: Mapping[str, Guess] = field(default_factory=dict)
    preprocess: Mapping[str, Guess] = field(default_factory=dict)
    postprocess: Mapping[str, Guess] = field(default_factory=dict)
    metrics: Guess | None = None


@dataclass(frozen=True)
class Starter:
    """All that the config says."""

    location: str
    inputs: Sequence[InputSpec]
    outputs: Sequence[str]
    task: Task
    is_quantized: bool
    target: Guess | None
    precisions: Sequence[str]

    def text(self) -> str:
        template = Path(__file__).with_name("starter.yaml.jinja").read_text(encoding="utf-8")
        environment = jinja2.Environment(trim_blocks=True, undefined=jinja2.StrictUndefined)
        environment.filters |= {"printable": printable, "flow": _flow, "marked": _marked}
        return environment.from_string(template).render(vars(self)) + "\n"


def _flow(value: Any) -> str:
    """YAML on one line. JSON is that too, and quotes whatever a model's names may hold."""
    if isinstance(value, Mapping):
        return f"{{{', '.join(f'{_flow(key)}: {_flow(one)}' for key, one in value.items())}}}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_flow, value))}]"
    if isinstance(value, str) and re.fullmatch(r"(?!(true|false|null|yes|no|on|off)$)[a-z][a-z0-9_]*", value):
        return value
    text = json.dumps(value, ensure_ascii=False)
    return re.sub(r"[\x7f-\x9f\u2028\u2029\ufffe\uffff]", lambda found: f"\\u{ord(found[0]):04x}", text)


def _marked(guess: Guess) -> str:
    return f"{_flow(guess.value)}  # a guess: {printable(guess.why)}"
