"""A release: a rendered shape, named by its content hash. It holds all that a runtime needs to start it."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

from seatrial.spec.board import Board, GpuAccess, RuntimeName
from seatrial.spec.shape import GATEWAY, Mount, Shape


class Service(BaseModel):
    """A lane's engine, or the gateway."""

    model_config = ConfigDict(frozen=True)

    name: str
    hash: str = ""
    command: list[str]
    arguments: list[str]
    port: int
    image: str | None = None
    env: dict[str, str] = Field(default_factory=dict)
    secrets: dict[str, bool] = Field(default_factory=dict)  # by name: whether it must be set
    mounts: list[Mount] = Field(default_factory=list)
    gpu_access: GpuAccess = "none"
    gpus: list[int] = Field(default_factory=list)  # empty: all
    publish_on: str | None = None  # an address of the box
    health_url: str
    health_command: list[str] = Field(default_factory=list)
    boot_timeout_s: int = 60

    @property
    def argv(self) -> list[str]:
        return [*self.command, *self.arguments]


class Overlay(BaseModel):
    """What a lane with `kv_scales` is started on. It is made when the lane is fetched."""

    folder: str
    scales: str  # the box's copy of the lane's file


class Adapter(BaseModel):
    """What a lane with `adapter` is started with: the box's own copy, made when the lane is fetched."""

    hash: str
    rank: int
    folder: str
    served: str  # what the engine is given: the folder, or a GGUF file in it


class Release(BaseModel):
    model_config = ConfigDict(frozen=True, populate_by_name=True, serialize_by_alias=True)

    version: Literal[1] = 1
    hash: str
    name: str
    source: str  # the shape's path
    arm: str | None
    shape_hash: str
    runtime: RuntimeName
    shape: Shape
    board: Board
    services: dict[str, Service]  # in boot order, the gateway last
    models: dict[str, str]  # by lane: its repository, or its model's path on the box once fetched
    file_fingerprints: dict[str, str] = Field(alias="stamps")  # by path, of local files too large to copy
    gateway_files: dict[str, str]  # the gateway's source, and for Compose its Dockerfile
    overlays: dict[str, Overlay] = Field(default_factory=dict)  # by lane
    adapters: dict[str, Adapter] = Field(default_factory=dict)  # by lane

    @property
    def lanes(self) -> list[str]:
        return [name for name in self.services if name != GATEWAY]

    @property
    def url(self) -> str:
        return self.shape.gateway.url

    @property
    def title(self) -> str:
        return f"{self.name}{f' with arm {self.arm}' if self.arm else ''} ({self.hash})"

    def configuration(self, lane: str) -> dict[str, str]:
        """Return the keys that a lane's measurements are filed under."""
        return {
            "board": self.shape.board,
            "model": self.shape.lanes[lane].model_id,
            "image": self.services[lane].image or self.shape.lanes[lane].engine,
            "config": "/".join(filter(None, (self.name, self.arm, lane))),
            "config_hash": self.services[lane].hash,
        }
