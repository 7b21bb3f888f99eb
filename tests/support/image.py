"""A small image made from this machine's own files (sh, curl, Python, a few packages), so no test needs a registry."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement

from tests.support.box import IMAGE

PACKAGES = ("aiohttp", "httptools", "prometheus_client", "uvloop")  # the scripted engine's, and the gateway's
VARIABLES = ("PATH=/link:/usr/bin:/bin", "PYTHONPATH=/site")


def ensure_image():
    if subprocess.run(["docker", "image", "inspect", IMAGE], capture_output=True).returncode == 0:
        return
    with tempfile.NamedTemporaryFile(suffix=".tar") as archive:
        write_root(archive.name)
        changes = [f"--change=ENV {variable}" for variable in VARIABLES]
        subprocess.run(["docker", "import", *changes, archive.name, IMAGE], check=True)


def write_root(archive):
    python, stdlib = Path(sys.executable).resolve(), Path(sysconfig.get_path("stdlib"))
    left_out = {"site-packages", "test", "idlelib", "tkinter", "ensurepip"}
    files = {python: python, Path("/bin/sh"): Path("/bin/sh"), Path("/usr/bin/curl"): Path(shutil.which("curl"))}
    for path in stdlib.rglob("*"):
        top = path.relative_to(stdlib).parts[0]
        if path.is_file() and top not in left_out and not top.startswith("config-") and ".opt-" not in path.name:
            files[path] = path
    packaged = [file for name in PACKAGES for file in _files_of(name) if ".." not in file.parts]
    files |= {Path("/site") / file: Path(file.locate()) for file in packaged}
    programs = [source for source in files.values() if source.suffix == ".so"] + list(files.values())[:3]
    linked = subprocess.run(["ldd", *programs], capture_output=True, text=True).stdout
    files |= {Path(path): Path(path) for path in re.findall(r"(/\S+) \(0x", linked)}
    # conda-forge's programs link to these parts of glibc, which Python and curl may not.
    libc = next(path for path in files if path.name == "libc.so.6").parent
    files |= {libc / name: libc / name for name in ("libpthread.so.0", "libdl.so.2", "librt.so.1", "libm.so.6")}
    with tarfile.open(archive, "w", dereference=True) as tar:
        for target, source in files.items():
            tar.add(source, arcname=os.path.normpath(target))
        link = tarfile.TarInfo("link/python3")
        link.type, link.linkname = tarfile.SYMTYPE, str(python)
        tar.addfile(link)


def _files_of(name):
    yield from metadata.files(name)
    for requirement in map(Requirement, metadata.requires(name) or []):
        if requirement.marker is None or requirement.marker.evaluate({"extra": ""}):
            yield from _files_of(requirement.name)
