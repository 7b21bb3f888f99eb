"""mission.target.toml: what a fleet should serve, rent and try. docs/fleet.md and docs/waves.md describe each key."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, model_validator

from seatrial.base import paths
from seatrial.base.errors import BadInput, BadKey, quoted, suggest
from seatrial.base.files import content_hash, read_json, write_json
from seatrial.base.tomlfile import Table, read_toml, validate
from seatrial.fleet.provider_tables import MAX_ACCOUNTS, Railway, RunPod
from seatrial.fleet.target_types import Duration, WithEnv
from seatrial.spec.board import RuntimeName
from seatrial.spec.key_types import Amount, Count, Name, Text, Variable, Word

DEFAULT_FILE, OWNER = "mission.target.toml", "target.json"
MAX_HOSTS, MAX_TRIALS = 1000, 100_000
SEED = "seed"
PLACEHOLDER = re.compile(r"\{\{([A-Za-z_][\w-]*)\}\}|\{([A-Za-z_][\w-]*)\}")


def _value(value: Any) -> Any:
    if isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value)):
        return value
    raise ValueError(f"got {quoted(value, 40)}. Write a number, true or false, or text in quotes.")


Value = Annotated[Any, AfterValidator(_value)]
Values = Annotated[list[Value], Field(min_length=1)]
Better = Literal["lower", "higher"]


class Host(WithEnv):
    shape: Text
    arm: str = ""
    runtime: RuntimeName | None = None
    ssh: Word | None = None
    ssh_args: list[str] = Field(default_factory=list)
    python: Text = "python3"


class Fleet(Table):
    readonly: bool = False
    canary: str = ""
    batch: Count = 4
    timeout: Duration = Field(default="30s", validate_default=True)
    hosts: dict[Name, Host] = Field(default_factory=dict, max_length=MAX_HOSTS)
    runpod: RunPod | None = None
    railway: dict[Name, Railway] = Field(default_factory=dict, max_length=MAX_ACCOUNTS)

    @model_validator(mode="before")
    @classmethod
    def _accounts_have_names(cls, table: Any) -> Any:
        accounts = table.get("railway") if isinstance(table, dict) else None
        if isinstance(accounts, dict) and isinstance(accounts.get("project"), str):
            raise BadKey("railway", "give each account a name of your choice, as in [fleet.railway.main].")
        return table

    @model_validator(mode="after")
    def _canary_is_a_host(self) -> Fleet:
        if self.canary and self.canary not in self.hosts:
            raise BadKey("canary", f"{self.canary!r} is not a host. {suggest(self.canary, self.hosts)}")
        return self


class Queue(WithEnv):
    command: Annotated[list[str], Field(min_length=1)] | None = None
    metric: Text | None = None
    better: Better | None = None
    grid: dict[str, Values] = Field(default_factory=dict)
    configs: list[dict[str, Value]] = Field(default_factory=list)
    seeds: Values | None = None
    battery_of: str = ""
    top: Count = 3
    priority: int = 0
    max_pending: Count | None = None
    cpus: Amount = 1
    gpus: Annotated[int, Field(ge=0)] = 0
    secrets: list[Variable] = Field(default_factory=list)

    @property
    def parameters(self) -> list[str]:
        return [*self.grid, *(self.configs[0] if self.configs else ()), *([SEED] if self.seeds else ())]

    @property
    def size(self) -> int:
        """The number of trials, counted without expanding them."""
        configs = self.top if self.battery_of else math.prod(map(len, self.grid.values())) * (len(self.configs) or 1)
        return configs * len(self.seeds or [0])

    @model_validator(mode="after")
    def _is_whole(self) -> Queue:
        for key in ("seeds",) if self.battery_of else ("command", "metric", "better"):
            if getattr(self, key) is None:
                raise BadKey(key, "missing. Add it: docs/waves.md describes each key.")
        if self.battery_of and (self.grid or self.configs):
            raise BadKey("battery_of", "a battery takes its configs from that queue. Remove `grid` and `configs`.")
        if odd := [number for number, config in enumerate(self.configs) if config.keys() != self.configs[0].keys()]:
            raise BadKey(f"configs[{odd[0]}]", "its keys are not those of the first. Give each the same.")
        if twice := [name for name in ["trial", *self.parameters] if ["trial", *self.parameters].count(name) > 1]:
            raise BadKey("grid", f"{twice[0]!r} is given twice, or is Seatrial's own. Keep one, or rename it.")
        return self


class Range(Table):
    min: float | None = None
    max: float | None = None

    @model_validator(mode="after")
    def _is_a_range(self) -> Range:
        if self.bounds == (-math.inf, math.inf) or self.bounds[0] > self.bounds[1]:
            raise BadKey("min", "give min, max or both, with min not above max.")
        return self

    @property
    def bounds(self) -> tuple[float, float]:
        return -math.inf if self.min is None else self.min, math.inf if self.max is None else self.max


class Purge(Table):
    max_runtime: Duration | None = None
    max_attempts: int = Field(default=2, ge=1, le=100)
    plausible: dict[str, Range] = Field(default_factory=dict)


class Health(Table):
    silent_after: Duration | None = None
    min_results_per_hour: Amount | None = None
    rate_window: Duration = Field(default="1h", validate_default=True)


class Wave(Table):
    max_pending: int = Field(default=64, ge=1, le=10_000)


class Pareto(Table):
    figures: dict[str, Better] = Field(min_length=2)
    min_points: int = Field(default=2, ge=2)  # any result makes a front of one


class Slope(Range):
    over: Text
    log: bool = False


class Acceptance(Table):
    queue: str = ""
    min_runs: Count | None = None
    min_done_share: float | None = Field(default=None, gt=0, le=1)
    coverage: dict[str, Count] = Field(default_factory=dict)
    target: float | None = None
    pareto: Pareto | None = None
    slope: Slope | None = None


class TargetSpec(Table):
    schema_version: Literal[1] = Field(alias="schema")
    name: Name | None = None
    fleet: Fleet = Fleet()
    queue: dict[Name, Queue] = Field(default_factory=dict)
    wave: Wave = Wave()
    purge: Purge = Purge()
    health: Health = Health()
    acceptance: dict[Name, Acceptance] = Field(default_factory=dict)

    def resolved(self, name: str) -> Queue:
        """Return a queue. A battery also gets the settings of the queue that it reruns."""
        own = self.queue[name]
        if not own.battery_of:
            return own
        return self.queue[own.battery_of].model_copy(update=own.model_dump(include=own.model_fields_set))

    @property
    def secret_names(self) -> set[str]:
        """Every variable that the file names as holding a secret."""
        pods, accounts = self.fleet.runpod, self.fleet.railway.values()
        names = {pods.api_key_env, *pods.secrets} if pods else set()
        names |= {account.token_env for account in accounts}
        names |= {name for account in accounts for service in account.services.values() for name in service.secrets}
        return names | {name for queue in self.queue.values() for name in queue.secrets}

    def queue_of(self, rules: Acceptance) -> str:
        return rules.queue or next(iter(self.queue))

    @model_validator(mode="after")
    def _names_agree(self) -> TargetSpec:
        if sum(queue.size for queue in self.queue.values()) > MAX_TRIALS:
            largest = max(self.queue, key=lambda name: self.queue[name].size)
            raise BadKey(f"queue.{largest}", f"the queues make more than the limit of {MAX_TRIALS:,} trials. Cut it.")
        plain = [name for name, queue in self.queue.items() if not queue.battery_of]
        for name, queue in self.queue.items():
            if queue.battery_of and queue.battery_of not in plain:
                raise BadKey(f"queue.{name}.battery_of", f"it must name a queue. {suggest(queue.battery_of, plain)}")
            resolved = self.resolved(name)
            known = ["trial", *resolved.parameters]
            for match in PLACEHOLDER.finditer(" ".join(resolved.command or [])):
                if match[2] and match[2] not in known:
                    remedy = f"{suggest(match[2], known)} For the braces themselves, double them."
                    raise BadKey(f"queue.{name}.command", f"{match[0]} is not a parameter. {remedy}")
            for parameter in known:
                if any(f"{{{parameter}:" in word for word in resolved.command or []):
                    raise BadKey(f"queue.{name}.command", f"{{{parameter}}} takes no format. Write its values as text.")
        for name, rules in self.acceptance.items():
            self._check_rules(f"acceptance.{name}", rules)
        return self

    def _check_rules(self, key: str, rules: Acceptance) -> None:
        if rules.queue not in self.queue and (rules.queue or len(self.queue) != 1):
            raise BadKey(f"{key}.queue", f"name the queue that it judges. {suggest(rules.queue, self.queue)}")
        if not rules.model_dump(exclude_defaults=True, exclude={"queue"}):
            raise BadKey(key, "it has no rule, so it could not fail. Add one, such as min_done_share.")
        known = self.resolved(self.queue_of(rules)).parameters
        for parameter in [*rules.coverage, *([rules.slope.over] if rules.slope else [])]:
            if parameter not in known:
                raise BadKey(key, f"{parameter!r} is not a parameter of its queue. {suggest(parameter, known)}")


@dataclass(frozen=True)
class TargetFile:
    path: Path
    target: TargetSpec
    folder: Path  # of its state

    @property
    def name(self) -> str:
        return self.target.name or self.path.name.partition(".")[0]

    @property
    def apply_lock(self) -> Path:
        return self.folder / "apply.lock"

    def claim(self) -> None:
        """Mark the state folder as this file's, before any state is written."""
        write_json(self.folder / OWNER, {"version": 1, "path": self.path})


def load_target(path: str | Path = "") -> TargetFile:
    """Read a target file. Its state follows the path if the name changes, and the name if the file moves."""
    found = paths.expand(str(path or DEFAULT_FILE)).resolve()
    if not (path or found.exists()):
        raise BadInput(f"There is no {DEFAULT_FILE} here. Write one as docs/fleet.md shows, or pass --target.")
    target, owners = validate(TargetSpec, read_toml(found), found), state_owners()
    named = paths.home() / "fleets" / (target.name or f"{found.name.partition('.')[0]}-{content_hash(str(found))}")
    folder = next((state for state, owner in owners.items() if owner == found), named)
    if (owner := owners.get(folder, found)) != found and owner.exists():
        raise BadInput(
            f"{found}: name: {owner} has that name, and with it the hosts, pods and results. Choose another."
        )
    return TargetFile(found, target, folder)


def state_owners() -> dict[Path, Path]:
    """Return each fleet's folder, and its target file."""
    return {path.parent: Path(read_json(path, 1)["path"]) for path in sorted(paths.home().glob(f"fleets/*/{OWNER}"))}
