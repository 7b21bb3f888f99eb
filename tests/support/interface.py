"""Print the interface of whichever Seatrial is on the path, as JSON: its flags, its files' keys and its signatures.

The argument is the released library's folder. Only what is public there is described, and under its name there.
"""

import argparse
import ast
import dataclasses
import importlib
import inspect
import json
import sys
from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel

from seatrial import tasks

SAMPLE_VALUES = ("-1", "0", "0.5", "1", "7", "1,2", "1000", "100000", "text")
LIMITS = (
    "minimum",
    "maximum",
    "exclusiveMinimum",
    "exclusiveMaximum",
    "minLength",
    "maxLength",
    "minItems",
    "maxItems",
)
HEAVY_LIBRARIES = ("torch", "peft", "accelerate", "transformers")


class Parsing(Exception):
    """Stops a script's `main` as soon as its parser is built."""


def stop_with_parser(parser, *args, **keywords):
    raise Parsing(parser)


def task_flags(context):
    return {name: [flag.kind.__name__, flag.default, flag.positional] for name, flag in context.flags.items()}


def script_flags(main):
    try:
        main([])
    except Parsing as stop:
        actions = stop.args[0]._actions
    return {
        name: {
            "action": [type(action).__name__, action.nargs, action.default],
            "is_optional": {} if action.required else {"yes": True},
            "takes": dict(accepted_values(action)),
        }
        for action in actions
        for name in action.option_strings or [action.dest]
    }


def accepted_values(action):
    for text in action.choices or SAMPLE_VALUES:
        with suppress(ValueError, argparse.ArgumentTypeError):
            yield text, (action.type or str)(text)


def file_keys(schema, definitions):
    """Describe a JSON Schema so that a new optional key or a new choice only adds to the description."""
    if "$ref" in schema:
        schema = definitions[schema["$ref"].rpartition("/")[2]] | schema
    inner = {key: schema[key] for key in ("items", "additionalProperties") if isinstance(schema.get(key), dict)}
    inner |= schema.get("properties", {}) | dict(enumerate(schema.get("anyOf", [])))
    return {
        "rules": {key: schema.get(key) for key in ("type", "default", "const", "required", *LIMITS)},
        "choices": dict.fromkeys(schema.get("enum", [])),
        **{f".{key}": file_keys(value, definitions) for key, value in inner.items()},
    }


def parameters(function):
    """Describe the defaults by position, since a parameter may have been renamed."""
    found = inspect.signature(getattr(function, "body", function)).parameters.values()
    return {
        parameter.name if parameter.kind is parameter.KEYWORD_ONLY else at: getattr(
            parameter.default, "__name__", repr(parameter.default)
        )
        for at, parameter in enumerate(found)
        if parameter.default is not parameter.empty
    }


def describe(value):
    if isinstance(value, type) and issubclass(value, BaseModel):
        schema = value.model_json_schema()
        return file_keys(schema, schema.get("$defs", {}))
    if dataclasses.is_dataclass(value):
        required = len(inspect.signature(value).parameters) - len(parameters(value))
        return {"fields": dict(enumerate(field.name for field in dataclasses.fields(value))), "required": required}
    return {} if isinstance(value, type) else parameters(value)


def interface(library):
    found = {f"seatrial {context.name}": task_flags(context) for context in tasks.namespace.to_contexts()}
    for path in [*library.glob("seatrial/*.py"), *library.glob("seatrial/*/*.py")]:
        name = ".".join(path.relative_to(library).with_suffix("").parts).removesuffix(".__init__")
        try:
            module = importlib.import_module(name)
        except ModuleNotFoundError as error:
            if error.name in HEAVY_LIBRARIES:
                continue
            raise
        for node in ast.parse(path.read_text()).body:
            if isinstance(node, ast.FunctionDef | ast.ClassDef) and not node.name.startswith("_"):
                found[f"{name}.{node.name}"] = describe(getattr(module, node.name))
        if path.parent.name == "scripts" and path.stem != "__init__":
            found[f"scripts/{path.name}"] = script_flags(module.main)
    return found


if __name__ == "__main__":
    argparse.ArgumentParser.parse_known_args = stop_with_parser
    print(json.dumps(interface(Path(sys.argv[1])), default=str))
