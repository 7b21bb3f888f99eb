"""The typed record of a run. `RunRecord.as_json` is the JSON file that is stored beside the transcript."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, TypedDict

from seatrial.base.files import content_hash
from seatrial.base.verdict import Check, Verdict
from seatrial.base.waivers import Waiver

RECORD_VERSION = 1


@dataclass
class Step:
    action: str  # such as boot
    subject: str  # such as a lane's name, or empty
    started: str
    seconds: float | None = None  # None until it ends

    @property
    def name(self) -> str:
        return f"{self.action} {self.subject}".strip()

    def as_json(self) -> dict[str, Any]:
        return {"name": self.name, "started": self.started, "seconds": self.seconds}

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Step:
        action, _, subject = stored["name"].partition(" ")
        return cls(action, subject, stored.get("started", ""), stored["seconds"])


class ServiceFacts(TypedDict, total=False):
    program: str
    models: list[str] | None
    hash: str
    argv: list[str]
    image: str | None
    started_at: str | None
    first_boot_failed: str
    link: list[dict[str, Any]]  # of a lane over several boxes: each node's interface, by rank
    memory: dict[str, Mapping[str, float | None]]  # predicted, measured, and the table that its boot gives


@dataclass
class Restore:
    """The release that was put back. Its checks do not judge the run."""

    of: str
    services: dict[str, ServiceFacts] = field(default_factory=dict)
    checks: list[Check] = field(default_factory=list)


@dataclass(kw_only=True)
class RunRecord:
    version: int = RECORD_VERSION
    kind: str
    shape: str
    arm: str | None = None
    shape_hash: str | None = None
    release: str | None = None
    board: str | None = None
    runtime: str | None = None
    started: str
    sorts_as: str | None = None  # stored only if the clock was behind an earlier record: just after that one
    commit: str | None
    machine: str
    versions: dict[str, str]
    pid: int
    waivers: list[Waiver]
    finished: str | None = None
    verdict: Verdict | None = None
    steps: list[Step] = field(default_factory=list)
    services: dict[str, ServiceFacts] = field(default_factory=dict)
    checks: list[Check] = field(default_factory=list)
    # These are stored only once they are set.
    recovers: str | None = None  # the record of the run that died before this one
    not_judged: dict[str, str] | None = None  # by check: why
    restore: Restore | None = None
    outcome: str | None = None
    exit_code: int | None = None
    transcript_sha256: str | None = None

    def as_json(self) -> dict[str, Any]:
        optional = ("sorts_as", "recovers", "not_judged", "restore", "outcome", "exit_code", "transcript_sha256")
        stored = {key: value for key, value in asdict(self).items() if value is not None or key not in optional}
        return stored | {"steps": [step.as_json() for step in self.steps]}


def record_hash(record: dict[str, Any]) -> str:
    """Hash a record. The transcript and the record each hold the other's hash, so an edit of either shows."""
    stored = json.loads(json.dumps(record, default=str))
    return content_hash({key: value for key, value in stored.items() if key != "transcript_sha256"})
