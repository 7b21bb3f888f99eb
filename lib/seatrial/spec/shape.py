"""The shape: all that a box serves. docs/shapes.md describes each key."""

import ipaddress
import re
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field

from seatrial.base.errors import BadKey, closest, suggest
from seatrial.base.masking import SECRET_NAME
from seatrial.base.secrets import API_KEY, SECRET_VALUE
from seatrial.base.tomlfile import Table
from seatrial.gateway.routes import HOLD_S, READ_TIMEOUT_S
from seatrial.spec.board import EngineName, RuntimeName
from seatrial.spec.experiments import AB, Tune
from seatrial.spec.flags import flag_name
from seatrial.spec.key_types import (
    Address,
    Alias,
    Amount,
    Count,
    Flag,
    FlagValue,
    Name,
    NumberAsText,
    Origin,
    Port,
    Setting,
    Text,
    Variable,
    Word,
    matching,
)
from seatrial.spec.kubernetes import KubernetesSpec, Quantity, Resource
from seatrial.spec.lane_paths import PATH_STARTS
from seatrial.spec.replicas import MAX_REPLICAS, replica_mistakes
from seatrial.spec.task_kinds import ANSWER_TIMEOUT_S, TASK_KINDS, Task, TaskKind, is_chat
from seatrial.spec.workers import MAX_WORKERS, WorkerEntry, worker_mistakes

GATEWAY = "gateway"
MAX_LANES = 64
BOOT_TIMEOUT_S = 1800  # cold boots of 559 s have been published for a Thor
IDLE_S = 600
HASHED_BOOT_TIMEOUT_S = 600  # the default that shapes' hashes were first made with


class GatewaySpec(Table):
    bind: Address = "127.0.0.1"
    port: Port = 8001
    read_timeout_s: float = Field(default=READ_TIMEOUT_S, gt=0)
    base_image: Word = "python:3.12-slim"
    hold_s: float = Field(default=HOLD_S, ge=0, le=86_400)
    cors_origins: list[Origin] = Field(default_factory=list, max_length=100)

    @property
    def is_exposed(self) -> bool:
        return not ipaddress.ip_address(self.bind).is_loopback

    @property
    def url(self) -> str:
        """How this box itself reaches the gateway."""
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self.bind, self.bind)
        return f"http://[{host}]:{self.port}" if ":" in host else f"http://{host}:{self.port}"


class RolloutSpec(Table):
    strategy: Literal["auto", "beside", "replace"] = "auto"
    drain_s: float = Field(default=300, ge=0, le=86_400)
    serve_after: Literal["all", "quick"] = "all"


class WatchSpec(Table):
    enabled: bool = True
    hung_after_s: float = Field(default=300, ge=1, le=86_400)
    notify: list[Text] = Field(default_factory=list, max_length=100)


class Limits(Table):
    min_available_mib: Amount | None = None
    max_temp_c: Amount | None = None


class Mount(Table):
    source: Text
    target: Annotated[str, matching(r"/.+", "Write an absolute path in the container.")]
    read_only: bool = True


class Memory(Table):
    consumed_gib: Amount | None = None
    activation_gib: Amount | None = None
    cuda_graph_gib: Amount | None = None
    resident_gib: Amount | None = None
    kv_bytes_per_token: Count | None = None
    state_bytes: Annotated[int, Field(ge=0)] | None = None
    measured_at_context: Count | None = None  # the two above are exact only at this context


class KnownAnswer(Table):
    prompt: Text
    expect: Annotated[Text, NumberAsText]


class Accept(Table):
    known_answers: list[KnownAnswer] = Field(
        default=[KnownAnswer(prompt="What is the capital of France?", expect="Paris")]
    )
    needle_tokens: list[Annotated[int, Field(ge=200)]] | None = None
    reply_tokens: int = Field(default=64, ge=16)
    tool_calls: bool = False
    agentic_sessions: int = Field(default=2, ge=0, le=1000)  # with tool_calls
    thinking: bool | None = None  # None: as the model's template has it
    questions: str = ""
    min_score: float = Field(default=1, ge=0, le=1)

    @property
    def chat_options(self) -> dict[str, Any]:
        """What each chat request of a check carries. Templates name the switch in one of two ways."""
        switches = dict.fromkeys(["enable_thinking", "thinking"], self.thinking)
        return {} if self.thinking is None else {"chat_template_kwargs": switches}

    def default_needles(self, task: str | None, context: int | None) -> list[int]:
        tokens = min(1000, (context or 2**31) - self.reply_tokens)
        return [tokens] if is_chat(task) and tokens >= 200 else []


