"""Changing one Railway environment so that a kill at any point leaves something that the next apply can finish.

Each step looks first, and does only what is still missing. A service enters the ledger before it is asked for, and is
made with the ledger's mark. So after a lost reply it is recognised, and another's service of the same name is not.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from typing import Any

from seatrial.base.errors import CheckFailed, CouldNotRun
from seatrial.fleet.audit import audit
from seatrial.fleet.provider_tables import OWNER_VARIABLE
from seatrial.fleet.railway import RailwayApi, ServiceInstance
from seatrial.fleet.service_changes import ENDED, UP, WantedService
from seatrial.fleet.service_ledger import OwnedService, Place, ServiceLedger

SETTLE_S = 60  # a service that is not listed this long after it was asked for does not exist
FIRST_POLL_S, LONGEST_POLL_S = 2.0, 30.0  # they grow, since the lowest plan allows 100 requests an hour
DEPLOY_STARTS_WITHIN_S = 20  # after a patch. If it has not, Seatrial asks for it
STAYS_UP_S = 10  # a container that exits at once is first reported as a success


@dataclass
class RailwayEnvironment:
    api: RailwayApi
    place: Place
    fleet: str
    ledger: ServiceLedger
    save: Callable[[], None]
    names: dict[str, str] = field(default_factory=dict)  # of the project's services, by id
    instances: dict[str, ServiceInstance] = field(default_factory=dict)

    def look(self) -> None:
        """Read the environment, and enter in the ledger, in memory, each service of ours whose reply was lost."""
        self.names = self.api.services(self.place.project)
        self._read_instances()
        known = {service.id for service in self.ledger.services}
        for service_id, found in self.instances.items():
            name = self.names.get(service_id, "")
            entry = self.ledger.at(self.place, name)
            if entry is None or service_id in known or found.variables.get(OWNER_VARIABLE) != self.ledger.mark:
                continue
            if entry.id is None:
                entry.id = service_id
            else:  # it appeared long after it was given up. No table wants a second entry, so it is removed
                self.ledger.services.append(entry.model_copy(update={"id": service_id}))

    def own_id(self, name: str) -> str | None:
        """Return the id of the project's service that this fleet made under this name, for whichever environment."""
        entries = [self.ledger.at(self.place, name), *self.ledger.namesakes(self.place, name)]
        return next((entry.id for entry in entries if entry and entry.id in self.names), None)

    def is_taken(self, name: str) -> bool:
        is_listed = name.lower() in {listed.lower() for listed in self.names.values()}
        return is_listed and self.own_id(name) is None and not self._is_settling(name)

    def bring_up(self, entry: OwnedService, wanted: WantedService, may_delete: list[str], within_s: float) -> None:
        """Make the service if need be, patch it, and wait until it runs its settings."""
        self._settle(entry.name)
        entry.id = self.own_id(entry.name) or self._create(entry)
        self.save()
        found = self.instances.get(entry.id)
        if found is None or wanted.differences(found):
            self._patch(entry, wanted, found, may_delete)
        elif wanted.not_running(found, entry.outdated_deployment) and not _is_deploying(found):
            self._deploy(entry, found)
        if not self._wait_until_running(entry, wanted, within_s):
            # Railway gives a new service its region at the first deployment, and only then can replicas be set there.
            self._patch(entry, wanted, self.instances[entry.id], may_delete)
            if not self._wait_until_running(entry, wanted, within_s):
                kept = "; ".join(wanted.differences(self.instances[entry.id]))
                raise CheckFailed(f"Railway did not keep the settings: {kept}.")
        entry.settings = wanted.hash
        self.save()

    def remove(self, entry: OwnedService, within_s: float) -> None:
        self._settle(entry.name)
        is_listed = entry.id in self.instances
        if entry.id:  # a list may be wrong, so it is deleted even if it is not listed. Then an error is expected
            with nullcontext() if is_listed else suppress(CouldNotRun):
                self._change(entry, "delete", self.api.patch, {"isDeleted": True}, f"Seatrial: remove {entry.name}")
        if is_listed:
            for _ in _polls(within_s):
                if entry.id not in self._read_instances():
                    break
            else:
                raise CouldNotRun("Railway still lists it, so it may still be billing. The next apply tries again.")
        entry.is_removed = True
        self.save()

    def _read_instances(self) -> dict[str, ServiceInstance]:
        self.instances = self.api.instances(self.place.project, self.place.environment)
        return self.instances

    def _is_settling(self, name: str) -> bool:
        """Tell whether a request for this service may still be on its way."""
        entries = self.ledger.namesakes(self.place, name)
        return self.own_id(name) is None and any(abs(time.time() - entry.asked) < SETTLE_S for entry in entries)

    def _settle(self, name: str) -> None:
        was_settling = self._is_settling(name)
        self.look()
        for _ in _polls(SETTLE_S) if was_settling and self.own_id(name) is None else ():
            was_settling = self._is_settling(name)  # before the look, so that the last look comes after the time
            self.look()
            if not was_settling or self.own_id(name):
                break

    def _create(self, entry: OwnedService) -> str:
        if self.is_taken(entry.name):
            raise CheckFailed(f"The project now has a service named {entry.name} that this fleet did not make.")
        entry.id, entry.asked, entry.settings, entry.outdated_deployment = None, time.time(), None, None
        self.save()
        audit(self.fleet, entry.label, "create", project=self.place.project, environment=self.place.environment)
        try:
            mark = {OWNER_VARIABLE: self.ledger.mark}
            entry.id = self.api.create(self.place.project, self.place.environment, entry.name, mark)
        except CouldNotRun as error:  # even an error does not prove that it was not made
            audit(self.fleet, entry.label, "error", error=str(error))
            self.look()
            if entry.id is None:
                raise
        self.save()
        self._read_instances()
        return entry.id

    def _patch(
        self, entry: OwnedService, wanted: WantedService, found: ServiceInstance | None, may_delete: list[str]
    ) -> None:
        if unplanned := [
            name for name in (wanted.unwanted_variables(found) if found else ()) if name not in may_delete
        ]:
            raise CheckFailed(f"It has gained the variables {', '.join(unplanned)} since the plan. Plan again.")
        self._note_outdated(entry, found)
        self._change(entry, "patch", self.api.patch, wanted.patch(found), f"Seatrial: {self.fleet} {wanted.hash}")

    def _deploy(self, entry: OwnedService, found: ServiceInstance) -> None:
        self._note_outdated(entry, found)
        self._change(entry, "deploy", self.api.deploy)

    def _note_outdated(self, entry: OwnedService, found: ServiceInstance | None) -> None:
        entry.outdated_deployment = found.deployment.id if found and found.deployment else None
        self.save()

    def _change(self, entry: OwnedService, event: str, send: Callable[..., None], *arguments: Any) -> None:
        audit(self.fleet, entry.label, event, id=entry.id, environment=self.place.environment)
        try:
            send(self.place.environment, entry.id, *arguments)
        except CouldNotRun as error:
            audit(self.fleet, entry.label, "error", error=str(error))
            raise

    def _wait_until_running(self, entry: OwnedService, wanted: WantedService, within_s: float) -> bool:
        """Return False if a new deployment is up, and the service's settings are still not the wanted ones."""
        began, up_since, has_asked, problem = time.monotonic(), None, False, None
        for _ in _polls(within_s):
            if (found := self._read_instances().get(str(entry.id))) is None:
                problem, up_since = "Railway does not list it", None
                continue
            new = found.deployment if found.deployment and found.deployment.id != entry.outdated_deployment else None
            differences = wanted.differences(found)
            problem = "; ".join(differences) or wanted.not_running(found, entry.outdated_deployment)
            if new and new.status in ENDED:
                raise CheckFailed(f"Its deployment {new.id} is {new.status}. Its logs on Railway say why.")
            if new and new.status in UP and differences:
                return False
            now = time.monotonic()
            if not (new or differences or has_asked) and now - began > DEPLOY_STARTS_WITHIN_S:
                self._deploy(entry, found)
                has_asked = True
            up_since = None if problem else up_since or now
            if up_since and now - up_since >= STAYS_UP_S:
                return True
        problem = problem or "it has only just come up"
        raise CouldNotRun(f"After {within_s:g} s, {problem}. The next apply goes on from there.")


def _is_deploying(found: ServiceInstance) -> bool:
    return found.deployment is not None and found.deployment.status not in (*UP, *ENDED)


def _polls(within_s: float) -> Iterator[None]:
    """Yield after pauses that grow, for the last time once the time is over."""
    deadline, pause_s = time.monotonic() + within_s, FIRST_POLL_S
    is_last = False
    while not is_last:
        time.sleep(min(pause_s, max(deadline - time.monotonic(), 0)))
        is_last, pause_s = time.monotonic() >= deadline, min(pause_s * 2, LONGEST_POLL_S)
        yield
