"""The kinds of value that a shape's keys take, each with its rule."""

import ipaddress
import json
import re
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field

from seatrial.base.errors import quoted


def matching(pattern: str, rule: str) -> AfterValidator:
    def check(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise ValueError(f"{quoted(text, 60)} is not allowed. {rule}")
        return text

    return AfterValidator(check)


def _argument(value: Any) -> Any:
    try:
        json.dumps(value, allow_nan=False)
    except (TypeError, ValueError):
        raise ValueError("dates, inf and nan cannot be flags. Put the value in quotes.") from None
    return value


def _address(text: str) -> str:
    try:
        return str(ipaddress.ip_address("127.0.0.1" if text == "localhost" else text))
    except ValueError:
        raise ValueError(f"{quoted(text, 60)} is not an IP address. Write 127.0.0.1, or 0.0.0.0 for all.") from None


def _origin(text: str) -> str:
    origin = text.strip().lower().removesuffix("/")
    if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[\w.:\[\]-]+", origin, re.ASCII):
        raise ValueError(
            f'{quoted(text, 60)} is not an origin. Write it like "https://chat.example.com", or "*" for any.'
        )
    return re.sub(r"^(http://.*):80$|^(https://.*):443$", r"\1\2", origin)  # as a browser sends it


NAME_RULE = "Use up to 40 of a-z, 0-9, - and _, with single dots between them."
Name = Annotated[str, matching(r"(?=.{1,40}$)[a-z0-9][a-z0-9_-]*(\.[a-z0-9_-]+)*", NAME_RULE)]
Alias = Annotated[str, matching(r"\S(.{0,126}\S)?", "Use up to 128 characters, with no space at either end.")]
Variable = Annotated[str, matching(r"[A-Za-z_][A-Za-z0-9_]*", "Name an environment variable.")]
Flag = Annotated[str, matching(r"-{0,2}[A-Za-z][\w.-]*", "Write the flag's name, then = and its value.")]
Word = Annotated[str, matching(r"[^\s-]\S*", "Write it without spaces, and with no dash at its start.")]
Text = Annotated[str, matching(r"(?s).*\S.*", "It cannot be empty.")]
NumberAsText = BeforeValidator(lambda value: str(value) if type(value) is int else value, str | int)
Setting = Annotated[str, NumberAsText]
Port = Annotated[int, Field(ge=1, le=65535)]
Count = Annotated[int, Field(gt=0)]
Amount = Annotated[float, Field(ge=0)]
Address = Annotated[str, AfterValidator(_address)]
Origin = Annotated[str, AfterValidator(_origin)]
FlagValue = Annotated[Any, AfterValidator(_argument)]
