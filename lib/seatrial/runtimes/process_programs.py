"""The program that a service of the `process` runtime would run now: where it is, and what identifies it."""

import shutil
import sys
from contextlib import suppress
from importlib import metadata
from pathlib import Path

from seatrial.base.errors import CouldNotRun
from seatrial.base.files import content_hash
from seatrial.engines import ENGINES, llamacpp_programs
from seatrial.spec.release import ROUTES_FLAG, Service
from seatrial.spec.shape import GATEWAY


def executable(service: Service) -> str:
    program = service.command[0]
    if service.name == GATEWAY:
        return sys.executable
    if program == llamacpp_programs.SERVER:
        return str(llamacpp_programs.program(program))
    if found := shutil.which(program) or shutil.which(program, path=Path(sys.executable).parent):
        return str(Path(found).absolute())
    raise CouldNotRun(f"{service.name}: `{program}` was not found. Install it, or set the lane's `command`.")


def describe(service: Service) -> str:
    """Name the program for the evidence: by its version where that is quick to ask, and else by its path."""
    if service.name == GATEWAY:
        packages = ("httptools", "uvloop") if ROUTES_FLAG in service.arguments else ("aiohttp",)
        return ", ".join(f"{package} {metadata.version(package)}" for package in packages)
    return llamacpp_programs.describe() if service.command[0] == llamacpp_programs.SERVER else executable(service)


def needs_fetching(service: Service) -> bool:
    return service.command[0] == llamacpp_programs.SERVER and not llamacpp_programs.is_at_hand()


def files_fingerprint(service: Service) -> str:
    """Identify the program's file, and those of the engine or script that a wrapper or an interpreter is given."""
    if service.name == GATEWAY:  # its source is part of its hash
        return ""
    engines, words = {engine.COMMAND[0] for engine in ENGINES.values()}, service.command[1:]
    files = [executable(service), *(shutil.which(word) for word in words if word in engines or word.startswith("/"))]
    files += [word for word in words if word.startswith("/") and word.endswith((".py", ".sh"))]
    identities = []
    for file in filter(None, files):
        with suppress(OSError):
            status = Path(file).stat()
            identities.append((status.st_ino, status.st_size, status.st_mtime_ns))
    return content_hash(identities)
