"""Small requests to this box's own services. They use the standard library alone, which keeps the watcher small."""

import http.client
from urllib.parse import urlsplit

from seatrial.base.errors import CouldNotRun
from seatrial.base.files import MIB
from seatrial.base.tunnel import reachable

HEALTH_TIMEOUT_S = 5
MAX_PAGE_BYTES = 8 * MIB


class Silent(CouldNotRun):
    """The server took the request, and did not answer in time."""


def ask(url: str, timeout_s: float, key: str = "", method: str = "GET") -> tuple[int, bytes]:
    """Return the status and the body of the answer. Raise CouldNotRun if there is none."""
    parts = urlsplit(reachable(url))
    connect = http.client.HTTPSConnection if parts.scheme == "https" else http.client.HTTPConnection
    try:
        connection = connect(parts.netloc, timeout=timeout_s)
        try:
            headers = {"Authorization": f"Bearer {key}"} if key else {}
            connection.request(method, f"{parts.path}?{parts.query}".removesuffix("?"), headers=headers)
            response = connection.getresponse()
            return response.status, response.read(MAX_PAGE_BYTES)
        finally:
            connection.close()
    except TimeoutError:
        raise Silent(f"No answer from {url} in {timeout_s:g} s.") from None
    except (OSError, http.client.HTTPException) as error:
        raise CouldNotRun(f"No answer from {url}: {getattr(error, 'strerror', None) or error}.") from None


def is_healthy(url: str) -> bool:
    try:
        return bool(urlsplit(url).hostname) and ask(url, HEALTH_TIMEOUT_S)[0] == 200
    except CouldNotRun:
        return False
