"""Secrets, e-mail addresses and home folders, taken out of text before a model can learn them."""

import json
import re
from collections import Counter
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class RedactionRule:
    kind: str
    hints: tuple[str, ...]  # in lower case. Looking for them first is many times quicker than the pattern
    pattern: re.Pattern[str]
    replacement: str


TOKENS = {
    "sk-": r"[\w-]{16,}",
    "sk_live_": r"\w{12,}",
    "sk_test_": r"\w{12,}",
    "hf_": r"[A-Za-z0-9]{16,}",
    **{f"gh{kind}_": r"\w{20,}" for kind in "pousr"},
    "github_pat_": r"\w{20,}",
    "glpat-": r"[\w-]{16,}",
    "xox": r"[a-z]-[\w-]{10,}",
    "AKIA": r"[A-Z0-9]{16}",
    "ASIA": r"[A-Z0-9]{16}",
    "AIza": r"[\w-]{30,}",
    "nvapi-": r"[\w-]{20,}",
    "rpa_": r"\w{20,}",
    "eyJ": r"[\w-]{8,}\.[\w-]{8,}\.[\w-]*",
}
NAMES = (
    *("password", "passwd", "passphrase", "pwd", "_pass", "secret", "apikey", "api key", "api-key", "api_key"),
    *("accesskey", "access_key", "secretkey", "secret_key", "private_key", "access_token", "auth_token", "api_token"),
)
PLAIN_NAMES = ("token", "_key")  # code and prose are full of these, so their value must look random
IS = r"""(?:\\?["'])?\*{0,2}(?:: str)?[ \t]{0,8}"""
SETS = rf"{IS}[:=]\*{{0,2}}[ \t]{{0,8}}"
CODE = r"(?:true|false|none|null)\b|[$=\[{<]|[a-z_.]{1,60}[(\[]|(?:self|os|args|config|settings)\."
# A quoted value, any but code after `=`, or after `:` one that is no plain word: "Password: required" is prose.
ASSIGNED = rf"""(?:({SETS}\\?["'])(?!\[secret])[^"'\n\\]{{4,200}}|({IS}=[ \t]{{0,8}})(?!{CODE})[^\s"'&,;)\\]{{4,}}"""
ASSIGNED += rf"""|({SETS})(?!{CODE})(?=[^\s"',;]{{0,200}}[\d!@#%^&+/])[^\s"',;)\\]{{6,}})"""
RANDOM = rf"""({SETS}\\?["']?)(?!{CODE})(?=[\w+/=.-]{{0,200}}\d)[\w+/=.-]{{12,}}"""
AT_DOMAIN = re.compile(r"@(?<!\bgit@)(?!self\.)(?:[\w-]{1,63}\.){1,8}[^\W\d_]{2,24}")
LOCAL_PART = re.compile(r"[\w.+%-]+")
USER = r"(?![\w-]+\.(?:html?|php|aspx?)\b)[\w-]+(?:\.[\w-]+)*"


def _rule(kind: str, hints: tuple[str, ...], pattern: str, replacement: str) -> RedactionRule:
    return RedactionRule(kind, tuple(hint.lower() for hint in hints), re.compile(pattern), replacement)


RULES = [
    _rule(
        "secret", ("private key",), r"(?s)-----BEGIN [A-Z ]{0,20}PRIVATE KEY.*?(-----END [A-Z ]+-----|\Z)", "[secret]"
    ),
    *(_rule("secret", (start,), rf"{start}(?<![\w-]{start}){rest}", "[secret]") for start, rest in TOKENS.items()),
    _rule("secret", ("://",), r"(://[^\s:/@]{0,100}:)[^\s/]{1,200}@", r"\1[secret]@"),
    _rule("secret", ("bearer ",), r"([Bb]earer )(?=[\w.~+/=-]{0,200}\d)[\w.~+/=-]{12,}", r"\1[secret]"),
    _rule("secret", ("authorization: ",), r"(?i)(authorization: (?:basic|token) )[\w+/=.-]{8,}", r"\1[secret]"),
    _rule("secret", ("--password ",), r"(--password )(?![-$\[])\S+", r"\1[secret]"),
    _rule("secret", ("curl ",), r"""( (?:-u|--user) ["']?[^\s:]{1,100}:)(?![$\[])[^\s"']+""", r"\1[secret]"),
    *(_rule("secret", (name,), rf"(?i)({name}){ASSIGNED}", r"\1\2\3\4[secret]") for name in NAMES),
    *(_rule("secret", (name,), rf"(?i)({name}){RANDOM}", r"\1\2[secret]") for name in PLAIN_NAMES),
    _rule("home", (":\\users\\",), r"(?i)\b[a-z]:\\+users\\+(?:[^\\\n\"']{1,40}(?=\\)|[\w.-]+)", "~"),
    _rule("home", ("/home/", "/users/"), rf"/(?<![\w.]/)(?:mnt/[a-z]/)?(?:home|Users)/{USER}", "~"),
    _rule("home", ("/root/",), r"/(?<![\w.]/)root(?=/)", "~"),
]


def redact(text: str, counts: Counter[str]) -> str:
    lowered = text.lower()
    for rule in RULES:
        for hint in rule.hints:
            if hint in lowered:
                text, found = rule.pattern.subn(rule.replacement, text)
                counts[rule.kind] += found
                break
    return _without_emails(text, counts)


def redact_nested(value: Any, counts: Counter[str]) -> Any:
    """Redact each text in a JSON value, and each one whose key names a secret, as in `"password": "..."`."""
    if isinstance(value, dict):
        return {key: _redact_field(key, inner, counts) for key, inner in value.items()}
    if isinstance(value, list):
        return [redact_nested(inner, counts) for inner in value]
    return redact(value, counts) if isinstance(value, str) else value


def _redact_field(key: str, value: Any, counts: Counter[str]) -> Any:
    is_secret = isinstance(value, str) and "[secret]" in redact(json.dumps({key: "value"}), counts)
    return "[secret]" if is_secret else redact_nested(value, counts)


def _without_emails(text: str, counts: Counter[str]) -> str:
    """Mask addresses by searching back from each @, which is much quicker than trying every word."""
    kept, start = [], 0
    for domain in AT_DOMAIN.finditer(text):
        if local := LOCAL_PART.match(text[max(start, domain.start() - 64) : domain.start()][::-1]):
            kept.append(text[start : domain.start() - local.end()])
            start = domain.end()
    counts["email"] += len(kept)
    return "[email]".join([*kept, text[start:]])
