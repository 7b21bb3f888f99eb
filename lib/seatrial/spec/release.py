"""A release: a rendered shape, named by its content hash. It holds all that a runtime needs to start it."""

from collections.abc import Collection
from string import ascii_uppercase
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, SerializerFunctionWrapHandler, field_serializer, field_validator

from seatrial.base.files import content_hash
from seatrial.gateway.endpoints import REPLICAS
from seatrial.spec.board import Board, GpuAccess, RuntimeName
from seatrial.spec.kubernetes import KubernetesSpec
from seatrial.spec.replicas import join_lanes, lane_name, split_lanes, split_replica_name
from seatrial.spec.shape import GATEWAY, Mount, Shape
from seatrial.spec.workers import WorkerSpec

ROUTES_FLAG = "--routes"


def instance_name(service: str, slot: int) -> str:
    """Name a lane's instance: `chat` in its first slot, then `chat.B`. No lane's own name has a capital."""
    return f"{service}.{ascii_uppercase[slot]}" if slot else service


def split_instance_name(instance: str) -> tuple[str, int]:
    service, dot, letter = instance.rpartition(".")
    return (service, ascii_uppercase.index(letter)) if dot and letter in set(ascii_uppercase) else (instance, 0)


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
    workers: list[WorkerSpec] = Field(default_factory=list)  # the boxes of its other nodes
    link: str | None = None
    is_node: bool = False  # of a lane over several boxes: it uses its box's own network, and never restarts alone
    placement: dict[str, Any] = Field(default_factory=dict)  # in a cluster: what its pod needs, and where it may run
    slot: int = Field(default=0, exclude=True)  # chosen as it starts, so that it can run beside another instance

    @property
    def instance(self) -> str:
        return instance_name(self.name, self.slot)

    @property
    def argv(self) -> list[str]:
        return [*self.command, *self.arguments]


class Overlay(BaseModel):
    """What a lane with `kv_scales` and an fp8 cache is started on. It is made when the lane is fetched."""

    folder: str
    scales: str  # the box's copy of the lane's file


class Plugin(BaseModel):
    """What a lane with `kv_cache` is started with."""

    folder: str  # holds the release's `plugin_files`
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
    shape: Shape  # with a lane for each replica. It is stored as it was written
    board: Board
    services: dict[str, Service]  # in boot order, the gateway last
    models: dict[str, str]  # by lane: its repository, or its model's path on the box once fetched
    file_fingerprints: dict[str, str] = Field(alias="stamps")  # by path, of local files too large to copy
    gateway_files: dict[str, str]  # the gateway's source, and for Compose its Dockerfile
    overlays: dict[str, Overlay] = Field(default_factory=dict)  # by lane
    adapters: dict[str, Adapter] = Field(default_factory=dict)  # by lane
    questions: dict[str, str] = Field(default_factory=dict)  # by lane: the box's copy of its `accept.questions`
    plugins: dict[str, Plugin] = Field(default_factory=dict)  # by lane
    plugin_files: dict[str, str] = Field(default_factory=dict)  # their source, so that a rollback runs the same code

    @field_validator("shape")
    @classmethod
    def _split_replicas(cls, shape: Shape) -> Shape:
        return shape.model_copy(update={"lanes": split_lanes(shape.lanes)})

    @field_serializer("shape", mode="wrap")
    def _join_replicas(self, _: Shape, serialize: SerializerFunctionWrapHandler) -> Any:
        return serialize(self.shape_as_written)

    @property
    def shape_as_written(self) -> Shape:
        return self.shape.model_copy(update={"lanes": join_lanes(self.shape.lanes)})

    @property
    def lanes(self) -> list[str]:
        return [name for name in self.services if name != GATEWAY]

    @property
    def on_demand(self) -> list[str]:
        return [name for name in self.lanes if self.shape.lanes[name].on_demand]

    @property
    def always_on(self) -> list[str]:
        return [name for name in self.lanes if not self.shape.lanes[name].on_demand]

    @property
    def cluster(self) -> KubernetesSpec | None:
        """Where it runs, unless that is a box."""
        return self.shape.kubernetes

    @property
    def url(self) -> str:
        gateway = self.shape.gateway
        return f"http://{self.cluster.target.gateway_host}:{gateway.port}" if self.cluster else gateway.url

    @property
    def title(self) -> str:
        return f"{self.name}{f' with arm {self.arm}' if self.arm else ''} ({self.hash})"

    @property
    def has_routes_file(self) -> bool:
        """False if an earlier Seatrial stored it, whose gateway had its routes in its argv."""
        return ROUTES_FLAG in self.services[GATEWAY].arguments

    def lane_of(self, check: str) -> str | None:
        """Return the service that a check such as `qwen2.5.health` is of."""
        return max((name for name in self.services if check.startswith(f"{name}.")), key=len, default=None)

    def replicas_of(self, lane: str) -> list[str]:
        """Return every replica of the lane, which may itself be named by one of them."""
        return [name for name in self.lanes if lane_name(name) == lane_name(lane)]

    def path_to(self, lane: str) -> str:
        """Return what goes before a path of the gateway, for a request that only this replica may answer."""
        return f"{REPLICAS}/{split_replica_name(lane)[1]}" if self.shape.lanes[lane].replicas > 1 else ""

    def with_awake(self, lanes: Collection[str]) -> "Release":
        """Return the part of the release that runs while, of its lanes on demand, just these are awake."""
        return self.only({*self.always_on, *lanes})

    def only(self, lanes: Collection[str]) -> "Release":
        """Return these lanes and the gateway, to boot or to check. The part keeps the hash, so it is never stored."""
        shape_lanes = {name: lane for name, lane in self.shape.lanes.items() if name in lanes}
        part = {
            "shape": self.shape.model_copy(update={"lanes": shape_lanes}),
            "services": {name: service for name, service in self.services.items() if name in (*lanes, GATEWAY)},
            "overlays": {name: overlay for name, overlay in self.overlays.items() if name in lanes},
            "plugins": {name: plugin for name, plugin in self.plugins.items() if name in lanes},
            "adapters": {name: adapter for name, adapter in self.adapters.items() if name in lanes},
        }
        return self.model_copy(update=part)

    def behind_gateway_of(self, other: "Release") -> "Release":
        """Return this release's lanes and routes, with the other's gateway at the other's address."""
        address = other.shape.gateway.model_dump(include={"bind", "port", "base_image"})
        shape = self.shape.model_copy(update={"gateway": self.shape.gateway.model_copy(update=address)})
        services = self.services | {GATEWAY: other.services[GATEWAY]}
        return self.model_copy(update={"shape": shape, "services": services, "gateway_files": other.gateway_files})

    def configuration(self, lane: str) -> dict[str, str]:
        """Return the keys that a lane's measurements are filed under."""
        hashes = [self.services[name].hash for name in self.replicas_of(lane)]
        return {
            "board": self.shape.board,
            "model": self.shape.lanes[lane].model_id,
            "image": self.services[lane].image or self.shape.lanes[lane].engine,
            "config": "/".join(filter(None, (self.name, self.arm, lane))),
            "config_hash": content_hash(hashes) if hashes[1:] else hashes[0],
        }
