"""Railway as a provider: each account's services against the target. Only an apply, under its lock, writes."""

import re
from dataclasses import dataclass
from typing import Any

from seatrial.base.console import Elapsed, say
from seatrial.base.errors import BadInput, CheckFailed, CouldNotRun, suggest
from seatrial.base.files import content_hash
from seatrial.fleet.change import PlannedChange
from seatrial.fleet.ledger_files import read_ledger, write_ledger
from seatrial.fleet.provider_tables import UUID, Railway, TokenKind
from seatrial.fleet.railway import RailwayApi
from seatrial.fleet.railway_environment import RailwayEnvironment
from seatrial.fleet.service_changes import WantedService
from seatrial.fleet.service_ledger import OwnedService, Place, ServiceLedger
from seatrial.fleet.targetfile import TargetFile

REMOVED_WITHIN_S = 120


@dataclass(frozen=True)
class DeclaredService:
    account: str
    table: Railway
    name: str
    wanted: WantedService
    environment: RailwayEnvironment

    @property
    def table_facts(self) -> dict[str, Any]:
        """What the ledger keeps of the account's table."""
        table = self.table
        return {"account": self.account, "environment": table.environment, "token": (table.token_env, table.token_kind)}


class ServiceProvider:
    def __init__(self, file: TargetFile) -> None:
        self.file, self.accounts, self.path = file, file.target.fleet.railway, file.folder / "services.json"
        self.ledger = read_ledger(ServiceLedger, self.path, "Its services may still be billing.")
        self._apis: dict[tuple[str, str, TokenKind], RailwayApi] = {}  # one for each token, as its rate limit is
        self._environments: dict[Place, RailwayEnvironment] = {}
        self._declared: dict[str, DeclaredService] = {}  # by the name of its step, as is `_leaving`
        self._leaving: dict[str, OwnedService] = {}

    def plan(self) -> tuple[dict[str, PlannedChange], list[str]]:
        steps, unread_projects = dict[str, PlannedChange](), set()
        for account, table in self.accounts.items():
            try:
                self._read_account(account, table)
            except CouldNotRun as error:
                unread = PlannedChange("unknown", [str(error)], {"is_in_target": True})
                steps |= {f"{account}/{name}": unread for name in table.services or ["all services"]}
                unread_projects.add(table.project)
        leaving = self._plan_leaving(unread_projects)  # first, since it may confirm a service that a table can use
        refusals: list[str] = []
        for label, declared in self._declared.items():
            entry = self.ledger.at(declared.environment.place, declared.name)
            steps[label] = _plan_declared(declared, entry)
            refusals += [f"{label}: {refusal}" for refusal in _refusals(declared, entry)]
        return steps | leaving, refusals

    def apply(self, name: str, step: PlannedChange) -> str:
        if step.action == "remove":
            leaving = self._leaving[name]
            self._environments[leaving.place].remove(leaving, REMOVED_WITHIN_S)
            return "removed"
        declared = self._declared[name]
        environment = declared.environment
        if (entry := self.ledger.at(environment.place, declared.name)) is None:
            entry = OwnedService(name=declared.name, place=environment.place, **declared.table_facts)
            self.ledger.services.append(entry)
        with Elapsed(f"deploying {name}"):
            environment.bring_up(entry, declared.wanted, step.facts["deletes"], declared.table.deploy_within)
        return f"running {declared.wanted}"

    def catch_up(self) -> None:
        """Store what the plan found: services whose reply was lost, and tables that were renamed."""
        for declared in self._declared.values():
            if entry := self.ledger.at(declared.environment.place, declared.name):
                for key, value in declared.table_facts.items():
                    setattr(entry, key, value)
        if self.ledger.services:
            self._save()

    def forget(self, label: str) -> None:
        """Drop a service that has left the target from the ledger, without asking Railway."""
        if self.file.target.fleet.readonly:
            raise CheckFailed("Nothing was changed: fleet.readonly is true.")
        left = {self._label_once_left(entry): entry for entry in self.ledger.live}
        if label not in left:
            raise BadInput(
                f"--forget: {label!r} is not a service that has left the target. Copy its name from the plan."
            )
        left[label].is_removed = True
        self._save()
        say(f"Forgot {label}. If it still exists on Railway, it goes on running and billing there.")

    def _label_once_left(self, entry: OwnedService) -> str:
        """Name a service that is to be removed, with its environment if another in the plan could have its name."""
        is_declared = entry.account in self.accounts and entry.name in self.accounts[entry.account].services
        if not is_declared and sum(other.label == entry.label for other in self.ledger.live) == 1:
            return entry.label
        return f"{entry.label} (in {entry.environment}, {content_hash([entry.place.model_dump(), entry.id])[:6]})"

    def _save(self) -> None:
        write_ledger(self.ledger, self.path)

    def _is_named(self, entry: OwnedService) -> bool:
        """Tell, without asking Railway, whether a table may mean this service."""
        return any(
            table.project == entry.place.project and entry.name in table.services for table in self.accounts.values()
        )

    def _api(self, url: str, token_env: str, token_kind: TokenKind) -> RailwayApi:
        if (key := (url, token_env, token_kind)) not in self._apis:
            self._apis[key] = RailwayApi(*key)
        return self._apis[key]

    def _environment(self, api: RailwayApi, place: Place) -> RailwayEnvironment:
        if place not in self._environments:
            environment = RailwayEnvironment(api, place, self.file.name, self.ledger, self._save)
            environment.look()
            self._environments[place] = environment
        return self._environments[place]

    def _read_account(self, account: str, table: Railway) -> None:
        key = f"{self.file.path}: fleet.railway.{account}"
        api = self._api(table.api_url, table.token_env, table.token_kind)
        services = {name: WantedService.of(spec, f"{key}.services.{name}") for name, spec in table.services.items()}
        api.hide(value for wanted in services.values() for value in wanted.secrets.values())
        place = Place(api_url=table.api_url, project=table.project, environment=_environment_id(api, table, key))
        environment = self._environment(api, place)
        for name, wanted in services.items():
            for label, other in self._declared.items():
                if other.environment is environment and other.name.lower() == name.lower():
                    raise BadInput(f"{key}.services.{name}: it is the same service as {label}. Keep one.")
            self._declared[f"{account}/{name}"] = DeclaredService(account, table, name, wanted, environment)

    def _plan_leaving(self, unread_projects: set[str]) -> dict[str, PlannedChange]:
        wanted = [self.ledger.at(declared.environment.place, declared.name) for declared in self._declared.values()]
        steps = {}
        for entry in self.ledger.live:
            may_be_wanted = entry.place.project in unread_projects and self._is_named(entry)
            if may_be_wanted or any(entry is kept for kept in wanted):
                continue
            label = self._label_once_left(entry)
            try:
                environment = self._environment(self._api_of_leaving(entry), entry.place)
            except (CouldNotRun, BadInput) as error:
                remedy = f"if it is gone for good, apply with --forget '{label}'"
                steps[label] = PlannedChange("unknown", [str(error), remedy])
                continue
            self._leaving[label] = entry
            is_copy = self.ledger.at(entry.place, entry.name) is not entry
            reason = "it is a second copy, which Railway made late" if is_copy else "it has left the target"
            reason += "" if entry.id in environment.instances else ", and Railway does not list it"
            steps[label] = PlannedChange("remove", [reason], {"id": entry.id})
        return steps

    def _api_of_leaving(self, entry: OwnedService) -> RailwayApi:
        """Prefer a table's account token for that project, since the old token may be gone."""
        for table in self.accounts.values():
            is_its_project = (table.api_url, table.project) == (entry.place.api_url, entry.place.project)
            if is_its_project and table.token_kind == "account":
                return self._api(table.api_url, table.token_env, table.token_kind)
        return self._api(entry.place.api_url, *entry.token)


