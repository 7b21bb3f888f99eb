"""CORS: which pages in a browser may call the gateway."""

from collections.abc import Sequence

from .errors import HttpError
from .exchange import Exchange, Headers


def is_preflight(exchange: Exchange) -> bool:
    return exchange.method == "OPTIONS" and "access-control-request-method" in exchange.header


def cors_headers(exchange: Exchange, origins: Sequence[str]) -> Headers:
    """Return what every reply to this request carries, an error too."""
    origin = exchange.header.get("origin")
    if origin is None or not ("*" in origins or origin.lower() in origins):
        return []
    allowed = [("Access-Control-Allow-Origin", "*" if "*" in origins else origin), ("Vary", "Origin")]
    return [*allowed, ("Access-Control-Expose-Headers", "Retry-After")]


def answer_preflight(exchange: Exchange) -> None:
    """Answer without a key, since a browser sends none with a preflight."""
    if not exchange.added_headers:
        raise HttpError(403, "origin_not_allowed", "This origin is not in the shape's gateway.cors_origins.")
    asked = exchange.header.get("access-control-request-headers", "")
    headers = [("Access-Control-Allow-Methods", "GET, POST"), ("Access-Control-Allow-Headers", asked)]
    exchange.start(204, [*headers, ("Access-Control-Max-Age", "600")], None)
