"""Recognizing a secret by its name or its value. A false alarm only leaves out a setting, so doubt means secret."""

import re

from seatrial.base.masking import KNOWN_TOKEN, SECRET_NAME
from seatrial.base.secrets import SECRET_VALUE

SURE_NAME = re.compile(r"(?i)SECRET|PASSW(OR)?D|(^|[_-])(PASS|PAT|AUTH|AUTHORIZATION|CREDENTIALS?)$")
# Settings have these words too, as in PER_TOKEN_SCALES=1, so the value must look like a secret as well.
LIKELY_NAME = re.compile(r"(?i)(TOKEN|KEYS?|_PWD|SALT|JWT|DSN|WEBHOOK|HEADERS|COOKIE)(_|$)")
IN_TEXT = re.compile(
    r"://[^\s/@]{1,500}@|\bBearer \S|\b(gh[pousr]_|github_pat_|nvapi-|xox[a-z]-|AKIA|eyJ)[\w-]{12}"
    r"|(?i:(password|secret|signature|api.?key|[?&][\w-]{0,20}(token|key))=|/webhooks?/|//hooks\.)"
)
IN_JSON = re.compile(r'"([\w-]{1,100})"\s*:\s*"[^"<\[]')  # a tokenizer's special tokens start with a bracket
RANDOM = re.compile(r"(?=.*\d)(?=.*[a-zA-Z])[A-Za-z0-9+]{32,}=*")


def is_secret_name(name: str) -> bool:
    return bool(SECRET_NAME.search(name) or SURE_NAME.search(name))


def may_be_secret_name(name: str) -> bool:
    return is_secret_name(name) or bool(LIKELY_NAME.search(name))


def is_secret_variable(name: str, value: str) -> bool:
    return is_secret_name(name) or (
        may_be_secret_name(name) and len(value) >= 6 and not re.match(r"\d+$|[/~]|\./", value)
    )


def looks_secret(text: str) -> bool:
    is_named = any(map(is_secret_name, IN_JSON.findall(text)))
    return bool(is_named or SECRET_VALUE.fullmatch(text) or KNOWN_TOKEN.search(text) or IN_TEXT.search(text))


def looks_random(value: str) -> bool:
    """Tell whether a variable's value is one long run of letters and digits, and not a commit's hash."""
    return bool(RANDOM.fullmatch(value)) and not re.fullmatch(r"[0-9a-f]{40}", value)
