"""The keys file, and whose key a request carries. Named keys and tokens are long and random, so SHA-256 guards them."""

import hashlib
import hmac
import json
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass

from .errors import HttpError

KEYS_VERSION = 1
TOKEN_PREFIX = "seatrial-probe-"
# The names of callers that have no named key, in the metrics and the log.
DEFAULT, ANONYMOUS, PROBE, OWN = "default", "anonymous", "probe", "seatrial"


@dataclass(frozen=True)
class NamedKey:
    name: str
    sha256: str
    created: str


def key_hash(key: str) -> str:
    return hashlib.sha256(key.encode(errors="replace")).hexdigest()


def encode_keys(keys: Iterable[NamedKey]) -> bytes:
    return json.dumps({"version": KEYS_VERSION, "keys": [asdict(key) for key in keys]}, indent=2).encode()


def decode_keys(data: bytes) -> dict[str, NamedKey]:
    """Return the file's keys by hash, or raise ValueError."""
    try:
        stored = json.loads(data)
        if stored["version"] != KEYS_VERSION:
            raise ValueError(f"its version is {stored['version']}, and this Seatrial reads {KEYS_VERSION}")
        return {key["sha256"]: NamedKey(key["name"], key["sha256"], key["created"]) for key in stored["keys"]}
    except (LookupError, TypeError) as error:
        raise ValueError(f"it is not a keys file ({type(error).__name__}: {error})") from None


def identify(headers: Mapping[str, str], api_key: str, named: Mapping[str, NamedKey] | None, token_hash: str) -> str:
    """Return the caller's name, or raise. `named` is None if there is no keys file."""
    scheme, _, bearer = headers.get("authorization", "").partition(" ")
    for offered in filter(None, (bearer.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key"))):
        hashed = key_hash(offered)
        if api_key and hmac.compare_digest(hashed, key_hash(api_key)):
            return DEFAULT
        if named and hashed in named:
            return named[hashed].name
        if hmac.compare_digest(hashed, token_hash):
            return PROBE
        # Never served as a user's, even with no key set: the live lane would pass the checks in a candidate's place.
        if offered.startswith(TOKEN_PREFIX):
            raise HttpError(403, "invalid_token", "This token is not that of a run in progress.")
    if api_key or named is not None:
        message = "Send one of the gateway's keys as `Authorization: Bearer KEY`."
        raise HttpError(401, "invalid_api_key", message, WWW_Authenticate="Bearer")
    return ANONYMOUS