def _environment_id(api: RailwayApi, table: Railway, key: str) -> str:
    if re.fullmatch(UUID, table.environment):
        return table.environment.lower()
    names = api.environments(table.project)
    for wanted, spelt in ((table.environment, str), (table.environment.lower(), str.lower)):
        if len(found := [environment for environment, name in names.items() if spelt(name) == wanted]) == 1:
            return found[0]
    remedy = suggest(table.environment, names.values())
    raise BadInput(f"{key}.environment: the project has no environment named {table.environment!r}. {remedy}")


def _plan_declared(declared: DeclaredService, entry: OwnedService | None) -> PlannedChange:
    wanted, service_id = declared.wanted, declared.environment.own_id(declared.name)
    found = declared.environment.instances.get(service_id or "")
    deletes = wanted.unwanted_variables(found) if found else []
    facts = {"id": service_id, "environment": declared.environment.place.environment}
    facts |= {"deployment": found.deployment.id if found and found.deployment else None}
    if found is None or entry is None:
        drift = ["it was deleted on Railway"] if entry and entry.settings else []
        return PlannedChange("add", [str(wanted)], facts | {"deletes": deletes}, drift)
    problem = wanted.not_running(found, entry.outdated_deployment)
    differences = wanted.differences(found) or ([problem] if problem else [])
    all_facts = facts | {"deletes": deletes, "differences": differences}
    if entry.settings == wanted.hash or not differences:  # the table is as it was, so it is Railway that has changed
        return PlannedChange("change" if differences else "keep", [str(wanted)], all_facts, differences)
    return PlannedChange("change", differences, all_facts)


def _refusals(declared: DeclaredService, entry: OwnedService | None) -> list[str]:
    if declared.environment.is_taken(declared.name):
        return ["the project has a service of that name which this fleet did not make. Choose another name"]
    found = declared.environment.instances.get(declared.environment.own_id(declared.name) or "")
    if entry is None and found and (found.image or found.deployment):
        return ["this fleet made the service for another environment, and someone else has set it up in this one"]
    sealed = declared.wanted.sealed_variables(found) if found else []
    return [f"{name} is sealed on Railway, so it cannot be compared. Take it out of the target" for name in sealed]
