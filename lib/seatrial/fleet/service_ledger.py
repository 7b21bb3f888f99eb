"""services.json: the Railway services that a fleet has made. No other is ever touched."""

from __future__ import annotations

import uuid
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

from seatrial.fleet.provider_tables import TokenKind


class Place(BaseModel):
    """One environment of one project."""

    model_config = ConfigDict(frozen=True)

    api_url: str
    project: str
    environment: str  # its id

    def shares_project_with(self, other: Place) -> bool:
        return (self.api_url, self.project) == (other.api_url, other.project)


class OwnedService(BaseModel):
    name: str
    place: Place
    account: str  # the name of its table
    environment: str  # as its table names it
    token: tuple[str, TokenKind]  # the token's variable and its kind, for when the target no longer has them
    asked: float = 0  # when it was last asked for
    id: str | None = None  # none until Railway has confirmed it
    settings: str | None = None  # the hash of the settings that were last seen to run
    outdated_deployment: str | None = None  # the latest before the last patch. It does not run the new settings
    is_removed: bool = False  # the project may keep it for its other environments, and then it can be used again

    @property
    def label(self) -> str:
        return f"{self.account}/{self.name}"


class ServiceLedger(BaseModel):
    version: Literal[1] = 1
    mark: str = Field(default_factory=lambda: uuid.uuid4().hex)  # the value of the owner's variable
    services: list[OwnedService] = Field(default_factory=list)

    @property
    def live(self) -> list[OwnedService]:
        return [service for service in self.services if not service.is_removed]

    def at(self, place: Place, name: str) -> OwnedService | None:
        return next((service for service in self.live if (service.place, service.name) == (place, name)), None)

    def namesakes(self, place: Place, name: str) -> list[OwnedService]:
        """Return the entries of this name in any environment of the project. To Railway they are one service."""
        return [
            service
            for service in self.services
            if service.name.lower() == name.lower() and service.place.shares_project_with(place)
        ]
