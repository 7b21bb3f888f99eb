"""Rented pods against their target and their caps. Only a pod in the fleet's own ledger is ever touched.

A pod enters the ledger before it is asked for, under a name that no other has. So a lost reply is settled by looking.
"""

from __future__ import annotations

import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime, timezone
from typing import Any, Literal

from pydantic import BaseModel, Field, ValidationError

from seatrial.base.errors import CheckFailed, CouldNotRun, NeedsPerson
from seatrial.base.files import locked_folder, write_whole
from seatrial.base.secrets import required
from seatrial.client.api import Refused
from seatrial.fleet.audit import audit
from seatrial.fleet.hosts import PlannedChange
from seatrial.fleet.runpod import Api, Pod
from seatrial.fleet.targetfile import RunPod, TargetFile

HOUR = 3600
SETTLE_S = 600  # a pod that is not listed this long after it was asked for does not exist
SHORTEST_S = 300  # no pod is made for less: it would not have started
STOPPED = ("EXITED", "ERROR", "MISSING")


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

    def usd(self, until: float) -> float:
        return self.usd_per_hour * max((self.ended or until) - self.made, 0) / HOUR

    def __str__(self) -> str:
        until = datetime.fromtimestamp(self.deadline, timezone.utc)
        return f"{self.status.lower()}, ${self.usd_per_hour:.2f} an hour until {until:%Y-%m-%d %H:%M}Z"


class Ledger(BaseModel):
    version: Literal[1] = 1
    rentals: list[Rental] = Field(default_factory=list)


