"""What every source is read into: how each of its programs was launched."""

import os
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

from seatrial.base import paths
from seatrial.spec.lane_paths import path_on_box
from seatrial.spec.shape import Mount


@dataclass(frozen=True)
class PublishedPort:
    address: str  # empty for all
    on_box: int | None  # None if Docker or llama-swap chose it
    inside: int


@dataclass
class Container:
    image: str  # empty if it is built
    mounts: list[Mount] = field(default_factory=list)  # of the box's paths, which are absolute
    ports: list[PublishedPort] = field(default_factory=list)
    is_on_host_network: bool = False
    wants_gpu: bool = False
    gpus: list[int] = field(default_factory=list)
    workdir: str = ""
    has_own_entrypoint: bool = False


@dataclass
class ProgramLaunch:
    label: str  # where it stands in its source, such as services.chat
    words: list[str]
    env: dict[str, str]
    folder: Path  # where its relative paths on the box start
    container: Container | None = None
    names: list[str] = field(default_factory=list)  # that the source routes by
    keys: dict[str, tuple[Any, str]] = field(default_factory=dict)  # of its lane, each with its value and reason
    skipped_words: list[str] = field(default_factory=list)  # of the wrappers before its server
    nodes: int = 1  # the least that the source says it needs

    def locate(self, text: str) -> Path:
        """Return where on the box a path is that the program was given."""
        if self.container:
            text = path_on_box(self.container.mounts, str(PurePosixPath(self.container.workdir, text)))
        return absolute(self.folder, text)


@dataclass
class Source:
    """All that a source says. Each line of `not_carried` names a part of it, and never quotes a value."""

    description: str
    launches: list[ProgramLaunch] = field(default_factory=list)
    not_carried: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    gpu_board: str = ""  # the board that it was written for, if that is known
    listens: tuple[str, int] | None = None  # the address of its own proxy, if it has one
    hold_s: int | None = None
    is_in_boot_order: bool = False

    def leave_out(self, label: str, what: str) -> None:
        self.not_carried.append(f"{label}: {what}" if label else what)

    def leave_out_keys(self, label: str, keys: list[str]) -> None:
        """List keys that mean nothing in a shape, if there are any."""
        if keys:
            self.leave_out(label, f"{', '.join(keys)}: a shape has no key for that")

    def leave_out_whole(self, label: str, why: str) -> None:
        """Put one line in place of all those about a launch's parts."""
        self.not_carried = [line for line in self.not_carried if not (label and line.startswith(f"{label}: "))]
        self.leave_out(label, why)


def absolute(folder: Path, text: str) -> Path:
    return Path(os.path.normpath(folder / paths.expand(text)))
