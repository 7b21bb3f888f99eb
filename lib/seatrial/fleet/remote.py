"""A host of a fleet: what it reports, and bringing its evidence here."""

import json
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from seatrial.base import paths
from seatrial.base.errors import SeatrialError
from seatrial.base.files import content_hash, write_whole
from seatrial.base.ssh import ABSENT, SshBox, Unreachable, read_answer
from seatrial.fleet.targetfile import Host

RECONNECTS = 4


@dataclass(frozen=True)
class HostStatus:
    """What a host reported about itself."""

    box: str | None = None  # the same for one machine and home, by whatever address
    unknown: str | None = None  # why nothing can be said of it
    build: str | None = None  # none if it has no Seatrial
    has_state: bool = False
    live: dict[str, Any] | None = None
    drift: list[str] = field(default_factory=list)
    record: str | None = None  # of its last run


@dataclass(frozen=True)
class Remote:
    name: str
    host: Host
    timeout_s: float = 30

    @property
    def address(self) -> str:
        return content_hash([self.host.ssh, self.host.ssh_args, self.host.env.get("SEATRIAL_HOME")])

    @property
    def box(self) -> SshBox:
        return SshBox(self.host.ssh, self.host.ssh_args, self.host.env, self.host.python, self.timeout_s)

    def look(self) -> HostStatus:
        try:
            code, lines = self.box.request({"do": "look"}, self.timeout_s)
            box = next((content_hash(line) for line in lines if line.startswith("seatrial-box ")), None)
            if code == ABSENT:
                return HostStatus(box, has_state="seatrial-has-state" in lines)
            answer = read_answer(code, lines)
        except SeatrialError as error:
            return HostStatus(unknown=str(error))
        if answer["busy"]:
            return HostStatus(box, f"it is locked by {answer['busy']}")
        return HostStatus(box, None, answer["build"], True, answer["live"], answer["drift"], answer["record"])

    def ask(self, request: dict[str, Any], *, shown: bool = False) -> dict[str, Any]:
        return self.box.ask(request, shown=shown)

    def install(self) -> None:
        self.box.install()

    def collect(self, record: str, *, shown: bool = False) -> tuple[dict[str, Any], Path]:
        """Wait for a run to end, through cut connections, and bring its evidence here."""
        for tries_left in range(RECONNECTS, -1, -1):
            try:
                files = self.ask({"do": "collect", "record": record}, shown=shown)
                break
            except Unreachable as error:
                if not tries_left:
                    raise Unreachable(
                        f"{error} The host goes on alone, and the next plan shows how it ended."
                    ) from None
                time.sleep(self.timeout_s / RECONNECTS)
        copy = self.copy_of(record)
        if copy.exists() and copy.read_text("utf-8") != files["json"]:  # the host's folder was emptied since
            copy = copy.with_stem(f"{copy.stem}-{content_hash(files['json'])}")
        for suffix in ("txt", "json"):
            write_whole(copy.with_suffix(f".{suffix}"), files[suffix])
        return json.loads(files["json"]), copy

    def copy_of(self, record: str) -> Path:
        if self.host.ssh is None and Path(record).parent == paths.evidence():
            return Path(record)
        return paths.evidence() / "hosts" / self.name / Path(record).name
