"""TOML files into validated models, with errors that give the file, the key and a suggestion."""

from __future__ import annotations

import typing
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeVar

import tomlkit
from pydantic import BaseModel, ConfigDict, ValidationError
from pydantic_core import ErrorDetails
from tomlkit.exceptions import TOMLKitError

from seatrial.base.errors import BadInput, BadKey, suggest
from seatrial.base.files import read_text

MAX_MIB = 1
MAX_DEPTH = 32
Model = TypeVar("Model", bound=BaseModel)

_EXPECTED = {
    "int_type": "a whole number",
    "float_type": "a number",
    "bool_type": "true or false",
    "string_type": "text in quotes",
    "list_type": "a list in [brackets]",
    "dict_type": "a table",
    "model_type": "a table",
}


class Table(BaseModel):
    """A table that users write: no unknown keys, and no guessing at types."""

    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, allow_inf_nan=False)


def read_toml(path: Path) -> dict[str, Any]:
    try:
        data: dict[str, Any] = tomlkit.parse(read_text(path, MAX_MIB).replace("\r\n", "\n")).unwrap()
    except TOMLKitError as error:
        raise BadInput(f"{path}: not valid TOML: {error}.") from None
    except RecursionError:
        raise BadInput(f"{path}: nested deeper than the limit of {MAX_DEPTH}.") from None
    _check_values(path, data, ())
    return data


def validate(model: type[Model], data: dict[str, Any], path: Path) -> Model:
    try:
        return model.model_validate(data)
    except ValidationError as error:
        raise BadInput(f"{path}: {explain(model, error)}") from None


def explain(model: type[BaseModel], error: ValidationError) -> str:
    """`KEY: problem` for the first error. A misspelt key goes first: it is why another seems missing."""
    first = min(error.errors(), key=lambda each: each["type"] != "extra_forbidden")
    keys = [key for key in first["loc"] if key != "[key]"]
    if isinstance(cause := first.get("ctx", {}).get("error"), BadKey):
        keys.append(cause.key)
    return f"{_dotted(keys)}: {_problem(model, first)}"


def _problem(model: type[BaseModel], error: ErrorDetails) -> str:
    kind, given, context = error["type"], error["input"], error.get("ctx", {})
    if kind == "extra_forbidden":
        return f"unknown key. {suggest(str(error['loc'][-1]), _keys_at(model, error['loc'][:-1]))}"
    if kind == "missing":
        return "missing. Add it: the manual in docs/ describes each key."
    if kind == "value_error":
        return str(context["error"])
    if kind == "literal_error":
        choices = [word.strip("',") for word in context["expected"].split() if word != "or"]
        if isinstance(given, str) and given.isdigit() and given in choices:
            return f"got {given!r}. Write it without quotes."
        return f"{given!r:.60} is not allowed. {suggest(str(given), choices)}"
    if kind in _EXPECTED:
        return f"got {given!r:.60}. Write {_EXPECTED[kind]}."
    return f"got {given!r:.60}. {error['msg'].replace('Input should', 'It should')}."


def _keys_at(annotation: Any, location: Sequence[str | int]) -> list[str]:
    for key in location:
        if typing.get_origin(annotation) in (dict, list):
            annotation = typing.get_args(annotation)[-1]
        else:
            annotation = annotation.model_fields[key].annotation
        if type(None) in typing.get_args(annotation):  # an optional table
            annotation = typing.get_args(annotation)[0]
    return [field.alias or name for name, field in annotation.model_fields.items()]


def _check_values(path: Path, value: Any, keys: tuple[str | int, ...]) -> None:
    if len(keys) > MAX_DEPTH:
        raise BadInput(f"{path}: {_dotted(keys[:4])}: nested deeper than the limit of {MAX_DEPTH}.")
    if any(isinstance(text, str) and "\0" in text for text in (value, *keys[-1:])):
        raise BadInput(f"{path}: {_dotted(keys)}: holds a NUL character, which no process can be given.")
    if isinstance(value, dict | list):
        for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
            _check_values(path, inner, (*keys, key))


def _dotted(keys: Sequence[str | int]) -> str:
    return "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in keys).lstrip(".")
