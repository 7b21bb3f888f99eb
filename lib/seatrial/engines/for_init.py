"""What `init` needs of each engine. It is apart from `Engine`, so that other commands do not load it."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Protocol

from seatrial.engines import llamacpp_argv, llamacpp_proposals, vllm_argv, vllm_proposals
from seatrial.engines.lane_draft import CommandFlags, LaneDraft
from seatrial.models.model_files import ModelFiles
from seatrial.spec.board import Board


class ArgvReader(Protocol):
    IMAGE: re.Pattern[str]  # in the name of an image whose entrypoint starts the server
    DETECTS_TASK: bool  # whether the engine infers the task from the model when no flag gives it
    IMAGE_ENV: dict[str, str]  # what that image sets, as far as it bears on a shape
    NOTES_FOR_CLIENTS: list[str]  # what the engine's clients lose behind the gateway

    @property
    def TELLING_FLAGS(self) -> tuple[str, ...]:
        """Flags that identify the engine when the image's name does not."""

    @property
    def DEFAULT_MEMORY_FRACTION(self) -> float | None: ...

    def split_program(self, words: list[str]) -> tuple[list[str], list[str]] | None:
        """Return the command for a lane and the arguments, if these words start the server."""

    def image_arguments(self, words: list[str]) -> list[str] | None:
        """Return the server's arguments among those of its image, or None if they start another program."""

    def with_settings(self, flags: CommandFlags, env: dict[str, str], locate: Callable[[str], Path]) -> None:
        """Add to the flags what the engine reads from variables or files. `locate` finds a file on the box."""

    def read_lane(self, flags: CommandFlags) -> LaneDraft:
        """Return the lane that means the same as these flags, or raise BadInput. Paths stay as they were written."""

    def choose_files(self, lane: LaneDraft, files: ModelFiles | None) -> None:
        """Name the files that the engine would pick from the model's. None: they could not be listed."""

    def apply_window(self, lane: LaneDraft, window: int) -> None:
        """Set the context that the engine would serve for a model of this window."""


class Proposer(Protocol):
    CONTEXT_STEP: int

    def is_preferred(self, files: ModelFiles, board: Board) -> bool: ...

    def propose(self, files: ModelFiles, task: str, board: Board, gpus: int) -> list[LaneDraft]:
        """Return lanes without their context and fraction, the best first. Raise BadInput if there can be none."""


ARGV_READERS: dict[str, ArgvReader] = {"vllm": vllm_argv, "llamacpp": llamacpp_argv}
PROPOSERS: dict[str, Proposer] = {"vllm": vllm_proposals, "llamacpp": llamacpp_proposals}
