"""Lists what programs can rely on, one fact a line. `python tests/compatibility/surface.py` prints it."""

import dataclasses
import inspect

import pydantic
import typer.main

import quantscope
from quantscope.cli import app


def surface():
    for name in quantscope.__all__:
        member = getattr(quantscope, name)
        yield name
        if inspect.isfunction(member) or dataclasses.is_dataclass(member):
            yield from _parameters(name, member)
        elif issubclass(member, pydantic.BaseModel):
            schema = member.model_json_schema()
            yield from _keys(name, schema, schema.get("$defs", {}))
    for name, command in typer.main.get_command(app).commands.items():
        for position, parameter in enumerate(command.params):
            flags = [flag for flag in parameter.opts if flag.startswith("-")]
            yield from (f"quantscope {name} {flag}" for flag in flags or [f"argument {position}"])


def _parameters(name, function):
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        place = "*" if parameter.kind is parameter.KEYWORD_ONLY else position
        default = "" if parameter.default is parameter.empty else f"={parameter.default!r}"
        yield f"{name}({place}: {parameter.name}{default})"


def _keys(path, schema, definitions):
    """Every key and fixed value that a config may have or a result gives."""
    if "$ref" in schema:
        schema = definitions[schema["$ref"].rpartition("/")[2]]
    yield from (f"{path} = {value}" for value in schema.get("enum", ()))
    for key, inner in schema.get("properties", {}).items():
        yield f"{path}.{key}"
        yield from _keys(f"{path}.{key}", inner, definitions)
    for inner in (*schema.get("anyOf", ()), schema.get("items"), schema.get("additionalProperties")):
        if isinstance(inner, dict):
            yield from _keys(path, inner, definitions)


if __name__ == "__main__":
    print("\n".join(sorted(set(surface()))))
