"""Finding the engines that a launch starts, behind its shells, its wrappers and `docker run`."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import PurePosixPath

from seatrial.base.errors import BadInput
from seatrial.engines.for_init import ARGV_READERS
from seatrial.engines.lane_draft import CommandFlags
from seatrial.init import shell
from seatrial.init.containers import read_container
from seatrial.init.docker_run import as_service, docker_run_options
from seatrial.init.launch import ProgramLaunch, Source
from seatrial.init.shell_state import ShellState
from seatrial.init.variables import Variables, readable

MAX_SHELLS = 8  # one inside the other
MAX_WRAPPER_WORDS = 64
HARMLESS_WRAPPERS = ("exec", "nohup", "env", "time", "setsid", "sudo")  # a lane needs none of them
ONLY_MENTION = ("echo", "printf", "which", "pkill", "killall", "cmake", "make", "cp", "chmod", "ls", "grep", "pip")


@dataclass(frozen=True)
class FoundServer:
    launch: ProgramLaunch
    engine: str
    command: list[str] | None  # None: its image's entrypoint
    arguments: list[str]


def find_servers(launch: ProgramLaunch, source: Source, variables: Variables, depth: int = 0) -> Iterator[FoundServer]:
    """Yield each server of the launch, and note in `source` what else it does."""
    if depth > MAX_SHELLS:
        raise BadInput(f"its commands are nested deeper than the limit of {MAX_SHELLS}.")
    words, env, wrapper = launch.words, dict(launch.env), list[str]()
    for at, word in enumerate(words[:MAX_WRAPPER_WORDS]):
        if word in ONLY_MENTION or words[0].startswith("-"):  # the second: flags for an image's own entrypoint
            break
        rest = replace(launch, words=words[at:], env=env, skipped_words=[*launch.skipped_words, *wrapper])
        if (assignment := shell.ASSIGNMENT.fullmatch(word)) and not wrapper:
            env[assignment[1]] = assignment[2]
        elif (found := _started_by(rest, source, variables, depth)) is not None:
            if wrapper:
                source.leave_out(
                    launch.label, f"the wrapper {command_name(wrapper)}: the lane starts the server itself"
                )
            yield from found
            return
        elif wrapper or not (word in HARMLESS_WRAPPERS or word.startswith("-")):
            wrapper.append(word)
    if server := _of_image(launch):
        yield server
    elif words:
        source.leave_out(launch.label, f"the command {command_name(wrapper or words)}: it is not run")


def find_in_script(
    launch: ProgramLaunch, script: str, source: Source, variables: Variables, depth: int = 0
) -> Iterator[FoundServer]:
    """Yield each server that shell text starts. `variables` is that shell's, and `launch` gives all but its words."""
    state = ShellState(launch, variables)
    for command in shell.commands(script, variables):
        if command.words[0] == "exit" and not command.is_conditional:
            return
        if not state.apply(command):
            yield from find_servers(state.launch_of(command.words), source, variables, depth + 1)
        if command.is_redirected:
            source.leave_out(launch.label, "a redirection: `seatrial logs` shows the lane's output")


def _started_by(
    launch: ProgramLaunch, source: Source, variables: Variables, depth: int
) -> Iterator[FoundServer] | None:
    """Return the servers that the launch's first word starts, or None if it is no engine, shell or `docker run`."""
    words = launch.words
    for engine, reader in ARGV_READERS.items():
        if split := reader.split_program(words):
            return iter([FoundServer(launch, engine, *split)])
    if (options := docker_run_options(words)) is not None and not launch.container:
        passed = replace(variables, own=variables.own | launch.env)
        inner = read_container(launch.label, as_service(options), launch.folder, passed, source)
        return find_servers(replace(inner, names=launch.names, keys=launch.keys), source, variables, depth + 1)
    has_script = [at for at, word in enumerate(words[1:4], 2) if re.fullmatch("-[a-z]*c", word) and words[at:]]
    if PurePosixPath(words[0]).name in ("sh", "bash") and has_script:
        own = Variables({}) if launch.container else replace(variables, own={})
        return find_in_script(launch, words[has_script[0]], source, own, depth)
    return None


def _of_image(launch: ProgramLaunch) -> FoundServer | None:
    """Return the server that the image's entrypoint starts with these words, by its name or else by its flags."""
    if not launch.container or launch.container.has_own_entrypoint:
        return None
    image, flags = launch.container.image.lower(), CommandFlags(launch.words)
    by_name = [engine for engine, reader in ARGV_READERS.items() if reader.IMAGE.search(image)]
    by_flags = [engine for engine, reader in ARGV_READERS.items() if flags.find(*reader.TELLING_FLAGS)]
    for engine in by_name or (by_flags if len(flags.leading) < 2 else []):
        if (arguments := ARGV_READERS[engine].image_arguments(launch.words)) is not None:
            return FoundServer(
                replace(launch, env=ARGV_READERS[engine].IMAGE_ENV | launch.env), engine, None, arguments
            )
    return None


def command_name(words: list[str]) -> str:
    """Name a command by its first words. Later ones may be secrets."""
    if words[1:2] == ["-m"] and words[0].rpartition("/")[2].startswith("python"):
        return f"`{readable(' '.join(words[:3])):.80}`"
    is_verb = (
        words[1:] and re.fullmatch(r"[a-z]{2,12}|[\w./-]*/[\w.-]+|[\w-]+\.(sh|py)", words[1]) and words[0] != "echo"
    )
    return f"`{readable(' '.join(words[: 2 if is_verb else 1]).partition('=')[0]):.80}`"
