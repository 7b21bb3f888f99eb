"""What the engines share: how `args` become flags, and how a log gives up the cause of a failed boot."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from seatrial.base.console import plain
from seatrial.base.errors import BadKey, raise_together
from seatrial.spec.flags import flag_name

CONTAINER_HUB = "/models/hub"
CONTAINER_MODEL = "/models/lane"


@dataclass(frozen=True)
class Failure:
    pattern: str
    remedy: str
    repeats: bool = True  # a refusal that a second boot would only repeat


@dataclass(frozen=True)
class CacheSettings:
    """How a lane's flags size its KV cache. One of the first three decides."""

    fraction: float | None = None  # of the board: the cache is what the model leaves of that
    pinned_gib: float | None = None
    contexts: int | None = None  # room for exactly this many whole contexts
    value_bytes: float = 2
    is_type_set: bool = True  # else the model's files may choose another
    smaller_type: tuple[str, float] | None = None  # a setting to suggest, and its bytes a value
    block_tokens: int = 1
    batch_tokens: int = 0


@dataclass(frozen=True)
class BootFacts:
    memory: dict[str, float] = field(default_factory=dict)  # for a lane's memory table
    kv_gib: float | None = None
    kv_tokens: int | None = None
    context: int | None = None


def last_numbers(pattern: str, log: str) -> list[float]:
    """Return the groups of the last match, since a log may hold several boots. `#` in the pattern is a number."""
    matches = list(re.finditer(pattern.replace("#", r"(\d[\d,]*(?:\.\d+)?)").replace(" ", r"\s+"), log))
    return [float(group.replace(",", "")) for group in matches[-1].groups()] if matches else []


def flags(args: Mapping[str, Any]) -> list[str]:
    argv = []
    for key, value in args.items():
        flag = key if key.startswith("-") else f"--{key}"
        if value is True:
            argv.append(flag)
        elif value is False:
            name = flag.lstrip("-")
            argv.append(f"--{name.removeprefix('no-')}" if name.startswith("no-") else f"--no-{name}")
        elif value is not None:
            items = value if isinstance(value, list) else [value]
            argv += [flag, *(item if isinstance(item, str) else _json(item) for item in items)]
    return argv


def managed_flag_mistakes(args: Mapping[str, Any], managed: Mapping[str, str]) -> Iterator[BadKey]:
    for key in args:
        if owner := managed.get(flag_name(key)):
            yield BadKey(f"args.{key}", f"Seatrial sets this flag from {owner}. Remove it from `args`.")


def refuse_managed_flags(args: Mapping[str, Any], managed: Mapping[str, str]) -> None:
    raise_together(managed_flag_mistakes(args, managed))


def mount_local_model(model: Path) -> tuple[str, list[tuple[str, str]]]:
    """Return a local model's path in a container, and the mount that puts it there."""
    target = f"{CONTAINER_MODEL}/{model.name}"
    is_split = "-00001-of-" in model.name  # the other parts of a split GGUF lie beside the first
    return target, [(str(model.parent), CONTAINER_MODEL) if is_split else (str(model), target)]


def python_health_command(url: str) -> list[str]:
    script = f"import urllib.request as r; r.build_opener(r.ProxyHandler({{}})).open('{url}', timeout=5)"
    return ["python3", "-c", script]


def diagnose(log: str, failures: Sequence[Failure]) -> tuple[str, Failure | None]:
    """Return the line of the log that best explains a failed boot, and the known failure that it shows."""
    lines = [line.strip() for line in plain(log).splitlines() if line.strip()]
    for failure in failures:
        pattern = re.compile(failure.pattern)
        # From the end: a traceback shows the source of a `raise` before the message that it made.
        if found := next((line for line in reversed(lines) if pattern.search(line)), None):
            return found, failure
    # The first exception is the cause; later ones are other processes noticing it.
    for pattern in (re.compile(r"\w(Error|Exception): "), re.compile(r"(?i)\b(error|fatal|failed)\b")):
        if found := next((line for line in lines if pattern.search(line)), None):
            return found, None
    return (lines[-1] if lines else "(its log is empty)"), None


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))
