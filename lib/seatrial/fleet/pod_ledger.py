"""pods.json: every pod that a fleet has rented, with its price and its deadlines."""

from datetime import datetime, timezone
from typing import Literal

from pydantic import BaseModel, Field

HOUR = 3600


class Rental(BaseModel):
    name: str
    spec: str
    api: tuple[str, str]  # the URL and the key's name, for when the target no longer has them
    usd_per_hour: float
    made: float
    deadline: float
    id: str | None = None  # none until RunPod has confirmed it
    status: str = "unconfirmed"
    ended: float | None = None
    why_ended: str | None = None
    address: str | None = None  # on the private network
    head: str | None = None  # of Ray, if it is a worker
    has_joined: bool = False  # at any time
    join_by: float | None = None  # set while a worker is not in Ray's cluster. It may be ended then

    def usd(self, until: float) -> float:
        return self.usd_per_hour * max((self.ended or until) - self.made, 0) / HOUR

    def __str__(self) -> str:
        return f"{self.status.lower()}, ${self.usd_per_hour:.2f} an hour until {utc_minute(self.deadline)}"


class Ledger(BaseModel):
    version: Literal[1] = 1
    rentals: list[Rental] = Field(default_factory=list)


def utc_minute(when: float) -> str:
    return f"{datetime.fromtimestamp(when, timezone.utc):%Y-%m-%d %H:%M}Z"
