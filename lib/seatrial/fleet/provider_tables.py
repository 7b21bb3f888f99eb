"""The tables of a target file that rent something: `[fleet.runpod]` and `[fleet.railway.NAME]`."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, model_validator

from seatrial.base.errors import BadKey
from seatrial.base.files import content_hash
from seatrial.base.tomlfile import Table
from seatrial.fleet.target_types import ApiUrl, Duration, KeyVariable, WithEnv
from seatrial.spec.key_types import Count, Text, Variable, Word, matching

MAX_PODS, MAX_ACCOUNTS, MAX_SERVICES, MAX_REPLICAS = 100, 100, 200, 1000
OWNER_VARIABLE = "SEATRIAL_FLEET"  # set on each service as it is made, so that it is recognised after a lost reply
PRIVATE_DOMAIN = ".runpod.internal"
UUID = r"[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}"

Dollars = Annotated[float, Field(gt=0)]
ExposedPort = Annotated[str, matching(r"[1-9]\d{0,4}/(tcp|http)", 'Write it like "22/tcp" or "8888/http".')]
HeadAddress = Annotated[str, matching(r"[\w.-]+:\d{1,5}", 'Write it like "POD_ID.runpod.internal:6379".')]
ProjectId = Annotated[
    str, matching(UUID, "Write the project's id, from its settings on Railway."), AfterValidator(str.lower)
]
ServiceName = Annotated[str, matching(r"[A-Za-z0-9][A-Za-z0-9_-]{0,31}", "Use up to 32 letters, digits, - and _.")]
TokenKind = Literal["account", "project"]


class RayHead(Table):
    head: HeadAddress
    join_within: Duration = Field(default="15m", validate_default=True)
    ssh: Word | None = None
    ssh_args: list[str] = Field(default_factory=list)
    python: Text = "python3"

    @property
    def host(self) -> str:
        return self.head.rpartition(":")[0].lower()

    @property
    def pod_id(self) -> str:
        return self.host.removesuffix(PRIVATE_DOMAIN)

    @property
    def port(self) -> int:
        return int(self.head.rpartition(":")[2])


class RunPod(WithEnv):
    count: int = Field(ge=0, le=MAX_PODS)
    gpu_type: Text
    image: Word
    max_usd_per_hour: Dollars
    max_usd_total: Dollars
    command: list[str] = Field(default_factory=list)
    gpus: Count = 1
    disk_gb: Count = 50
    cloud: Literal["secure", "community"] = "secure"
    secrets: list[Variable] = Field(default_factory=list)
    api_key_env: KeyVariable = "RUNPOD_API_KEY"
    api_url: ApiUrl = "https://api.runpod.io"
    global_networking: bool = False
    data_centers: list[Word] = Field(default_factory=list)
    ports: list[ExposedPort] = Field(default_factory=list)
    ray: RayHead | None = None

    @property
    def pod_hash(self) -> str:
        """The hash of a pod's settings. A pod with another hash is replaced, so a key that is not set adds nothing."""
        keys = {"gpu_type", "image", "command", "gpus", "disk_gb", "cloud", "secrets", "env"}
        keys |= {key for key in ("global_networking", "data_centers", "ports") if getattr(self, key)}
        return content_hash(self.model_dump(include=keys) | ({"ray": self.ray.head} if self.ray else {}))

    def mistakes(self) -> Iterator[BadKey]:
        if self.ray and self.command:
            yield BadKey("command", "with [fleet.runpod.ray], Seatrial writes the workers' command. Remove this one.")


class RailwayService(WithEnv):
    image: Word
    command: list[str] = Field(default_factory=list)
    secrets: list[Variable] = Field(default_factory=list)
    replicas: int = Field(default=1, ge=1, le=MAX_REPLICAS)
    region: Word | None = None

    def is_reference(self, value: str) -> bool:
        return re.fullmatch(r"\$\{\{[^{}]+\}\}", value) is not None

    @model_validator(mode="before")
    @classmethod
    def _variables_are_env(cls, table: Any) -> Any:
        if isinstance(table, dict) and "variables" in table:  # Railway's own word
            raise BadKey("variables", "write them as `env`, and name those that are secret in `secrets`.")
        return table

    def mistakes(self) -> Iterator[BadKey]:
        if OWNER_VARIABLE in (*self.env, *self.secrets):
            yield BadKey("env", f"{OWNER_VARIABLE} is Seatrial's own. Choose another name.")
        for name in sorted(self.env.keys() & set(self.secrets)):
            yield BadKey(f"env.{name}", "it is also in `secrets`. Keep one.")


class Railway(Table):
    project: ProjectId
    environment: Text = "production"
    token_env: KeyVariable = "RAILWAY_API_TOKEN"
    token_kind: TokenKind = "account"
    deploy_within: Duration = Field(default="10m", validate_default=True)
    services: dict[ServiceName, RailwayService] = Field(default_factory=dict, max_length=MAX_SERVICES)
    api_url: ApiUrl = "https://backboard.railway.com/graphql/v2"

    def mistakes(self) -> Iterator[BadKey]:
        first_spelling: dict[str, str] = {}
        for name in self.services:
            if (twin := first_spelling.setdefault(name.lower(), name)) != name:
                yield BadKey(f"services.{name}", f"it differs from {twin} only in letter case. Keep one.")