class LaneSpec(Table):
    engine: EngineName
    task: Task = "chat"
    model: Text
    aliases: list[Alias] = Field(default_factory=list, max_length=100)
    max_active: Count | None = None
    on_demand: bool = False
    idle_s: float = Field(default=IDLE_S, gt=0)
    revision: Word | None = None
    quantization: str | None = None
    gguf_file: Annotated[str, matching(r".+\.gguf", "Name a .gguf file of the repository.")] | None = None
    mmproj: str = ""  # a file of the model's repository, or a path
    kv_scales: str = ""  # an arm sets it to "" to go without
    kv_cache: Literal["", "e2m3"] = ""  # the same
    adapter: str = ""  # the same
    context: Count
    memory_fraction: float | None = Field(default=None, gt=0, le=1)
    gpus: list[Annotated[int, Field(ge=0, lt=64)]] = Field(default_factory=list)  # as nvidia-smi numbers them
    replicas: int = Field(default=1, ge=1, le=MAX_REPLICAS)
    workers: list[WorkerEntry] = Field(default_factory=list, max_length=MAX_WORKERS)
    link: Word | None = None  # this box's interface to the workers. Unset: the fastest that works
    resources: dict[Resource, Quantity] = Field(default_factory=dict)  # what its pod requests, on Kubernetes
    image: Word | None = None
    command: Annotated[list[Text], Field(min_length=1)] | None = None
    port: Port | None = None
    boot_timeout_s: Count = BOOT_TIMEOUT_S
    answer_timeout_s: int = Field(default=ANSWER_TIMEOUT_S, gt=0, le=86_400)
    args: dict[Flag, FlagValue] = Field(default_factory=dict)
    env: dict[Variable, Setting] = Field(default_factory=dict)
    secrets: list[Variable] = Field(default_factory=list)
    mounts: list[Mount] = Field(default_factory=list)
    memory: Memory = Memory()
    accept: Accept = Accept()

    @property
    def kind(self) -> TaskKind:
        return TASK_KINDS[self.task]

    @property
    def is_local(self) -> bool:
        """Whether `model` is a path on the box, as against a Hugging Face repository."""
        return self.model.startswith(PATH_STARTS) or self.model.lower().endswith(".gguf")

    @property
    def local_mmproj(self) -> str:
        """`mmproj` if it is a path on the box, and else empty."""
        return self.mmproj if self.is_local or self.mmproj.startswith(PATH_STARTS) else ""

    @property
    def model_id(self) -> str:
        """The name that clients may use besides the lane's."""
        return self.model.rstrip("/").rpartition("/")[2] if self.is_local else self.model

    @property
    def needle_tokens(self) -> list[int]:
        if self.accept.needle_tokens is not None:
            return self.accept.needle_tokens
        return self.accept.default_needles(self.task, self.context)

    def arg(self, *names: str) -> Any:
        """Return the value in `args` of the flag with any of these names, or None."""
        return next((value for key, value in self.args.items() if flag_name(key) in names), None)

    def mistakes(self) -> Iterator[BadKey]:
        if not self.is_local and not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", self.model):
            yield BadKey("model", "write a repository as ORG/NAME, or a path that starts with / or ./")
        written = [f"args.{key}" for key in self.args if flag_name(key) in ("api-key", "hf-token", "hft")]
        written += [f"env.{key}" for key in self.env if SECRET_NAME.search(key) or key in self.secrets]
        written += [f"env.{key}" for key, value in self.env.items() if SECRET_VALUE.fullmatch(value)]
        for key in dict.fromkeys(written):
            yield BadKey(key, "a shape holds no secret. Name its variable in `secrets`.")
        if {"VLLM_API_KEY", "LLAMA_API_KEY"} & set(self.secrets):
            yield BadKey("secrets", f"the gateway holds the key, and would be locked out. Set {API_KEY} instead.")
        for values, key in (
            ([flag_name(key) for key in self.args], "args"),
            ([mount.target for mount in self.mounts], "mounts"),
            ([str(gpu) for gpu in self.gpus], "gpus"),
        ):
            if twice := _repeated(values):
                yield BadKey(key, f"{twice!r} is given twice. Keep one.")
        for variable in {"CUDA_VISIBLE_DEVICES", "NVIDIA_VISIBLE_DEVICES"} & set(self.env) if self.gpus else ():
            yield BadKey(f"env.{variable}", "`gpus` chooses the lane's cards. Remove this variable.")
        yield from (*replica_mistakes(self), *worker_mistakes(self))
        if self.idle_s != IDLE_S and not self.on_demand:
            yield BadKey("idle_s", "only a lane on demand sleeps. Set on_demand = true, or remove this key.")
        if not self.kind.is_chat and self.accept != Accept():
            yield BadKey("accept", f"these checks are for chat lanes, and this task is {self.task!r}.")
        if self.accept.min_score != 1 and not self.accept.questions:
            yield BadKey("accept.min_score", "it is a score on `questions`. Name that file, or remove this key.")
        if self.adapter and not self.kind.is_chat:
            yield BadKey("adapter", f"adapters are for chat lanes, and this task is {self.task!r}.")
        room = self.context - self.accept.reply_tokens
        if any(tokens > room for tokens in self.needle_tokens):
            yield BadKey("accept.needle_tokens", f"a needle and its reply must fit. Use at most {room}.")


