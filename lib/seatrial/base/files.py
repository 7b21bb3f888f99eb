"""Reading users' files, and writing ours so that a power cut leaves the old or the new."""

import fcntl
import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime, timezone
from pathlib import Path
from typing import Any, BinaryIO

from seatrial.base.errors import BadInput

MIB = 2**20
GIB = 2**30


def read_text(path: Path, limit_mib: int, errors: str = "strict") -> str:
    try:
        with path.open("rb") as file:
            data = file.read(limit_mib * MIB + 1)
    except OSError as error:
        raise BadInput(f"{path}: {error.strerror}.") from None
    if len(data) > limit_mib * MIB:
        raise BadInput(f"{path}: larger than the limit of {limit_mib} MiB. Is it the right file?")
    try:
        return data.decode("utf-8-sig", errors)
    except UnicodeDecodeError as error:
        raise BadInput(f"{path}: not UTF-8 text (byte {error.start}). Save it as UTF-8.") from None


def read_json_value(path: Path, limit_mib: int) -> Any:
    try:
        return json.loads(read_text(path, limit_mib))
    except (ValueError, RecursionError) as error:
        raise BadInput(f"{path}: not valid JSON: {error}.") from None


def read_json(path: Path, limit_mib: int) -> dict[str, Any]:
    """Read a file that must hold a JSON object."""
    if not isinstance(value := read_json_value(path, limit_mib), dict):
        raise BadInput(f"{path}: not a JSON object. Is it the right file?")
    return value


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a draft's path, and rename the draft into place if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{os.getpid()}.part")
    try:
        yield draft
        _sync(draft)
        draft.replace(path)
        _sync(path.parent)
    finally:
        draft.unlink(missing_ok=True)


def write_whole(path: Path, content: str | bytes) -> None:
    with replacing(path) as draft:
        draft.write_bytes(content.encode() if isinstance(content, str) else content)


def write_if_different(path: Path, content: bytes) -> None:
    if not (path.exists() and path.read_bytes() == content):
        write_whole(path, content)


def write_new(path: Path, content: str) -> None:
    """Write a file that must not exist yet."""
    data = content.encode(errors="surrogateescape")
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("xb") as file:
        file.write(data)


def write_even_if_full(path: Path, content: bytes) -> None:
    """Write JSON atomically. If the disk has no room for a draft, overwrite the old file, padded with spaces."""
    try:
        write_whole(path, content)
    except OSError:
        with path.open("r+b") as file:
            file.write(content.ljust(os.fstat(file.fileno()).st_size))
            file.flush()
            os.fsync(file.fileno())


def write_json(path: Path, value: Any) -> None:
    write_whole(path, json.dumps(value, indent=2, default=str) + "\n")


@contextmanager
def locked_folder(folder: Path, *, shared: bool = False) -> Iterator[None]:
    """Lock a folder, not a file: a write replaces its file, and a lock file would litter a repository."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_SH if shared else fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def content_hash(value: Any) -> str:
    """Return twelve hex digits for bytes, or for JSON whatever the order of its keys."""
    data = value if isinstance(value, bytes) else json.dumps(value, sort_keys=True).encode()
    return hashlib.sha256(data).hexdigest()[:12]


def file_hash(path: Path) -> str:
    """Return the whole SHA-256, of a file of any size."""
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(MIB):
            digest.update(block)
    return digest.hexdigest()


def file_fingerprint(path: Path) -> str:
    """Return a hash of the name, size and modification time of a file, or of each file in a folder."""
    files = sorted(path.iterdir()) if path.is_dir() else [path]
    return content_hash([(f.name, f.stat().st_size, f.stat().st_mtime_ns) for f in files if f.is_file()])


def utc_now() -> str:
    return datetime.now(timezone.utc).isoformat(timespec="milliseconds").replace("+00:00", "Z")


def open_private(path: Path, *, truncate: bool = False) -> BinaryIO:
    """Open a log or a database to append to, for its owner alone: a secret may be in it."""
    flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND | (os.O_TRUNC if truncate else 0)
    file = os.fdopen(os.open(path, flags, 0o600), "ab", buffering=0)
    make_private(path)
    return file


def make_private(path: Path) -> None:
    with suppress(OSError):  # it is gone, or another user's, or its file system has no modes
        path.chmod(path.stat().st_mode & 0o700)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
