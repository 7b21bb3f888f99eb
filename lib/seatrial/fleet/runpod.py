"""RunPod's REST API, version 2."""

from __future__ import annotations

import time
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote

import requests

from seatrial.base.errors import BadInput, CouldNotRun
from seatrial.base.masking import without_quoted
from seatrial.base.secrets import for_header, required
from seatrial.client.api import Refused
from seatrial.fleet.provider_tables import RunPod

TIMEOUT_S, TRIES, MAX_PAGES = 30, 4, 1000
TOO_MANY, NOT_FOUND = 429, 404


@dataclass(frozen=True)
class Pod:
    id: str
    name: str
    status: str
    usd_per_hour: float
    address: str | None = None  # on the account's private network
    ports: tuple[str, ...] = ()  # exposed to the internet

    @property
    def is_running(self) -> bool:
        return self.status == "RUNNING"

    @classmethod
    def of(cls, body: Any) -> Pod:
        try:
            network = (body.get("globalNetworking") or {}).get("ip"), tuple(map(str, body.get("ports") or ()))
            return cls(str(body["id"]), str(body["name"]), str(body["status"]), float(body["cost"]), *network)
        except (LookupError, TypeError, ValueError, AttributeError):
            raise CouldNotRun("RunPod's answer is not a pod in the form of its API, version 2.") from None


class Api:
    def __init__(self, url: str, key_name: str) -> None:
        self.url, self.key_name, self.key = url, key_name, for_header(key_name, required(key_name, "RunPod"))
        self._secrets = {self.key}

    def price(self, spec: RunPod) -> float:
        """Return the price of one pod, in dollars an hour."""
        try:
            prices = self._send("GET", f"/v2/catalog/gpus/{quote(spec.gpu_type, safe='')}").get("price") or {}
        except Refused as error:
            if error.status != NOT_FOUND:
                raise
            prices = {}
        if not isinstance(price := prices.get(spec.cloud), int | float) or price <= 0:
            raise BadInput(
                f"fleet.runpod.gpu_type: RunPod has no {spec.cloud} price for {spec.gpu_type!r}. Use its id."
            )
        return float(price) * spec.gpus

    def pods(self) -> dict[str, Pod]:
        """Return all of the account's pods, by id."""
        pods, query = dict[str, Pod](), ""
        for _ in range(MAX_PAGES):
            page = self._send("GET", f"/v2/pods{query}")
            if not isinstance(page.get("pods"), list):
                break
            pods |= {pod.id: pod for pod in map(Pod.of, page["pods"]) if pod.status != "TERMINATED"}
            if not (more := page.get("pagination") or {}).get("hasNextPage"):
                return pods
            query = f"?cursor={quote(str(more.get('nextCursor')), safe='')}"
        raise CouldNotRun("RunPod's list of pods is not in the form of its API, version 2.")

    def create(self, name: str, spec: RunPod, env: dict[str, str]) -> Pod:
        self._secrets |= {env[variable] for variable in spec.secrets if variable in env}
        body = {"name": name, "image": spec.image, "disk": spec.disk_gb, "cloud": spec.cloud.upper(), "env": env}
        body |= {"gpu": {"id": spec.gpu_type, "count": spec.gpus}}
        body |= {"entrypoint": spec.command[:1], "cmd": spec.command[1:]} if spec.command else {}
        network = {"globalNetworking": spec.global_networking, "dataCenterIds": spec.data_centers, "ports": spec.ports}
        body |= {key: value for key, value in network.items() if value or spec.ray}  # a worker takes no default port
        return Pod.of(self._send("POST", "/v2/pods", body))

    def terminate(self, pod_id: str) -> None:
        try:
            self._send("DELETE", f"/v2/pods/{quote(pod_id, safe='')}")
        except Refused as error:
            if error.status != NOT_FOUND:
                raise

    def _send(self, method: str, path: str, body: dict[str, Any] | None = None, tries: int = TRIES) -> dict[str, Any]:
        """Send a request, with retries. A POST is repeated only after a 429, which says that it was not carried out."""
        headers, wait_s = {"Authorization": f"Bearer {self.key}"}, "1"
        try:
            # A redirect would turn a DELETE into a GET, which then succeeds, or send a pod's secrets elsewhere.
            reply = requests.request(
                method, self.url + path, json=body, headers=headers, timeout=TIMEOUT_S, allow_redirects=False
            )
            answer = reply.json() if reply.content and "json" in reply.headers.get("Content-Type", "") else {}
            answer = answer if isinstance(answer, dict) else {}
            if reply.status_code < 300:
                return answer
            remedy = f" Check {self.key_name}." if reply.status_code in (401, 403) else ""
            detail = without_quoted(str(answer.get("detail", reply.reason)), self._secrets).rstrip(".")
            error: CouldNotRun = Refused(
                f"RunPod answered {reply.status_code}: {detail:.300}.{remedy}", reply.status_code
            )
            wait_s = reply.headers.get("Retry-After", wait_s)
            may_repeat = reply.status_code == TOO_MANY or (reply.status_code >= 500 and method != "POST")
        except requests.RequestException as failure:
            error, may_repeat = CouldNotRun(f"No answer from RunPod ({type(failure).__name__})."), method != "POST"
        if not may_repeat or tries == 1:
            raise error
        time.sleep(min(int(wait_s), 60) if wait_s.isdecimal() else 1)
        return self._send(method, path, body, tries - 1)
