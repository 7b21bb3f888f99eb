"""The metrics of a lane's replicas as one Prometheus page, in which each sample has a `replica` label."""

import asyncio
import re
from collections.abc import Sequence

from .errors import lane_is_down
from .exchange import Headers
from .lane_facts import SmallPage
from .routes import LaneRoute
from .upstream import LanePool, LaneRequest, LaneUnreachable

TIMEOUT_S = 25  # llama.cpp answers only between two batches
STARTED = "Process-Start-Time-Unix"
FAMILY = re.compile(rb"# (?:HELP|TYPE) (\S+)")
SAMPLE = re.compile(rb"([\w:]+)(\{?)(.*)")


async def read_replica_metrics(replicas: Sequence[LaneRoute], pool: LanePool) -> tuple[bytes, Headers]:
    """Leave out a replica that does not run. One that runs and does not answer fails the page: it may be at work."""
    try:
        read = await asyncio.gather(*(_read(route, pool) for route in replicas))
    except OSError:
        read = []
    if not (pages := {route.replica or 1: page for route, page in zip(replicas, read, strict=False) if page}):
        raise lane_is_down(replicas[0].lane)
    starts = [value for page in pages.values() for name, value in page.headers if name.lower() == STARTED.lower()]
    merged = merge_pages({number: page.body for number, page in pages.items()})
    return merged, [(STARTED, " ".join(starts))] if starts else []


def merge_pages(pages: dict[int, bytes]) -> bytes:
    """Prometheus wants the samples of a family together, and its comments once."""
    families: dict[bytes, dict[bytes, None]] = {}
    for number, page in pages.items():
        family = b""
        for line in page.splitlines():
            if comment := FAMILY.match(line):
                family = comment[1]
            elif sample := SAMPLE.match(line):
                name, has_labels, rest = sample.groups()
                family = family if family and name.startswith(family) else name
                line = b'%b{replica="%d"%b%b' % (name, number, b"," if has_labels else b"}", rest)
            else:
                continue
            families.setdefault(family, {})[line] = None
    return b"".join(line + b"\n" for lines in families.values() for line in lines)


async def _read(route: LaneRoute, pool: LanePool) -> SmallPage | None:
    if not route.url:
        return None
    page = SmallPage()
    try:
        await pool.send(route.url, LaneRequest("GET", "/metrics", TIMEOUT_S), page)
    except LaneUnreachable:
        return None
    if page.status not in (200, 503):  # the second, while llama.cpp loads
        raise ConnectionError(f"/metrics answered {page.status}")
    return page if page.status == 200 else None
