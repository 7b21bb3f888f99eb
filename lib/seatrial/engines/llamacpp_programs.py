"""llama.cpp's programs: from the PATH if they are there, else conda-forge's CPU build, fetched once."""

import functools
import shutil
from pathlib import Path

from seatrial.base import paths, runner
from seatrial.base.console import say
from seatrial.base.errors import CouldNotRun
from seatrial.base.files import write_whole

SERVER = "llama-server"
PACKAGE = "llama.cpp * cpu*"


def prefix() -> Path:
    return paths.cache() / "llama.cpp"


def program(name: str) -> Path:
    # A build made for the box is faster: conda-forge's targets the oldest processors.
    if found := shutil.which(name):
        return Path(found).absolute()
    return install() / "bin" / name


def is_at_hand() -> bool:
    return bool(shutil.which(SERVER)) or _marker().exists()


def describe() -> str:
    server = program(SERVER)
    if server.is_relative_to(prefix()):
        return _marker().read_text()
    return _version(server, server.stat().st_ctime_ns)


@functools.cache
def _version(server: Path, changed_ns: int) -> str:
    """Ask once for each state of the file. A build for CUDA takes a second to answer."""
    lines = runner.run([server, "--version"], merge_stderr=True).splitlines()
    return "llama.cpp " + next((line for line in lines if line.startswith("version")), "of unknown version")


def install() -> Path:
    if not _marker().exists():
        from filelock import FileLock

        paths.cache().mkdir(parents=True, exist_ok=True)
        with FileLock(paths.cache() / "llama.cpp.lock"):
            if not _marker().exists():
                say("Fetching llama.cpp from conda-forge, once.")
                write_whole(_marker(), _install())
    return prefix()


def _marker() -> Path:
    return prefix() / "installed.txt"


def _install() -> str:
    from seatrial.base import conda_forge

    try:
        return f"{conda_forge.install(PACKAGE, prefix())} (conda-forge)"
    except CouldNotRun as error:
        raise CouldNotRun(f"Cannot fetch llama.cpp: {error}\nRetry, or put {SERVER} on the PATH.") from None
