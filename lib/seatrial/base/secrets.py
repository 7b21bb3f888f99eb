"""Secrets, by name: from the environment, else from secrets.env in Seatrial's home."""

import io
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from dotenv import dotenv_values

from seatrial.base import paths
from seatrial.base.errors import BadInput
from seatrial.base.files import read_text
from seatrial.base.masking import secrets_in

API_KEY = "SEATRIAL_API_KEY"
SECRET_VALUE = re.compile(r"(hf_|sk-|rpa_)[\w-]{12,}")

_pinned: dict[str, str] = {}


def secrets_file() -> Path:
    return paths.home() / "secrets.env"


def secret(name: str) -> str:
    """Return the secret's value, or "" when it is not set."""
    if name in _pinned:
        return _pinned[name]
    return os.environ.get(name) or _stored().get(name, "")


def required(name: str, needed_by: str) -> str:
    if not (value := secret(name)):
        raise BadInput(
            f"{needed_by} needs the secret {name}, which is not set. Export it, or put it in {secrets_file()}."
        )
    return value


@contextmanager
def pinned(values: dict[str, str]) -> Iterator[None]:
    """Use these values instead of any others, inside the block. An empty one stays unset."""
    before = dict(_pinned)
    _pinned.update(values)
    try:
        yield
    finally:
        _pinned.clear()
        _pinned.update(before)


def api_key() -> str:
    return for_header(API_KEY, secret(API_KEY))


def for_header(name: str, value: str) -> str:
    """Return a key as it can be sent. requests would quote any other in its error."""
    if not ((key := value.strip()).isascii() and key.isprintable()):
        raise BadInput(f"{name} must be printable ASCII, because it travels in an HTTP header.")
    return key


def known_values() -> set[str]:
    """Return every value at hand that looks like a secret, for keeping out of evidence."""
    return secrets_in(os.environ) | {*_stored().values(), *_pinned.values()}


def _stored() -> dict[str, str]:
    text = read_text(secrets_file(), limit_mib=1) if secrets_file().exists() else ""
    values = dotenv_values(stream=io.StringIO(text, newline=None), interpolate=False)
    return {name: value for name, value in values.items() if value}
