"""The kinds of value that several tables of a target file take."""

from __future__ import annotations

import re
from typing import Annotated, Any
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, Field, WithJsonSchema, model_validator

from seatrial.base.errors import BadKey, quoted
from seatrial.base.masking import SECRET_NAME
from seatrial.base.secrets import SECRET_VALUE
from seatrial.base.tomlfile import Table
from seatrial.spec.key_types import Setting, Variable

UNITS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}
PART = r"(\d{1,9}(?:\.\d+)?) ?(ms|[smhd]) ?"


def _seconds(text: Any) -> float:
    lowered = str(text).strip().lower()
    seconds = sum(float(number) * UNITS[unit] for number, unit in re.findall(PART, lowered))
    if seconds and re.fullmatch(f"(?:{PART})+", lowered):
        return seconds
    raise ValueError(f'{quoted(text, 40)} is not a duration. Write it like "90s", "10m" or "1h30m".')


def _api_url(url: str) -> str:
    if not (url.startswith("https://") or (url.startswith("http://") and urlsplit(url).hostname == "127.0.0.1")):
        raise ValueError("the key goes there, so it must start with https://.")
    return url.rstrip("/")


def _key_variable(name: str) -> str:
    """Only capitals, so that a pasted key is not taken for a name. The error must not quote it."""
    if not re.fullmatch(r"[A-Z_][A-Z0-9_]*", name):
        raise ValueError("write the name of the variable that holds the key, in capitals, and not the key itself.")
    return name


Duration = Annotated[float, BeforeValidator(_seconds), WithJsonSchema({"type": "string", "examples": ["10m"]})]
ApiUrl = Annotated[str, AfterValidator(_api_url)]
KeyVariable = Annotated[str, AfterValidator(_key_variable)]


class WithEnv(Table):
    env: dict[Variable, Setting] = Field(default_factory=dict)

    def is_reference(self, value: str) -> bool:
        """Tell whether the value only points to a secret that is kept elsewhere."""
        return False

    @model_validator(mode="after")
    def _holds_no_secret(self) -> WithEnv:
        for key, value in self.env.items():
            if (SECRET_NAME.search(key) or SECRET_VALUE.fullmatch(value)) and not self.is_reference(value):
                raise BadKey(
                    f"env.{key}", "a target holds no secret. Name it in `secrets`, or set it where it is used."
                )
        return self
