"""What a rollout is asked to do, and the result that it reports."""

from __future__ import annotations

import json
import os
import shlex
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field

from seatrial.base import paths
from seatrial.base.cluster import attached
from seatrial.base.secrets import API_KEY, api_key, secrets_file
from seatrial.base.verdict import Check
from seatrial.base.waivers import Waiver, read_waivers
from seatrial.box.live import rollback_target
from seatrial.box.lock import operator
from seatrial.box.state import load_state
from seatrial.checks.acceptance import check_names
from seatrial.checks.readiness import Readiness
from seatrial.checks.worker_checks import node_check_names
from seatrial.evidence.writer import Recorded
from seatrial.render.renderer import render_release, with_routes_file
from seatrial.render.shapefile import ShapeFile
from seatrial.spec.release import Release

RESTORABLE = "restorable"


@dataclass
class RolloutRequest:
    release: Release
    kind: str = "rollout"
    copied_files: dict[str, bytes] = field(default_factory=dict)
    waivers: list[Waiver] = field(default_factory=list)
    kept_waivers: list[Waiver] = field(default_factory=list)  # those among them that came with the release

    @classmethod
    def of_shape(cls, source: ShapeFile, runtime: str = "") -> RolloutRequest:
        return cls(render_release(source, runtime), "rollout", source.copied_files)

    @classmethod
    def of_rollback(cls, release: str = "") -> RolloutRequest:
        """Request a rollback. It keeps the waivers that the release was accepted with, or it would fail again."""
        target = with_routes_file(rollback_target(release))
        waivers = load_state().waivers.get(target.hash, [])
        return cls(target, "rollback", waivers=waivers, kept_waivers=waivers)

    def waiving(self, checks: Sequence[str], reason: str, approver: str = "") -> RolloutRequest:
        known = [
            "budget",
            RESTORABLE,
            *Readiness.of(self.release, self.release.lanes).pending,
            *node_check_names(self.release),
            *check_names(self.release),
        ]
        self.waivers = [*self.waivers, *read_waivers(checks, reason, approver or operator(), known)]
        return self


@dataclass
class Rollout(Recorded):
    release: str  # the one that was tried
    live: str | None  # the one that serves now
    url: str | None
    curl: str | None
    restore_checks: list[Check]

    def text(self) -> str:
        stop = f"{shlex.quote(sys.argv[0])} down" if "invoke" in sys.argv[0] else "seatrial down"
        usage = [f"Try it:     {self.curl}", f"Stop it:    {stop}"] if self.curl else []
        restore = [f"{check} (in the restore)" for check in self.restore_checks if check.verdict != "pass"]
        return "\n".join([*restore, super().text(), *usage])


def example_curl(release: Release) -> str:
    if (cluster := attached()) is None:
        return _curl(release, release.url)
    port = release.shape.gateway.port
    forward = shlex.join(cluster.argv("port-forward", f"service/{cluster.gateway}", str(port)))
    return f"{forward} & sleep 3; {_curl(release, f'http://127.0.0.1:{port}')}"


def _curl(release: Release, url: str) -> str:
    variable = API_KEY if api_key() else "YOUR_KEY" if paths.keys_file().exists() else None
    key = f' -H "Authorization: Bearer ${variable}"' if variable else ""
    curl = "curl" if os.environ.get(API_KEY) or not api_key() else f". {shlex.quote(str(secrets_file()))} && curl"
    for name, lane in release.shape.lanes.items():
        if lane.kind.is_chat:
            body = json.dumps({"model": name, "messages": [{"role": "user", "content": "Hello"}]})
            return f"{curl} {url}/v1/chat/completions{key} -H 'Content-Type: application/json' -d '{body}'"
    return f"{curl} {url}/v1/models{key}"
