"""All that differs by engine, behind `Engine`. No other package compares an engine's name."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Protocol

from seatrial.engines import llamacpp, vllm

if TYPE_CHECKING:
    from seatrial.engines.common import BootFacts, Cache, Failure
    from seatrial.spec.release import Adapter
    from seatrial.spec.shape import Lane


class Engine(Protocol):
    COMMAND: list[str]  # on the box
    CONTAINER_COMMAND: list[str]  # in the engine's own image
    FAILURES: list[Failure]
    METRICS: dict[str, str]  # Prometheus names, and what Seatrial calls them
    COUNTS_CACHED_TOKENS: bool  # whether its prompt counter includes what came from the cache
    COUNTER_DIGITS: int  # how many digits of a counter it prints exactly
    TOKENIZE_KEY: str  # where /tokenize takes its text

    def validate(self, lane: Lane) -> None:
        """Raise BadKey for a key that this engine cannot honour."""

    def arguments(
        self, name: str, lane: Lane, model: str, host: str, port: int, adapter: Adapter | None = None
    ) -> list[str]:
        """The argv after the command. `model` is as the engine's process sees it."""

    def companions(self, lane: Lane) -> list[tuple[str, str | None]]:
        """The other models that the lane's flags name, such as a drafter, each with its revision."""

    def cache(self, lane: Lane, on_gpu: bool) -> Cache: ...

    def read_boot(self, log: str, lane: Lane | None = None) -> BootFacts: ...

    def environment(self, hub: str) -> dict[str, str]:
        """The variables that the lane's own `env` is laid over."""

    def request_options(self, at_least: int, salt: str, warm: bool) -> dict[str, Any]:
        """What makes a request cold, or lets it reuse the prefill of an earlier one with this salt."""

    def health_command(self, url: str) -> list[str]:
        """A command that the engine's image has, and that succeeds once the lane serves."""


ENGINES: dict[str, Engine] = {"vllm": vllm, "llamacpp": llamacpp}
