"""Rented pods against their target and their caps. Only a pod in the fleet's own ledger is ever touched.

A pod enters the ledger before it is asked for, under a name that no other has. So a lost reply is settled by looking.
"""

from __future__ import annotations

import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from seatrial.base.errors import CheckFailed, CouldNotRun, SeatrialError
from seatrial.base.files import locked_folder
from seatrial.client.api import Refused
from seatrial.fleet.audit import audit
from seatrial.fleet.change import PlannedChange
from seatrial.fleet.ledger_files import read_ledger, write_ledger
from seatrial.fleet.pod_ledger import HOUR, Ledger, Rental, utc_minute
from seatrial.fleet.provider_tables import RunPod
from seatrial.fleet.ray_head import pod_env, worker_command
from seatrial.fleet.ray_layout import HeadCheck, check_head
from seatrial.fleet.runpod import Api, Pod
from seatrial.fleet.targetfile import TargetFile

SETTLE_S = 600  # a pod that is not listed this long after it was asked for does not exist
SHORTEST_S = 300  # no pod is made for less: it would not have started
STOPPED = ("EXITED", "ERROR", "MISSING")
PAST_DEADLINE, NOT_JOINED = "past its deadline", "not in Ray's cluster in time"


class Pods:
    def __init__(self, file: TargetFile, head: HeadCheck | None = None) -> None:
        """`head` is a check of Ray's head that was only just made, and then the head is not asked again."""
        self.file, self.spec, self.path = file, file.target.fleet.runpod, file.folder / "pods.json"
        self.ledger = read_ledger(Ledger, self.path, "Pods may still be billing.")
        self.head = head
        self.just_ended: dict[str, str] = {}  # why each pod was ended through this object, by its name
        self.why_unchecked: str | None = None  # why `stop_overdue` could not ask about the workers
        self._is_working: dict[str, bool] = {}  # of each worker that was asked about, by its name
        self._listed: dict[tuple[str, str], dict[str, Pod]] = {}  # each account's pods, since the last `refresh`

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

    def late(self) -> list[Rental]:
        """Return the workers whose time to join is over. One that had joined must just have been seen to be out."""
        return [rental for rental in self._due_to_join() if not rental.has_joined or rental.name in self._is_working]

    @property
    def workers(self) -> list[Rental]:
        """The pods that should be in the cluster of the target's head."""
        ray = self.spec.ray if self.spec else None
        return [rental for rental in self.live if ray and rental.head == ray.head]

    @property
    def is_any_due(self) -> bool:
        """Whether a pod's deadline, or its time to join Ray, has passed."""
        return bool(self.overdue() or self._due_to_join())

    def check_head(self) -> HeadCheck:
        """Note which workers are in Ray's cluster. One that has left it gets as long to come back as a new one."""
        spec = self.spec
        assert spec is not None and spec.ray is not None
        if self.head is None:
            unproven = [rental.address for rental in self.workers if rental.address and rental.join_by is not None]
            self.head = check_head(spec, self._list((spec.api_url, spec.api_key_env)).get(spec.ray.pod_id), unproven)
        if self.head.working is not None:
            for rental in self.workers:
                is_working = self._is_working[rental.name] = rental.address in self.head.working
                rental.has_joined |= is_working
                rental.join_by = None if is_working else rental.join_by or time.time() + spec.ray.join_within
        return self.head

    def check_workers(self) -> str | None:
        """Ask RunPod and the head about the workers, and store the answer. If either cannot say, return why."""
        try:
            self.refresh()
            head = self.check_head()
        except SeatrialError as error:
            return str(error)
        self.save()
        return head.why_unknown

    def refresh(self) -> None:
        """Update the rentals from RunPod's list, in memory only, so that a plan writes nothing."""
        now, self._listed = time.time(), {}
        watched = [
            rental for rental in self.ledger.rentals if rental.ended is None or (rental.id is None and self.spec)
        ]
        listed = {rental.api: self._list(rental.api).values() for rental in watched}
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
        return self.steps()

    def steps(self) -> tuple[dict[str, PlannedChange], list[str]]:
        """Plan from the rentals as they were last refreshed."""
        spec, overdue, late, steps, kept = self.spec, self.overdue(), self.late(), {}, list[Rental]()
        for rental in self.live:
            reason = PAST_DEADLINE if rental in overdue else NOT_JOINED if rental in late else None
            reason = reason or _unwanted(rental, spec, len(kept))
            kept += [] if reason else [rental]
            facts: dict[str, Any] = {"id": rental.id, "overdue": rental in overdue}
            if reason:
                step = PlannedChange("remove", [reason, str(rental)], facts)
            elif rental.join_by is not None:
                waiting = f"it is not in Ray's cluster, and is ended unless it joins by {utc_minute(rental.join_by)}"
                step = PlannedChange("unknown", [waiting, str(rental)], facts)
            else:
                seen = ", in Ray's cluster" if self._is_working.get(rental.name) else ""
                step = PlannedChange("keep", [f"{rental}{seen}"], facts)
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
        """End the pods that are past their deadline, and the workers that have not joined Ray in time."""
        if self.file.target.fleet.readonly:
            if self.is_any_due:
                raise CheckFailed("A pod is past its deadline and still billing, since fleet.readonly is true.")
            return []
        if any(rental.id is None for rental in (*self.overdue(), *self.late())):
            self.refresh()
            self.save()
        errors = self._terminate([rental for rental in self.overdue() if rental.id], PAST_DEADLINE)
        why_unchecked = self.check_workers() if self.workers else None
        if not why_unchecked and any(rental.head and rental not in self.workers for rental in self.live):
            why_unchecked = "the target file is broken, or names another head."
        self.why_unchecked = why_unchecked and f"Ray's workers were not checked: {why_unchecked}"
        errors += self._terminate([rental for rental in self.late() if rental.id], NOT_JOINED)
        if errors:
            raise CouldNotRun(" ".join(errors))
        return list(self.just_ended)

    def end(self, rentals: list[Rental], reason: str) -> list[str]:
        """Terminate pods. A failure with one does not stop the others from being terminated."""
        if errors := self._terminate(rentals, reason):
            raise CouldNotRun(" ".join(errors))
        return [rental.name for rental in rentals]

    def add(self, count: int, price: float, still_to_come: int = 0) -> Iterator[Rental]:
        """Rent pods. They share what is left of the total, among themselves and with those still to come."""
        spec = self.spec
        assert spec is not None
        env, share_usd = pod_env(spec), self._free_usd(spec, self.live) / (count + still_to_come)
        for _ in range(count):
            rental = self._create(spec, env, price, share_usd)
            if (hourly := sum(rental.usd_per_hour for rental in self.live)) > spec.max_usd_per_hour + 1e-9:
                self.end([rental], "over the hourly cap")
                raise CheckFailed(f"A pod cost more than was listed, ${hourly:.2f} an hour in all, so it was ended.")
            yield rental

    def save(self) -> None:
        write_ledger(self.ledger, self.path)

    def _due_to_join(self) -> list[Rental]:
        return [rental for rental in self.live if rental.join_by is not None and rental.join_by <= time.time()]

    def _list(self, api: tuple[str, str]) -> dict[str, Pod]:
        if api not in self._listed:
            self._listed[api] = Api(*api).pods()
        return self._listed[api]

    def _terminate(self, rentals: list[Rental], reason: str) -> list[str]:
        """Try to terminate each pod, and return the errors."""
        errors = []
        for rental in rentals:
            audit(self.file.name, rental.name, "terminate", id=rental.id, reason=reason)
            try:
                Api(*rental.api).terminate(str(rental.id))
            except SeatrialError as error:  # such as a key that is no longer set
                errors.append(f"Pod {rental.id} may still be billing. {error}")
                audit(self.file.name, rental.name, "error", error=str(error))
                continue
            rental.ended, rental.why_ended = time.time(), reason
            self.just_ended[rental.name] = reason
            self.save()
        return errors

    def _create(self, spec: RunPod, env: dict[str, str], price: float, share_usd: float) -> Rental:
        name, now, api = f"seatrial-{uuid.uuid4().hex[:16]}", time.time(), (spec.api_url, spec.api_key_env)
        deadline = now + share_usd / price * HOUR
        rental = Rental(name=name, spec=spec.pod_hash, api=api, usd_per_hour=price, made=now, deadline=deadline)
        if spec.ray:
            rental.head, rental.join_by = spec.ray.head, now + spec.ray.join_within
            spec = spec.model_copy(update={"command": worker_command(spec.ray)})
        self.ledger.rentals.append(rental)
        self.save()
        audit(self.file.name, name, "create", gpu_type=spec.gpu_type, image=spec.image, usd_per_hour=price)
        try:
            _confirm(rental, Api(*api).create(name, spec, env))
        except CouldNotRun as error:
            audit(self.file.name, name, "error", error=str(error))
            if isinstance(error, Refused) and 400 <= error.status < 500 and error.status != 408:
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
        """Return what is left of the total, once the kept pods have run until their deadlines."""
        promised = sum(rental.usd_per_hour * max(rental.deadline - time.time(), 0) / HOUR for rental in kept)
        return spec.max_usd_total - self.spent_usd - promised