class Pods:
    def __init__(self, file: TargetFile) -> None:
        self.file, self.spec, self.path = file, file.target.fleet.runpod, file.folder / "pods.json"
        try:
            self.ledger = Ledger.model_validate_json(self.path.read_bytes()) if self.path.exists() else Ledger()
        except ValidationError:
            raise NeedsPerson(f"{self.path} is damaged or from a newer Seatrial. Pods may still be billing.") from None

    @classmethod
    @contextmanager
    def locked(cls, file: TargetFile) -> Iterator[Pods]:
        file.folder.mkdir(parents=True, exist_ok=True)
        with locked_folder(file.folder):
            yield cls(file)

    @property
    def live(self) -> list[Rental]:
        return [rental for rental in self.ledger.rentals if rental.ended is None]

    @property
    def spent_usd(self) -> float:
        return sum(rental.usd(time.time()) for rental in self.ledger.rentals)

    def overdue(self) -> list[Rental]:
        is_spent = self.spec is not None and self.spent_usd >= self.spec.max_usd_total
        return [rental for rental in self.live if is_spent or rental.deadline <= time.time()]

    def refresh(self) -> None:
        """Update the rentals from RunPod's list, in memory only, so that a plan writes nothing."""
        now = time.time()
        watched = [
            rental for rental in self.ledger.rentals if rental.ended is None or (rental.id is None and self.spec)
        ]
        listed = {api: Api(*api).pods().values() for api in {rental.api for rental in watched}}
        for rental in watched:
            found = (
                pod for pod in listed[rental.api] if (pod.id == rental.id if rental.id else pod.name == rental.name)
            )
            if pod := next(found, None):
                _confirm(rental, pod)
            elif rental.id and (rental.status == "RUNNING" or now - rental.made > SETTLE_S):
                rental.status = "MISSING"  # a list may be wrong, so it counts until it has been terminated
            elif rental.id is None and now - rental.made > SETTLE_S:
                rental.ended = rental.made

    def plan(self) -> tuple[dict[str, PlannedChange], list[str]]:
        """Return each pod's step, and why the plan cannot be applied."""
        self.refresh()
        spec, overdue, steps, kept = self.spec, self.overdue(), {}, list[Rental]()
        for rental in self.live:
            reason = "past its deadline" if rental in overdue else _unwanted(rental, spec, len(kept))
            kept += [] if reason else [rental]
            facts: dict[str, Any] = {"id": rental.id, "overdue": rental in overdue}
            if reason:
                step = PlannedChange("remove", [reason, str(rental)], facts)
            else:
                step = PlannedChange("keep", [str(rental)], facts)
            steps[rental.name] = step if rental.id else PlannedChange("unknown", ["RunPod has not confirmed it"], facts)
        if spec is None:
            return steps, []
        wanted = max(spec.count - len(kept), 0)
        price = Api(spec.api_url, spec.api_key_env).price(spec) if wanted else 0
        hourly = sum(rental.usd_per_hour for rental in kept) + wanted * price
        if wanted:
            hours = self._free_usd(spec, kept) / (wanted * price)
            what = f"{wanted} x {spec.gpu_type} at ${price:.2f} an hour"
            facts = {"count": wanted, "usd_per_hour": price, "spec": spec.pod_hash, "total": spec.max_usd_total}
            steps["new pods"] = (
                PlannedChange("add", [f"{what}, for {hours:.1f} hours"], facts)
                if hours * HOUR >= SHORTEST_S
                else PlannedChange(
                    "unmet", [f"none: max_usd_total is spent or promised, so {what} cannot be paid for"], facts
                )
            )
        only_ends = not wanted and len(kept) < len(self.live)
        is_over = hourly > spec.max_usd_per_hour + 1e-9 and not only_ends
        refusal = f"the pods would cost ${hourly:.2f} an hour, and the cap is ${spec.max_usd_per_hour:.2f}"
        return steps, [refusal] if is_over else []

    def stop_overdue(self) -> list[str]:
        if self.overdue() and self.file.target.fleet.readonly:
            raise CheckFailed("A pod is past its deadline and still billing, since fleet.readonly is true.")
        if any(rental.id is None for rental in self.overdue()):
            self.refresh()
            self.save()
        return self.end([rental for rental in self.overdue() if rental.id], "past its deadline")

    def end(self, rentals: list[Rental], reason: str) -> list[str]:
        """Terminate pods. A failure with one does not stop the others from being terminated."""
        errors = []
        for rental in rentals:
            audit(self.file.name, rental.name, "terminate", id=rental.id, reason=reason)
            try:
                Api(*rental.api).terminate(str(rental.id))
            except CouldNotRun as error:
                errors.append(f"Pod {rental.id} may still be billing. {error}")
                audit(self.file.name, rental.name, "error", error=str(error))
                continue
            rental.ended = time.time()
            self.save()
        if errors:
            raise CouldNotRun(" ".join(errors))
        return [rental.name for rental in rentals]

    def add(self, count: int, price: float) -> Iterator[Rental]:
        spec = self.spec
        assert spec is not None
        env = spec.env | {name: required(name, "fleet.runpod") for name in spec.secrets}
        share_usd = self._free_usd(spec, self.live) / count
        for _ in range(count):
            rental = self._create(spec, env, price, share_usd)
            if (hourly := sum(rental.usd_per_hour for rental in self.live)) > spec.max_usd_per_hour + 1e-9:
                self.end([rental], "over the hourly cap")
                raise CheckFailed(f"A pod cost more than was listed, ${hourly:.2f} an hour in all, so it was ended.")
            yield rental

    def save(self) -> None:
        write_whole(self.path, self.ledger.model_dump_json(indent=2))

    def _create(self, spec: RunPod, env: dict[str, str], price: float, share_usd: float) -> Rental:
        name, now, api = f"seatrial-{uuid.uuid4().hex[:16]}", time.time(), (spec.api_url, spec.api_key_env)
        deadline = now + share_usd / price * HOUR
        rental = Rental(name=name, spec=spec.pod_hash, api=api, usd_per_hour=price, made=now, deadline=deadline)
        self.ledger.rentals.append(rental)
        self.save()
        audit(self.file.name, name, "create", gpu_type=spec.gpu_type, image=spec.image, usd_per_hour=price)
        try:
            _confirm(rental, Api(*api).create(name, spec, env))
        except CouldNotRun as error:
            audit(self.file.name, name, "error", error=str(error))
            if isinstance(error, Refused) and error.status < 500 and error.status != 408:
                self.ledger.rentals.remove(rental)
                raise
            self.refresh()
            if rental.id is None:
                raise CouldNotRun(
                    f"{error} {name} may exist, so no other is made in its place for 10 minutes."
                ) from None
        finally:
            self.save()
        return rental

    def _free_usd(self, spec: RunPod, kept: list[Rental]) -> float:
        promised = sum(rental.usd_per_hour * max(rental.deadline - time.time(), 0) / HOUR for rental in kept)
        return spec.max_usd_total - self.spent_usd - promised


def _confirm(rental: Rental, pod: Pod) -> None:
    """Record a pod that exists. A higher price than was listed brings its deadline forward."""
    price = max(pod.usd_per_hour, rental.usd_per_hour)
    rental.deadline = rental.made + (rental.deadline - rental.made) * (rental.usd_per_hour / price)
    rental.id, rental.status, rental.usd_per_hour, rental.ended = pod.id, pod.status, price, None


def _unwanted(rental: Rental, spec: RunPod | None, kept: int) -> str | None:
    if rental.id is None:  # it holds its place until it is known
        return None
    if spec is None or kept >= spec.count:
        return "the target does not ask for it"
    if rental.status in STOPPED:
        return "it has stopped, or RunPod no longer lists it"
    return "the target's pods are now different" if rental.spec != spec.pod_hash else None
