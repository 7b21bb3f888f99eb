"""Which key Seatrial sends to a server, and where the box's own gateway routes."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from seatrial.base import paths
from seatrial.base.cluster import attached
from seatrial.base.secrets import api_key
from seatrial.base.shared_files import read_shared
from seatrial.gateway.routes import Routes

_tokens: list[tuple[str, str]] = []  # each with its gateway's URL, the newest last


def read_routes() -> Routes | None:
    """Return the box's routes, or None if it has none that can be read."""
    with suppress(OSError, ValueError):
        return Routes.decode(read_shared(paths.routes_file()))
    return None


@contextmanager
def probing(gateway_url: str, token: str) -> Iterator[None]:
    """Send the token to this gateway inside the block, so that each request reaches the candidates."""
    _tokens.append((gateway_url, token))
    try:
        yield
    finally:
        _tokens.remove((gateway_url, token))


def key_for(url: str) -> str:
    """Return the key to send: a run's token, else SEATRIAL_API_KEY, else the box's own key for its own gateway."""
    for gateway_url, token in reversed(_tokens):
        if _is_under(url, gateway_url):
            return token
    if key := api_key():
        return key
    routes = read_routes() if (key := own_key()) and not attached() else None
    return key if routes and routes.url and _is_under(url, routes.url) else ""


def own_key() -> str:
    with suppress(OSError):
        return paths.own_key_file().read_text()
    return ""


def _is_under(url: str, root: str) -> bool:
    return f"{url}/".replace("//localhost:", "//127.0.0.1:", 1).startswith(f"{root}/")
