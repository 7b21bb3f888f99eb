"""What the watcher and `top` ask of the gateway. None of it makes a model work, or wakes a lane."""

import json
import re
from collections import defaultdict
from contextlib import suppress
from dataclasses import fields

from seatrial.base.errors import CouldNotRun
from seatrial.client.access import own_key
from seatrial.client.local import ask
from seatrial.engines import ENGINES
from seatrial.gateway.endpoints import TRAFFIC
from seatrial.gateway.traffic import LaneTraffic
from seatrial.spec.release import Release
from seatrial.spec.replicas import lane_name

SAMPLE = re.compile(rb"^([\w:]+)(?:\{.*\})? (\S+)$", re.MULTILINE)
Progress = dict[str, float]  # by the names of an engine's PROGRESS. Empty if the lane has no such metrics


class NoTraffic(CouldNotRun):
    """The gateway answers, and does not give its traffic."""


class GatewayClient:
    def __init__(self, url: str, api_key: str, live: Release | None = None) -> None:
        """With the `live` release, each replica of a lane is asked about by itself."""
        self._url, self._api_key, self._live, self._alarms = url, api_key, live, -1

    def traffic(self, timeout_s: float) -> dict[str, LaneTraffic]:
        return self._read_traffic("", timeout_s)[1]

    def wait_for_traffic(self, wait_s: float, timeout_s: float) -> dict[str, LaneTraffic]:
        """Return after `wait_s`, or as soon as a request needs the watcher."""
        query = f"?alarms={self._alarms}&wait_s={wait_s:.3f}"
        self._alarms, lanes = self._read_traffic(query, wait_s + timeout_s)
        return lanes

    def progress(self, lane: str, engine: str, timeout_s: float) -> Progress | None:
        """Return None if the lane does not answer."""
        with suppress(CouldNotRun):
            status, page = self._get(self._about(lane, "/metrics"), timeout_s)
            return None if status in (502, 503, 504) else parse_progress(page, engine)
        return None

    def is_answering(self, lane: str, timeout_s: float) -> bool:
        with suppress(CouldNotRun, ValueError, LookupError):
            _, body = self._get(self._about(lane, "/ready"), timeout_s)
            return bool(json.loads(body)["lanes"][lane_name(lane)] != "down")
        return False

    def _about(self, lane: str, path: str) -> str:
        return f"{self._live.path_to(lane) if self._live else ''}{path}?model={lane_name(lane)}"

    def _read_traffic(self, query: str, timeout_s: float) -> tuple[int, dict[str, LaneTraffic]]:
        status, body = self._get(TRAFFIC + query, timeout_s)
        if status == 401:
            raise NoTraffic("The gateway refuses Seatrial's own key. `seatrial keys.add` makes a new one.")
        with suppress(ValueError, LookupError, TypeError):
            told, names = json.loads(body), {field.name for field in fields(LaneTraffic)}
            return told["alarms"], {
                name: LaneTraffic(**{key: lane[key] for key in names & set(lane)})
                for name, lane in told["lanes"].items()
            }
        raise NoTraffic(
            "The gateway is an earlier Seatrial's, and does not tell its traffic. Roll the shape out again."
        )

    def _get(self, path: str, timeout_s: float) -> tuple[int, bytes]:
        return ask(self._url + path, timeout_s, self._api_key or own_key())


def parse_progress(page: bytes, engine: str) -> Progress:
    names, values = ENGINES[engine].PROGRESS, defaultdict[str, list[float]](list)
    for name, value in SAMPLE.findall(page):
        with suppress(KeyError, ValueError):
            values[names[name.decode()]].append(float(value))
    return {name: sum(found) / (len(found) if name == "cache_use" else 1) for name, found in values.items() if found}
