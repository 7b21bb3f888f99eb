"""How a Railway service differs from its table, and the patch that closes the gap. No text here holds a value."""

import shlex
from dataclasses import dataclass
from typing import Any

from seatrial.base.errors import BadInput
from seatrial.base.files import content_hash
from seatrial.base.secrets import required
from seatrial.fleet.provider_tables import OWNER_VARIABLE, RailwayService
from seatrial.fleet.railway import ServiceInstance

UP = ("SUCCESS", "SLEEPING")
ENDED = ("FAILED", "CRASHED", "REMOVED", "REMOVING", "SKIPPED", "STOPPED")


@dataclass(frozen=True)
class WantedService:
    spec: RailwayService
    secrets: dict[str, str]

    @classmethod
    def of(cls, spec: RailwayService, key: str) -> "WantedService":
        secrets = {name: required(name, key) for name in spec.secrets}
        for name, value in secrets.items():
            if "${{" in value:
                raise BadInput(f"{key}: Railway would read a part of {name} as a reference. Put references in `env`.")
        return cls(spec, secrets)

    @property
    def hash(self) -> str:
        return content_hash(self.spec.model_dump())

    @property
    def variables(self) -> dict[str, str]:
        return self.spec.env | self.secrets

    @property
    def command(self) -> str | None:
        return shlex.join(self.spec.command) or None

    def __str__(self) -> str:
        return f"{self.spec.image}, {self.spec.replicas} replica{'s' if self.spec.replicas > 1 else ''}"

    def unwanted_variables(self, found: ServiceInstance) -> list[str]:
        """A sealed variable is left alone, since that is how a secret is kept only on Railway."""
        wanted = {*self.variables, OWNER_VARIABLE}
        return sorted(name for name, value in found.variables.items() if name not in wanted and value is not None)

    def sealed_variables(self, found: ServiceInstance) -> list[str]:
        return [name for name in self.variables if found.variables.get(name, "") is None]

    def differences(self, found: ServiceInstance) -> list[str]:
        spec = self.spec
        lines = [f"image {found.image or 'unset'} -> {spec.image}"] if found.image != spec.image else []
        lines += ["the command differs"] if found.command != self.command else []
        lines += [f"replicas {found.replicas} -> {spec.replicas}"] if found.replicas != spec.replicas else []
        if spec.region and found.regions != [spec.region]:
            lines += [f"region {', '.join(found.regions) or 'unset'} -> {spec.region}"]
        for name, value in self.variables.items():
            if found.variables.get(name) != value:
                lines += [f"variable {name} {'differs' if name in found.variables else 'is missing'}"]
        return lines + [f"variable {name} is not in the target" for name in self.unwanted_variables(found)]

    def not_running(self, found: ServiceInstance, outdated_deployment: str | None) -> str | None:
        """Say why the service does not run its settings, if it does not."""
        deployment = found.deployment
        if deployment is None or deployment.id == outdated_deployment:
            return "its settings have not been deployed"
        if deployment.status not in UP:
            return f"its latest deployment is {deployment.status}"
        if deployment.image not in (None, self.spec.image):
            return f"its latest deployment runs {deployment.image}"
        if deployment.status == "SUCCESS" and deployment.running != self.spec.replicas:
            return f"{deployment.running} of {self.spec.replicas} replicas run"
        return None

    def patch(self, found: ServiceInstance | None) -> dict[str, Any]:
        """Return the patch for this service, which Railway merges: `None` deletes a key."""
        spec, regions = self.spec, found.regions if found else []
        deploy: dict[str, Any] = {"startCommand": self.command}
        if region := spec.region or next(iter(regions), None):
            if spec.region or (found and found.replicas != spec.replicas):  # else a spread over regions is kept
                deploy["multiRegionConfig"] = dict.fromkeys(regions) | {region: {"numReplicas": spec.replicas}}
        else:
            deploy["numReplicas"] = spec.replicas
        variables: dict[str, Any] = dict.fromkeys(self.unwanted_variables(found) if found else ())
        variables |= {name: {"value": value} for name, value in self.variables.items()}
        patch = {"source": {"image": spec.image}, "deploy": deploy, "variables": variables}
        return patch if found else patch | {"isCreated": True}
