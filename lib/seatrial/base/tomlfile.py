"""TOML files into validated models, with errors that give the file, the key and a suggestion."""

from __future__ import annotations

import json
import typing
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError, ValidationInfo, model_validator
from pydantic_core import ErrorDetails

from seatrial.base.errors import BadInput, BadKey, closest, quoted, raise_together, suggest
from seatrial.base.files import read_text

MAX_MIB = 1
MAX_DEPTH = 32
MAX_REPORTED = 50  # mistakes in one message
SINGLE_KEYS_ONLY = "single keys only"  # a validation context that skips `Table.mistakes`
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

    def mistakes(self) -> Iterator[BadKey]:
        """Yield the mistakes that involve several keys. Each key alone is valid by now."""
        yield from ()

    @model_validator(mode="after")
    def _has_no_mistakes(self, info: ValidationInfo) -> Table:
        if info.context != SINGLE_KEYS_ONLY:
            raise_together(self.mistakes())
        return self


def read_toml(path: Path) -> dict[str, Any]:
    import tomlkit
    from tomlkit.exceptions import TOMLKitError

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
        raise report_mistakes(path, explain(model, error).split("\n")) from None


def report_mistakes(path: Path, mistakes: Sequence[str]) -> BadInput:
    """Return one error with a line for each mistake, and the file on each line."""
    more = [f"and more: only the first {MAX_REPORTED} are shown."] if len(mistakes) > MAX_REPORTED else []
    return BadInput("\n".join(f"{path}: {mistake}" for mistake in [*mistakes[:MAX_REPORTED], *more]))


def explain(model: type[BaseModel], error: ValidationError, examples: Mapping[str, Any] | None = None) -> str:
    """Return a line of `KEY: problem` for each mistake. `examples` has a value to suggest for each missing key."""
    lines, misspelt = list[str](), set[tuple[str | int | None, ...]]()
    for details in sorted(error.errors(), key=lambda details: details["type"] != "extra_forbidden"):
        if len(lines) > MAX_REPORTED:
            break
        keys = keys_of(details)
        if details["type"] == "extra_forbidden":
            known = _keys_at(model, keys[:-1])
            if len(keys) > 2 and (rest := _rest_of_name(keys[-1], details["input"], known)):
                misspelt.update((*keys[:-1], key) for key in known)
                header = f'[{_dotted(keys[:-2])}."{keys[-2]}.{rest}"]'
                lines.append(f"{_dotted(keys)}: unknown key. A name with a dot needs quotes: {header}")
            else:
                misspelt.add((*keys[:-1], closest(str(keys[-1]), known)))
                lines.append(f"{_dotted(keys)}: unknown key. {suggest(str(keys[-1]), known)}")
        elif isinstance(cause := details.get("ctx", {}).get("error"), BadKey):
            lines += [f"{_dotted([*keys, mistake.key])}: {mistake}" for mistake in (cause, *cause.others)]
        elif details["type"] != "missing":
            lines.append(f"{_dotted(keys)}: {_problem(details)}")
        elif keys not in misspelt:  # else it is only missing because of that spelling
            lines.append(f"{_dotted(keys)}: missing. {_how_to_add(str(keys[-1]), examples or {})}")
    return "\n".join(lines)


def keys_of(details: ErrorDetails) -> tuple[str | int, ...]:
    """Return the path of an error, without the mark that pydantic adds when a table's key is itself at fault."""
    is_marked = details["loc"][-1:] == ("[key]",) and details["type"] != "extra_forbidden"
    return details["loc"][:-1] if is_marked else details["loc"]


def _rest_of_name(key: str | int, value: Any, known: Collection[str]) -> str | None:
    """Return `5` for `[lanes.qwen2.5]`, which TOML reads as a table inside `qwen2` that holds all of its keys."""
    if not isinstance(value, dict) or not value:
        return None
    if all(inner in known for inner in value):
        return str(key)
    rest = _rest_of_name(*next(iter(value.items())), known)
    return rest and f"{key}.{rest}"


def _how_to_add(key: str, examples: Mapping[str, Any]) -> str:
    if key == "schema":
        return "Add `schema = 1` as the first line."
    if isinstance(example := examples.get(key), dict):
        return f"Add a table such as `[{key}.{next(iter(example))}]`."
    return f"Add a line such as `{key} = {json.dumps(example)}`." if example else f"Add a value for `{key}`."


def _problem(error: ErrorDetails) -> str:
    kind, given, context = error["type"], error["input"], error.get("ctx", {})
    if kind == "value_error":
        return str(context["error"])
    if kind == "literal_error":
        choices = [word.strip("',") for word in context["expected"].split() if word != "or"]
        if isinstance(given, str) and given.isdigit() and given in choices:
            return f"got {given!r}. Write it without quotes."
        return f"{quoted(given, 60)} is not allowed. {suggest(str(given), choices)}"
    if kind in _EXPECTED:
        return f"got {quoted(given, 60)}. Write {_EXPECTED[kind]}."
    return f"got {quoted(given, 60)}. {error['msg'].replace('Input should', 'It should')}."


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
