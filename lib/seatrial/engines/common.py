"""What the engines share: turning `args` into flags, mounting models, and finding the cause of a failed boot."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from seatrial.base.console import plain
from seatrial.base.errors import BadKey, raise_together
from seatrial.models.hub import gguf_parts
from seatrial.spec.flags import flag_name

if TYPE_CHECKING:
    from seatrial.spec.shape import Mount

CONTAINER_HUB = "/models/hub"
CONTAINER_MODEL = "/models/lane"
# A line that its logger calls harmless: vLLM's, Python's and llama.cpp's.
HARMLESS = re.compile(r"(\([^)]*\) )*(WARNING|INFO|DEBUG)\b|\S+: \w*Warning: |([\d.]+ )?[WID] |warn(ing)?: ")
# pydantic gives the cause on the line after this, and vLLM starts each line with its process.
VALIDATION_HEADING = re.compile(r"(validation errors? for \w+)\r?\n(?:\([^)\n]*\))? *")


@dataclass(frozen=True)
class Failure:
    pattern: str
    remedy: str
    repeats: bool = True  # a refusal that a second boot would only repeat
    is_of_free_memory: bool = False  # it follows from a reading of free memory, which is noisy on unified memory

    def would_repeat(self, unified_memory: bool) -> bool:
        return self.repeats and not (unified_memory and self.is_of_free_memory)


@dataclass(frozen=True)
class KnownImage:
    """What is known of a published image before it is pulled."""

    pattern: str  # of its name
    cuda_major: int | None = None
    disk_gib: float | None = None  # roughly, once unpacked
    command: list[str] | None = None  # if the engine is not where its own image has it


@dataclass(frozen=True)
class CacheSettings:
    """How a lane's flags size its KV cache. The size comes from `pinned_gib`, `fraction` or `contexts`."""

    fraction: float | None = None  # of the board: the cache is what the model leaves of that
    pinned_gib: float | None = None
    contexts: int | None = None  # room for exactly this many whole contexts
    value_bytes: float = 2
    is_type_set: bool = True  # else the model's files may choose another
    smaller_type: tuple[str, float] | None = None  # a setting to suggest, and its bytes a value
    block_tokens: int = 1
    batch_tokens: int = 0
    why_estimated: str = ""  # a flag that changes the cache in a way that Seatrial does not follow
    is_in_host_memory: bool = False  # and not on a discrete GPU
    tensor_parallel: int = 1
    pipeline_parallel: int = 1
    gpu_count: int = 1  # of this box's
    spreads_over_gpus: bool = False  # it takes every GPU that it sees, in shares that it chooses
    least_weights: float = 0  # the share of the files' size that is sure to be loaded
    may_quantize: bool = False  # it may quantize weights as it loads them
    may_use_other_boxes: bool = False
    extends_context: bool = False  # its flags stretch the model's own window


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


def flags(args: Mapping[str, Any], short: re.Pattern[str] | None = None) -> list[str]:
    """Render `args`. A key that matches `short` gets one dash."""
    argv = []
    for key, value in args.items():
        flag = key if key.startswith("-") else f"-{key}" if short and short.fullmatch(key) else f"--{key}"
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


def mount_local_model(model: Path, own: Sequence[Mount] = ()) -> tuple[str, list[tuple[str, str]]]:
    """Return a local model's path in a container, and the mounts that put it there. `own` are the lane's mounts."""
    target = f"{CONTAINER_MODEL}/{model.name}"
    if "-00001-of-" in model.name:  # the other parts of a split GGUF lie beside the first
        return target, mount_with_links(model.parent, CONTAINER_MODEL, gguf_parts(model), own)
    return target, mount_with_links(model, target, model.rglob("*") if model.is_dir() else [], own)


def mount_with_links(folder: Path, target: str, files: Iterable[Path], own: Sequence[Mount]) -> list[tuple[str, str]]:
    """Return a folder's mount, and one for each link that leads out of it, as those of a hub snapshot do."""
    mounts, mounted = {target: str(folder)}, [target, *(mount.target for mount in own)]
    for link in sorted(file for file in files if file.is_symlink() and file.exists()):
        inside = os.path.normpath(Path(target, link.parent.relative_to(folder), link.readlink()))
        if not any(map(Path(inside).is_relative_to, mounted)):
            mounts[inside] = str(link.resolve())
    return [(source, inside) for inside, source in mounts.items()]


def files_named_by(args: Mapping[str, Any], file_flags: Container[str]) -> list[tuple[str, str]]:
    """Return the key and the path for each text that `args` gives one of these flags."""
    given = [(key, value if isinstance(value, list) else [value]) for key, value in args.items()]
    return [
        (key, path) for key, items in given if flag_name(key) in file_flags for path in items if isinstance(path, str)
    ]


def count_of(value: object) -> int:
    """Read a flag's whole number, which may be in quotes. Return zero if it is unset or anything else."""
    return int(str(value)) if re.fullmatch(r"[0-9]{1,12}", str(value)) else 0


def known_image(image: str, known: Sequence[KnownImage]) -> KnownImage:
    return next((entry for entry in known if re.search(entry.pattern, image)), KnownImage(""))


def python_health_command(url: str) -> list[str]:
    script = f"import urllib.request as r; r.build_opener(r.ProxyHandler({{}})).open('{url}', timeout=5)"
    return ["python3", "-c", script]


def socket_health_command(path: str) -> list[str]:
    connect = f"c = h.HTTPConnection('lane'); c.sock = s.socket(s.AF_UNIX); c.sock.connect({path!r})"
    ask = "c.sock.settimeout(5); c.request('GET', '/health'); exit(c.getresponse().status != 200)"
    return ["python3", "-c", f"import http.client as h, socket as s; {connect}; {ask}"]


def diagnose(log: str, failures: Sequence[Failure]) -> tuple[str, Failure | None]:
    """Return the line of the log that best explains a failed boot, and the known failure that it shows."""
    lines = [line.strip() for line in VALIDATION_HEADING.sub(r"\1: ", plain(log)).splitlines() if line.strip()]
    last, lines = lines[-1:], [line for line in lines if not HARMLESS.match(line)]
    for failure in failures:
        pattern = re.compile(failure.pattern)
        # From the end: a traceback shows the source of a `raise` before the message that it made.
        if found := next((line for line in reversed(lines) if pattern.search(line)), None):
            return found, failure
    # The first exception is the cause; later ones are other processes noticing it.
    for pattern in (re.compile(r"\w(Error|Exception): "), re.compile(r"(?i)\b(error|fatal|failed)\b")):
        if found := next((line for line in lines if pattern.search(line)), None):
            return found, None
    return (last[0] if last else "(its log is empty)"), None


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))
