"""Masking secrets in text. It needs only the standard library, since Ray sends it to workers that lack Seatrial."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

MASK = "[secret]"
MIN_SECRET_CHARS = 6  # masking a shorter one would garble words and figures
SECRET_HEAD_CHARS = 10
SECRET_NAME = re.compile(r"(^|[_-])(TOKEN|(API)?KEY|SECRET|PASSWORD)$", re.IGNORECASE)
KNOWN_TOKEN = re.compile(r"\b(?:(?:hf|rpa)_[A-Za-z0-9]{16,}|(?<!-)sk-[\w-]{20,})")
URL_PASSWORD = re.compile(r"""(://[^\s:/@"']{0,200}:)([^\s/"]{1,500})@""")
PROXY_PASSWORD = re.compile(r"[^\s:/@]*:(?!//)(.+)@")  # a proxy's address may lack its scheme


class Mask:
    """Hides the secrets that it was given, however they are spelt, well-known kinds of token, and passwords in URLs."""

    def __init__(self, values: Iterable[str] = ()) -> None:
        self._spellings: set[str] = set()
        self.hide(values)

    def hide(self, values: Iterable[str]) -> None:
        lines = {line.strip() for value in values for line in (value, *value.splitlines())}
        self._spellings |= {text for line in lines if len(line) >= MIN_SECRET_CHARS for text in _spellings(line)}

    def __call__(self, text: str) -> str:
        """Mask each secret, and the start of one too, since a quoted line may have been cut in its middle."""
        parts, masked_to = [], 0
        for start, end in sorted(span for value in self._spellings for span in _spans(text, value)):
            if start >= masked_to:  # else it overlaps the one before, and they share a mask
                parts += [text[masked_to:start], MASK]
            masked_to = max(masked_to, end)
        return KNOWN_TOKEN.sub(MASK, without_url_passwords("".join([*parts, text[masked_to:]])))


def masked_data(value: Any, mask: Callable[[str], str]) -> Any:
    """Apply a mask to each string and path in nested dicts and lists. A key is masked only if it is a sentence."""
    if isinstance(value, dict):
        return {mask(str(key)) if " " in str(key) else key: masked_data(inner, mask) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [masked_data(inner, mask) for inner in value]
    return mask(str(value)) if isinstance(value, str | Path) else value


def without_quoted(text: str, secrets: Collection[str]) -> str:
    """Mask the error of something that was given these secrets and may quote them, even one too short for `Mask`."""
    text = Mask(secrets)(text)
    for secret in filter(None, secrets):
        text = text.replace(secret, MASK)
    return text


def secrets_in(env: Mapping[str, str]) -> set[str]:
    """Return the values of the variables that are named like secrets, and the passwords in any variable's URL."""
    passwords = {found[2] for value in env.values() for found in URL_PASSWORD.finditer(value)}
    proxies = (value.rpartition("://")[2] for name, value in env.items() if name.lower().endswith("_proxy"))
    passwords |= {found[1] for proxy in proxies if (found := PROXY_PASSWORD.match(proxy))}
    named = (value for name, value in env.items() if SECRET_NAME.search(name) or name.endswith(("PASSWORD", "PASSWD")))
    return {*named, *passwords, *map(unquote, passwords)}


def without_url_passwords(text: str) -> str:
    return URL_PASSWORD.sub(rf"\1{MASK}@", text)


def _spans(text: str, secret: str) -> Iterator[tuple[int, int]]:
    """Yield each place where the text has the secret's first characters, and as much of the rest as follows them."""
    start = -1
    while (start := text.find(secret[:SECRET_HEAD_CHARS], start + 1)) >= 0:
        yield start, start + len(os.path.commonprefix([text[start : start + len(secret)], secret]))  # noqa: RUF071


def _spellings(value: str) -> set[str]:
    raw = value.encode(errors="replace")
    # With a double quote in the same string, repr escapes single ones.
    reprs = {repr(value)[1:-1], repr(f'"{value}')[2:-1], ascii(value)[1:-1], repr(raw)[2:-1]}
    return {value, *reprs, json.dumps(value)[1:-1], json.dumps(value, ensure_ascii=False)[1:-1], quote(raw, safe="")}