class Arm(Table):
    """`lane`, and any keys of a lane. They are validated once they are laid over that lane."""

    model_config = ConfigDict(extra="allow")
    lane: str


class Shape(Table):
    schema_version: Literal[1] = Field(alias="schema")
    board: Text
    summary: str = ""
    runtime: RuntimeName | None = None
    boot_order: list[str] | None = None
    kubernetes: KubernetesSpec | None = None
    gateway: GatewaySpec = GatewaySpec()
    rollout: RolloutSpec = RolloutSpec()
    watch: WatchSpec = WatchSpec()
    limits: Limits = Limits()
    lanes: dict[Name, LaneSpec] = Field(min_length=1, max_length=MAX_LANES)
    arms: dict[Name, Arm] = Field(default_factory=dict)
    ab: AB = AB()
    tune: Tune = Tune()

    def written(self) -> dict[str, Any]:
        """Return the shape as plain data without defaults, so that a key that a later version adds changes no hash."""
        data = self.model_dump(by_alias=True, exclude_defaults=True)
        for name, lane in self.lanes.items():
            data["lanes"][name].pop("boot_timeout_s", None)
            if "boot_timeout_s" in lane.model_fields_set and lane.boot_timeout_s != HASHED_BOOT_TIMEOUT_S:
                data["lanes"][name]["boot_timeout_s"] = lane.boot_timeout_s
        return data

    def mistakes(self) -> Iterator[BadKey]:
        if GATEWAY in self.lanes:
            yield BadKey(f"lanes.{GATEWAY}", "that name is taken by the gateway. Rename the lane.")
        yield from self._clashing_names()
        if (engines := sum(lane.replicas for lane in self.lanes.values())) > MAX_LANES:
            yield BadKey("lanes", f"with their replicas they are {engines} engines, and the limit is {MAX_LANES}.")
        if self.boot_order is not None:
            for name in self.boot_order:
                if name not in self.lanes:
                    yield BadKey("boot_order", f"{name!r} is not a lane. {suggest(name, self.lanes)}")
            meant = {name if name in self.lanes else closest(name, self.lanes) for name in self.boot_order}
            for name in [name for name in self.lanes if name not in meant]:
                yield BadKey("boot_order", f"lane {name!r} is missing. Add it where it should boot.")
            if twice := _repeated(self.boot_order):
                yield BadKey("boot_order", f"{twice!r} is listed twice. Keep one.")
        owners = {self.gateway.port: "the gateway"}
        for name, lane in self.lanes.items():
            if lane.port is not None and lane.port in owners:
                problem = f"port {lane.port} clashes with {owners[lane.port]}. Change it, or leave it out."
                yield BadKey(f"lanes.{name}.port", problem)
            owners[lane.port or 0] = f"lane {name!r}"
            if lane.on_demand and not self.watch.enabled:
                yield BadKey(f"lanes.{name}.on_demand", "the watcher wakes such a lane. Set watch.enabled = true.")
        for name, arm in self.arms.items():
            if arm.lane not in self.lanes:
                yield BadKey(f"arms.{name}.lane", f"{arm.lane!r} is not a lane. {suggest(arm.lane, self.lanes)}")
        if self.tune.lane and self.tune.lane not in self.lanes:
            yield BadKey("tune.lane", f"{self.tune.lane!r} is not a lane. {suggest(self.tune.lane, self.lanes)}")
        yield from (*self.ab.own_mistakes(), *self.tune.own_mistakes())

    def _clashing_names(self) -> Iterator[BadKey]:
        owners = {name: name for name in self.lanes}
        for name, lane in self.lanes.items():
            # A check is named LANE.CHECK, so one lane's waiver would cover the other.
            if start := next((other for other in (*self.lanes, GATEWAY) if name.startswith(f"{other}.")), None):
                yield BadKey(f"lanes.{name}", f"it starts with the name {start!r} and a dot. Rename one of the two.")
            for alias in lane.aliases:
                if alias in owners:
                    yield BadKey(f"lanes.{name}.aliases", f"{alias!r} already names lane {owners[alias]!r}. Keep one.")
                owners.setdefault(alias, name)


def _repeated(values: list[str]) -> str | None:
    seen: set[str] = set()
    for value in values:
        if value in seen:
            return value
        seen.add(value)
    return None