@dataclass(frozen=True)
class PodExpiry:
    ended: dict[str, str]  # why each pod was ended, by its name
    problem: str | None  # why a pod could not be ended, or the workers could not be checked
    head: HeadCheck | None  # if it was asked


def end_due_pods(file: TargetFile) -> PodExpiry:
    """Run `Pods.stop_overdue` under the lock, and report what it ended even if a part of it failed."""
    with Pods.locked(file) as pods:
        try:
            pods.stop_overdue()
        except SeatrialError as error:
            return PodExpiry(pods.just_ended, str(error), pods.head)
    return PodExpiry(pods.just_ended, pods.why_unchecked, pods.head)


def _confirm(rental: Rental, pod: Pod) -> None:
    """Record a pod that exists. A higher price than was listed brings its deadline forward."""
    price = max(pod.usd_per_hour, rental.usd_per_hour)
    rental.deadline = rental.made + (rental.deadline - rental.made) * (rental.usd_per_hour / price)
    rental.id, rental.status, rental.usd_per_hour, rental.ended = pod.id, pod.status, price, None
    rental.address = pod.address


def _unwanted(rental: Rental, spec: RunPod | None, kept: int) -> str | None:
    """Say why a pod must go, if it must. `kept` counts the pods before it that stay."""
    if rental.id is None:  # it holds its place until it is known
        return None
    if spec is None or kept >= spec.count:
        return "the target does not ask for it"
    if rental.status in STOPPED:
        return "it has stopped, or RunPod no longer lists it"
    return "the target's pods are now different" if rental.spec != spec.pod_hash else None
