"""A `docker run` command, put in the words of a Compose service."""

import re
from collections import deque
from pathlib import PurePosixPath
from typing import Any

from seatrial.base.errors import BadInput

# Every other option takes a value.
SWITCHES = (
    *("--privileged", "--read-only", "--publish-all", "--no-healthcheck", "--oom-kill-disable", "--init", "--replace"),
    *("--sig-proxy", "--disable-content-trust", "--use-api-socket"),
)
OF_THE_TERMINAL = re.compile(r"-[ditq]+|--(rm|detach|interactive|tty|quiet)(=\w+)?")  # these mean nothing for a service
LISTS = {
    **dict.fromkeys(["-e", "--env"], "environment"),
    **dict.fromkeys(["-v", "--volume", "--mount"], "volumes"),
    **dict.fromkeys(["-p", "--publish"], "ports"),
    "--env-file": "env_file",
    "--gpus": "gpus",
    "--device": "devices",
}
SINGLES = {
    **dict.fromkeys(["--network", "--net"], "network_mode"),
    **dict.fromkeys(["-w", "--workdir"], "working_dir"),
    **{f"--{key}": key for key in ("entrypoint", "runtime", "restart", "ipc")},
    "--name": "container_name",
    "--shm-size": "shm_size",
    "--ulimit": "ulimits",
}


def docker_run_options(words: list[str]) -> list[str] | None:
    """Return the words after `docker run`, if these start with that."""
    if PurePosixPath(words[0]).name not in ("docker", "podman", "nerdctl"):
        return None
    rest = words[2:] if words[1:2] == ["container"] else words[1:]
    return rest[1:] if rest[:1] == ["run"] else None


def as_service(options: list[str]) -> dict[str, Any]:
    service, words = dict[str, Any](), deque(options)
    while words and words[0].startswith("-"):
        word = words.popleft()
        if OF_THE_TERMINAL.fullmatch(word):
            continue
        short = re.fullmatch(r"-[dit]*([A-Za-z])=?(.*)", word, re.DOTALL)
        option, value = (f"-{short[1]}", short[2]) if short else word.partition("=")[::2]
        if not value and "=" not in word and option not in (*SWITCHES, "-P"):
            value = words.popleft() if words else ""
        if option in LISTS:
            service.setdefault(LISTS[option], []).append(_long_volume(value) if option == "--mount" else value)
        else:
            service[SINGLES.get(option, option)] = value
    if not words:
        raise BadInput("its `docker run` names no image.")
    return service | {"image": words.popleft(), "command": list(words)}


def _long_volume(text: str) -> dict[str, str]:
    spellings = {"src": "source", "dst": "target", "destination": "target", "ro": "read_only", "readonly": "read_only"}
    fields = (field.partition("=") for field in text.split(","))
    return {spellings.get(key, key): value or "true" for key, _, value in fields}
