"""RunPod's REST API v2 on loopback: the paths, bodies and errors of its OpenAPI document that Seatrial uses."""

import json
from contextlib import contextmanager
from typing import Literal
from urllib.parse import parse_qs, unquote, urlsplit

from pydantic import BaseModel, Field, ValidationError

from tests.support.threaded_http import QuietHandler, serving_in_thread

KEY, GPU, PAGE = "rpa_test_key_0123456789", "NVIDIA GeForce RTX 4090", 2


class GpuConfig(BaseModel, extra="forbid", strict=True):
    id: str
    count: int = Field(default=1, ge=1)


class CreatePodRequest(BaseModel, extra="forbid", strict=True):
    name: str = Field(min_length=1)
    image: str
    gpu: GpuConfig
    cloud: Literal["SECURE", "COMMUNITY"] = "SECURE"
    disk: int = Field(default=50, ge=1)
    env: dict[str, str] = {}
    entrypoint: list[str] = []
    cmd: list[str] = []
    ports: list[str] = []
    dataCenterIds: list[str] = []
    globalNetworking: bool = False


def private_network(address):
    return {"enabled": True, "ip": address} if address else {"enabled": False}


class Handler(QuietHandler):
    def do_GET(self):
        url, fake = urlsplit(self.path), self.server
        if self.headers["Authorization"] != f"Bearer {KEY}":
            return self.answer(401)
        if url.path == "/v2/pods":
            fake.calls += [] if url.query else ["list"]
            at = int(parse_qs(url.query).get("cursor", ["0"])[0])
            listed = [pod for pod in fake.pods.values() if pod["id"] not in fake.unlisted]
            more = at + PAGE < len(listed)
            paging = {"hasNextPage": more, "nextCursor": str(at + PAGE) if more else None}
            return self.answer(200, {"pods": listed[at : at + PAGE], "pagination": paging})
        if unquote(url.path) == f"/v2/catalog/gpus/{GPU}":
            return self.answer(200, {"id": GPU, "price": {"secure": 0.5, "community": 0.25}})
        return self.answer(404)

    def do_POST(self):
        fake, body = self.server, self.body()
        if self.headers["Authorization"] != f"Bearer {KEY}":
            return self.answer(401)
        try:
            asked = CreatePodRequest.model_validate_json(body).model_dump()
        except ValidationError:
            return self.answer(422)
        fault = fake.faults.pop(0) if fake.faults else None
        if fault == "quote":
            return self.answer(422, {"detail": f"Bad env: {asked['env']}"})
        if fault in (400, 429):
            return self.answer(fault)
        fake.made += 1
        pod = fake.pods[f"pod_{fake.made}"] = asked | {"id": f"pod_{fake.made}", "status": "RUNNING", "cost": fake.cost}
        pod["globalNetworking"] = private_network(f"10.65.0.{fake.made + 10}" if asked["globalNetworking"] else None)
        fake.on_create(pod)
        if fault == "late":
            fake.unlisted.add(pod["id"])
        return None if fault == "cut" else self.answer(502) if fault else self.answer(201, pod)

    def do_DELETE(self):
        if self.server.faults[:1] == ["moved"]:
            return self.reply(302, b"", Location="/v2/pods")
        if pod := self.server.pods.pop(self.path.removeprefix("/v2/pods/"), None):
            self.server.on_terminate(pod)
        return self.answer(204 if pod else 404)

    def answer(self, status, body=None):
        problem = {"title": self.responses[status][0], "status": status, "detail": self.responses[status][0].lower()}
        data = b"" if status == 204 else json.dumps(body or problem).encode()
        self.reply(status, data, Content_Type="application/json" if body else "application/problem+json", Retry_After=0)


@contextmanager
def fake_runpod():
    """It starts with three pods of someone else's, so that ours are on a later page."""
    with serving_in_thread(Handler) as server:
        theirs = [{"id": f"other_{n}", "name": f"seatrial-{n}", "status": "RUNNING", "cost": 9.0} for n in range(3)]
        server.pods = {pod["id"]: pod for pod in theirs}
        server.made, server.cost, server.faults, server.unlisted, server.calls = 0, 0.5, [], set(), []
        server.on_create = server.on_terminate = lambda pod: None
        yield server
