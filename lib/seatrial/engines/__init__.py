"""All that differs by engine, behind `Engine`. No other package compares an engine's name."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from seatrial.base.errors import BadKey
from seatrial.engines import llamacpp, vllm

if TYPE_CHECKING:
    from seatrial.engines.common import BootFacts, CacheSettings, Failure, KnownImage
    from seatrial.engines.flag_list import CommandLine
    from seatrial.models.summary import ModelSummary
    from seatrial.spec.release import Adapter, Overlay
    from seatrial.spec.shape import LaneSpec


class Engine(Protocol):
    COMMAND: list[str]  # on the box
    CONTAINER_COMMAND: list[str]  # in the engine's own image
    COMMAND_LINE: CommandLine
    COMPILE_CACHES: dict[str, str]  # the variables that say where it keeps what it compiles, and its folder in a home
    KNOWN_IMAGES: list[KnownImage]  # the first that matches counts
    FAILURES: list[Failure]
    OVERHEAD_GIB: float  # an estimate of what a lane holds besides its weights and its cache
    METRICS: dict[str, str]  # Prometheus names, and what Seatrial calls them
    PROGRESS: dict[str, str]  # the same for the metrics that move during a request, to tell slow work from a hang
    COUNTS_CACHED_TOKENS: bool  # whether its prompt counter includes what came from the cache
    COUNTER_DIGITS: int  # how many digits of a counter it prints exactly
    TOKENIZE_KEY: str  # where /tokenize takes its text

    def mistakes(self, lane: LaneSpec) -> Iterator[BadKey]:
        """Yield each key of the lane that this engine cannot honour."""

    def validate(self, lane: LaneSpec) -> None:
        """Raise BadKey if the lane has any of those mistakes."""

    def model_path(self, lane: LaneSpec, fingerprint: str) -> str:
        """Return the model in this engine's format: a repository, or its path on the box once fetched."""

    def fetch_model(self, lane: LaneSpec, model: str) -> list[str]:
        """Download or convert the lane's models, and return the origin of each."""

    def summarize_model(self, lane: LaneSpec, model: str) -> ModelSummary:
        """Return the sizes of the lane's models, from the box or else from the hub. This downloads no weights."""

    def unusable_model(self, lane: LaneSpec) -> str | None:
        """Say why the engine could not load the lane's model files, if that shows without loading them."""

    def named_files(self, lane: LaneSpec) -> list[tuple[str, str]]:
        """Return each key of `args` that names a file to read, with its path as the engine sees it."""

    def model_mounts(self, lane: LaneSpec, model: str, overlay: Overlay | None) -> tuple[str, list[tuple[str, str]]]:
        """Return the model as a container sees it, and the source and target of each mount that it needs."""

    def adapter_path(self, folder: Path, model: str) -> Path:
        """Return where the adapter in this PEFT folder is, in this engine's format."""

    def convert_adapter(self, folder: Path, model: str) -> None:
        """Write the adapter at `adapter_path`, unless it is there."""

    def needs_scales(self, lane: LaneSpec) -> bool:
        """Tell whether the lane's cache type loses accuracy without calibrated scales."""

    def scales_warning(self, log: str) -> str | None:
        """Return the words of the log that say that the scales were not loaded, if it has any."""

    def arguments(
        self, name: str, lane: LaneSpec, model: str, host: str, port: int, adapter: Adapter | None = None
    ) -> list[str]:
        """Return the argv after the command. `model` is as the engine's process sees it."""

    def render_args(self, args: Mapping[str, Any]) -> list[str]:
        """Return the flags for a lane's `args`."""

    def gpu_probe(self, command: list[str]) -> list[str]:
        """Return a command for the engine's image that prints `CUDA0: NAME` if the engine can use a GPU."""

    def companions(self, lane: LaneSpec) -> list[tuple[str, str | None]]:
        """Return the other models that the lane's flags name, such as a drafter, each with its revision."""

    def cache(self, lane: LaneSpec, on_gpu: bool) -> CacheSettings:
        """Return how the lane's flags size its KV cache."""

    def read_boot(self, log: str, lane: LaneSpec | None = None) -> BootFacts:
        """Return the memory and the cache size that a boot log reports."""

    def environment(self, hub: str) -> dict[str, str]:
        """Return the default variables, which the lane's `env` overrides."""

    def request_options(self, at_least: int, salt: str, warm: bool) -> dict[str, Any]:
        """Return the options that make a request cold, or let it reuse the prefill of an earlier one with this salt."""

    def health_command(self, url: str) -> list[str]:
        """Return a command that the engine's image has, and that succeeds once the lane serves."""


ENGINES: dict[str, Engine] = {"vllm": vllm, "llamacpp": llamacpp}
