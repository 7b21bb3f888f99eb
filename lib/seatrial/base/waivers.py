"""Waivers: checks that a person has agreed may fail. A waived check still runs, and keeps its true verdict."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from seatrial.base.errors import BadInput, suggest

# Without these nothing would be known to serve, so they cannot be waived.
UNWAIVABLE = ("release", "health", "stayed_up")


@dataclass(frozen=True)
class Waiver:
    check: str  # a check's name, or its first parts: chat.needle covers chat.needle.1000
    reason: str
    approver: str

    def covers(self, name: str) -> bool:
        of_lane = re.sub(r"\.R\d+\.", ".", name)  # a lane's waiver covers its replicas, such as chat.R2
        is_named = any(f"{check}.".startswith(f"{self.check}.") for check in (name, of_lane))
        return is_named and name.rpartition(".")[2] not in UNWAIVABLE

    def __str__(self) -> str:
        return f"{self.check}, approved by {self.approver}: {self.reason}"


def read_waivers(checks: Iterable[str], reason: str, approver: str, known: list[str]) -> list[Waiver]:
    """Read --waive. A name that covers no check is rejected now, not after an hour of downtime."""
    names = [name.strip() for listed in checks for name in listed.split(",") if name.strip()]
    if names and not reason.strip():
        raise BadInput("--waive needs --reason: the transcript must say why.")
    if reason and not names:
        raise BadInput("--reason goes with --waive CHECK.")
    waivers = [Waiver(name, " ".join(reason.split()), " ".join(approver.split())) for name in names]
    for waiver in waivers:
        if not any(map(waiver.covers, known)):
            waivable = [name for name in known if Waiver(name, "", "").covers(name)]
            raise BadInput(
                f"--waive: {waiver.check!r} is not a check that can be waived. {suggest(waiver.check, waivable)}"
            )
    return waivers


def as_flags(waivers: Iterable[Waiver]) -> list[str]:
    flags = []
    for waiver in waivers:
        flags += [f"--waive={waiver.check}", f"--reason={waiver.reason}", f"--approver={waiver.approver}"]
    return flags
