"""The gateway's named keys. Each is shown once, and only its hash is stored."""

import re
import secrets
from collections.abc import Iterator
from contextlib import contextmanager

from filelock import FileLock

from seatrial.base import paths
from seatrial.base.cluster import require_box
from seatrial.base.errors import BadInput, NeedsPerson, suggest
from seatrial.base.files import open_private, replacing, utc_now, write_whole
from seatrial.client.access import own_key
from seatrial.gateway.keys import ANONYMOUS, DEFAULT, OWN, PROBE, NamedKey, decode_keys, encode_keys, key_hash

KEY_PREFIX = "sk-seatrial-"
MAX_KEYS = 1000
NAME = re.compile(r"[A-Za-z0-9][\w.@+-]{0,63}", re.ASCII)


def named_keys() -> list[NamedKey]:
    return [key for key in _stored().values() if key.name != OWN]


def add_key(name: str) -> str:
    """Store a new key under this name, and return it."""
    require_box("A named key")
    if not NAME.fullmatch(name):
        raise BadInput("--name: give up to 64 letters, digits and . _ - @ +, such as laptop.")
    if name.lower() in (ANONYMOUS, DEFAULT, OWN, PROBE):
        raise BadInput(f"--name: the gateway's metrics use {name!r} for something else. Choose another.")
    with _editing() as keys:
        if name in keys:
            raise BadInput(f"--name: there is a key named {name!r} already. Remove it first, or choose another name.")
        if len(keys) > MAX_KEYS:
            raise BadInput(f"The limit is {MAX_KEYS:,} keys. Remove one first.")
        if OWN not in keys or keys[OWN].sha256 != key_hash(own_key()):  # or `accept` and the probes would be locked out
            with replacing(paths.own_key_file()) as draft, open_private(draft) as file:
                file.write(_new_key(keys, OWN).encode())
        return _new_key(keys, name)


def remove_key(name: str) -> None:
    with _editing() as keys:
        if name == OWN or name not in keys:
            raise BadInput(f"--name: there is no key named {name!r}. {suggest(name, [*keys.keys() - {OWN}])}".strip())
        del keys[name]


def _new_key(keys: dict[str, NamedKey], name: str) -> str:
    key = KEY_PREFIX + secrets.token_urlsafe(32)
    keys[name] = NamedKey(name, key_hash(key), utc_now())
    return key


@contextmanager
def _editing() -> Iterator[dict[str, NamedKey]]:
    """Yield the keys by name, and store them. This does not take the box's lock, so it works during a rollout."""
    paths.home().mkdir(parents=True, exist_ok=True)
    with FileLock(paths.home() / "keys.lock"):
        keys = _stored()
        yield keys
        write_whole(paths.keys_file(), encode_keys(keys.values()))


def _stored() -> dict[str, NamedKey]:
    try:
        return {key.name: key for key in decode_keys(paths.keys_file().read_bytes()).values()}
    except FileNotFoundError:
        return {}
    except ValueError as error:
        raise NeedsPerson(f"{paths.keys_file()}: {error}. Restore it, or delete it and add the keys again.") from None
