"""The running Seatrial as a wheel. It is packed from the installed files, so it needs no checkout and no network."""

import base64
import functools
import hashlib
import io
import os
import zipfile
from importlib import metadata
from pathlib import Path

from seatrial import __version__
from seatrial.base import paths
from seatrial.base.files import content_hash

NAME = f"seatrial-{__version__}-py3-none-any.whl"
SUFFIXES = (".py", ".typed", ".toml", ".jinja", ".txt", ".jsonl")


@functools.cache
def build() -> str:
    """Return the version, with a hash of the code: two checkouts may share a number."""
    code = {name: content_hash(content) for name, content in _files().items() if name.endswith(".py")}
    return f"{__version__}+{content_hash(code)}"


@functools.cache
def wheel() -> bytes:
    info, installed = f"seatrial-{__version__}.dist-info", metadata.distribution("seatrial")
    files = _files() | {
        f"{info}/METADATA": (installed.read_text("METADATA") or installed.read_text("PKG-INFO") or "").encode(),
        f"{info}/entry_points.txt": (installed.read_text("entry_points.txt") or "").encode(),
        f"{info}/WHEEL": b"Wheel-Version: 1.0\nGenerator: seatrial\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    packed, record = io.BytesIO(), ""
    with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
            digest = base64.urlsafe_b64encode(hashlib.sha256(content).digest()).decode().rstrip("=")
            record += f"{name},sha256={digest},{len(content)}\n"
        archive.writestr(f"{info}/RECORD", f"{record}{info}/RECORD,,\n")
    return packed.getvalue()


def _files() -> dict[str, bytes]:
    root = paths.packaged("__init__.py").parent
    found = (Path(folder, name) for folder, _, names in os.walk(root, followlinks=True) for name in names)
    return {str(path.relative_to(root.parent)): path.read_bytes() for path in found if path.suffix in SUFFIXES}
