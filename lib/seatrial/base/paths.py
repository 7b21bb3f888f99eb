"""Where state, downloads and evidence live."""

import hashlib
import os
from importlib import resources
from pathlib import Path

import platformdirs

from seatrial.base.files import content_hash

BOOT_ID = Path("/proc/sys/kernel/random/boot_id")


def home() -> Path:
    return _from_environment("SEATRIAL_HOME") or platformdirs.user_state_path("seatrial")


def sent() -> Path:
    """Return the folder of the shapes that a fleet sent to this box."""
    return home() / "sent"


def cache() -> Path:
    return _from_environment("SEATRIAL_CACHE") or platformdirs.user_cache_path("seatrial")


def evidence() -> Path:
    if chosen := _from_environment("SEATRIAL_EVIDENCE"):
        return chosen
    for folder in (Path.cwd(), *Path.cwd().parents):
        is_library = (folder / "evidence" / "writer.py").exists()  # Seatrial's own package has folders of both names
        if (folder / "evidence").is_dir() and (folder / "shapes").is_dir() and not is_library:
            return folder / "evidence"
    return home() / "evidence"


def state_file() -> Path:
    return home() / "state.json"


def state_backup_file() -> Path:
    """Return the copy of the state as it was when a release last went live."""
    return home() / "state.backup.json"


def hub() -> Path:
    """Return the folder of Hugging Face downloads, in that library's own cache layout."""
    return cache() / "hub"


def packaged(name: str) -> Path:
    return Path(str(resources.files("seatrial") / name)).resolve()


def project() -> str:
    """Return the name that marks this home's containers and processes, so that two homes never share any."""
    return "seatrial-" + hashlib.sha256(os.fsencode(home().resolve())).hexdigest()[:8]


def expand(text: str) -> Path:
    """Expand `~`. Unlike Path.expanduser, this leaves `~nobody` as it is, to be reported as a missing file."""
    return Path(os.path.expanduser(text))  # noqa: PTH111


def release_folder(release_hash: str) -> Path:
    return home() / "releases" / release_hash


def routing_folder() -> Path:
    """Return the folder of the two files that the gateway reloads. Its container can read it, so it holds no secret."""
    return home() / "gateway"


def routes_file() -> Path:
    return routing_folder() / "routes.json"


def sockets_folder() -> Path:
    """Return the folder through which the gateway's container reaches a lane on the box's own network."""
    return routing_folder() / "sockets"


def keys_file() -> Path:
    return routing_folder() / "keys.json"


def own_key_file() -> Path:
    """Return the file of the key that Seatrial's own commands use, once the gateway has named keys."""
    return home() / "own.key"


def copies() -> Path:
    """Return the folder of the releases' copies of small files, each in a folder that its hash names."""
    return home() / "files"


def copy_path(source: str, content: bytes) -> Path:
    return copies() / content_hash(content) / Path(source).name


def gateway_folder(files_hash: str) -> Path:
    return copies() / files_hash


def events_file() -> Path:
    return home() / "events.jsonl"


def watcher_log() -> Path:
    return home() / "watcher.log"


def homes_folder() -> Path:
    """Return the folder in which each home that uses this cache leaves its path."""
    return cache() / "homes"


def _from_environment(name: str) -> Path | None:
    value = os.environ.get(name)
    return expand(value).resolve() if value else None
