"""Writes the JSON Schemas in schemas/ from the config and report types: python scripts/write_schemas.py"""

import json
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from quantscope import Config, Report
from quantscope.config.scheme import Calibration, WeightCalibration
from quantscope.report.save import write_text

FOLDER = Path(__file__).resolve().parents[1] / "schemas"
DIALECT = "https://json-schema.org/draft/2020-12/schema"
TEXT = {"type": "string"}
NOTHING = {"type": "null"}
# pydantic leaves a bound under its own name where a validator wraps the number.
BOUNDS = {"gt": "exclusiveMinimum", "ge": "minimum", "lt": "exclusiveMaximum", "le": "maximum"}


def config_schema() -> dict[str, Any]:
    """The types describe a config once it is read. An editor must also accept the short forms that people write."""
    schema = _with_standard_bounds(Config.model_json_schema())
    definitions, keys = schema["$defs"], schema["properties"]
    _also(definitions, "ModelFile", TEXT)
    for section in (Calibration, WeightCalibration):
        _also(definitions, section.__name__, {"enum": _methods(section)})
    _also(keys, "metrics", TEXT, NOTHING)
    for section in ("schemes", "traces", "compare"):
        _also(keys, section, NOTHING)
    _also(definitions["TraceSource"]["properties"], "map", TEXT)
    for section in ("Scheme", "Rule"):
        for repair in ("smooth", "clamp_masks"):
            _also(definitions[section]["properties"], repair, {"const": True})
    passes = definitions["Compile"]["properties"]
    _also(passes, "passes", NOTHING, passes["passes"]["items"])
    _also(passes, "disable", NOTHING, TEXT)
    preprocess = definitions["Preprocess"]["properties"]
    _also(preprocess, "interpolation", {"enum": ["linear", "cubic"]})
    _also(preprocess, "color", {"enum": ["RGB", "BGR", "grey", "grayscale"]})
    _also(preprocess, "layout", {"enum": ["nchw", "nhwc"]})
    schema["required"].remove("data")
    schema["anyOf"] = [{"required": ["data", "schemes"]}, {"required": ["data", "devices"]}, {"required": ["traces"]}]
    return schema | {"title": "quantscope config"}


def _methods(section: type[BaseModel]) -> list[str]:
    return section.model_json_schema()["properties"]["method"]["enum"]


def _also(schemas: dict[str, Any], name: str, *short_forms: dict[str, Any]) -> None:
    schemas[name] = {"anyOf": [*short_forms, schemas[name]]}


def _with_standard_bounds(schema: Any) -> Any:
    if isinstance(schema, dict):
        return {BOUNDS.get(key, key): _with_standard_bounds(value) for key, value in schema.items()}
    return [_with_standard_bounds(value) for value in schema] if isinstance(schema, list) else schema


def report_schema() -> dict[str, Any]:
    schema = Report.model_json_schema(mode="serialization")
    # A report is written with every key, so readers may count on them all.
    for definition in (schema, *schema["$defs"].values()):
        if "properties" in definition:
            definition["required"] = list(definition["properties"])
    return schema | {"title": "quantscope report"}


def schema_files() -> dict[Path, str]:
    schemas = {"config": config_schema(), "report": report_schema()}
    return {
        FOLDER / f"{name}.schema.json": json.dumps({"$schema": DIALECT, **schema}, indent=2) + "\n"
        for name, schema in schemas.items()
    }


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for path, text in schema_files().items():
        write_text(path, text)
        print(f"Wrote {path}")
