"""From a pasted command or a file to the servers that it starts."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from seatrial.base.errors import BadInput
from seatrial.base.files import read_text
from seatrial.base.tomlfile import MAX_MIB
from seatrial.base.yamlfile import read_yaml
from seatrial.init.compose_source import compose_variables, read_compose
from seatrial.init.launch import ProgramLaunch, Source
from seatrial.init.llama_swap_source import read_llama_swap
from seatrial.init.recipe_source import read_recipe
from seatrial.init.servers import FoundServer, command_name, find_in_script, find_servers
from seatrial.init.shell import SCRIPT_FOLDER
from seatrial.init.variables import Variables

MAX_LAUNCHES = 1000
KINDS = "a Compose file (`services`), a recipe (`model` or `command`) or a llama-swap config (`models`)"


def read_command(text: str, script: Path | None = None) -> tuple[Source, list[FoundServer]]:
    source = Source(script.name if script else "a command")
    variables = Variables({**os.environ, "PWD": str(Path.cwd())})
    variables.own |= {SCRIPT_FOLDER: str(script.absolute().parent)} if script else {}
    servers = list(find_in_script(ProgramLaunch("", [], {}, Path.cwd()), text, source, variables))
    _note_variables(source, variables)
    return source, servers


def read_source(path: Path) -> tuple[Source, list[FoundServer]]:
    text = read_text(path, MAX_MIB)
    if path.suffix.lower() == ".toml":
        raise BadInput(f"{path}: a TOML file may be a shape already. Try `seatrial plan --shape {path}`.")
    if path.suffix.lower() == ".sh" or text.startswith("#!"):
        with _naming(path):
            return read_command(text, path)
    document = read_yaml(path)
    if not isinstance(document, dict) or not {"services", "models", "model", "command"} & set(document):
        raise BadInput(f"{path}: it is not {KINDS}. Give a command line with --command.")
    with _naming(path.absolute()):
        return _read_document(document, path.absolute())


def _read_document(document: dict[str, Any], path: Path) -> tuple[Source, list[FoundServer]]:
    source = Source(path.name)
    variables = compose_variables(path.parent) if "services" in document else Variables(os.environ)
    if "services" in document or "models" in document:
        read = read_compose if "services" in document else read_llama_swap
        read(document, path, variables, source)
        servers = list(_servers_of_launches(source, variables))
    else:
        launch, script = read_recipe(document, path, variables, source)
        servers = list(find_in_script(launch, script, source, Variables({})))
    _note_variables(source, variables)
    return source, servers


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except BadInput as error:
        raise BadInput(f"{path}: {error}") from None


def _servers_of_launches(source: Source, variables: Variables) -> Iterator[FoundServer]:
    """Yield each launch's servers. Of a launch without one, a single line is left in `not_carried`."""
    if len(source.launches) > MAX_LAUNCHES:
        raise BadInput(f"it has more services or models than the limit of {MAX_LAUNCHES:,}.")
    for launch in source.launches:
        try:
            servers = list(find_servers(launch, source, variables))
            what = command_name(launch.words) if launch.words else "its image"
            problem = f"{what} starts no vLLM or llama.cpp server"
            if launch.container and "llama-swap" in launch.container.image:
                problem = "it is llama-swap. Give its own config to --source"
        except BadInput as error:
            servers, problem = [], str(error)
        if not servers:
            source.leave_out_whole(launch.label, problem)
        yield from servers


def _note_variables(source: Source, variables: Variables) -> None:
    if taken := sorted(variables.taken - {"HOME", "PWD"}):
        source.notes.append(f"These variables were read now, and the shape will not follow them: {', '.join(taken)}")
