"""Fetch, convert and build all that a shape needs, without touching what runs.

python scripts/fetch_shape.py --shape cpu-small
"""

from __future__ import annotations

import json
import sys
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

from seatrial.base import paths
from seatrial.base.console import say
from seatrial.base.files import replacing, write_json
from seatrial.base.memory_cap import capped_memory
from seatrial.box.live import read_box
from seatrial.box.preflight import require_files
from seatrial.checks import scales_checks
from seatrial.checks.adapter_checks import prepare_adapter
from seatrial.cli import command
from seatrial.engines import ENGINES
from seatrial.models import hub
from seatrial.render.renderer import render_release
from seatrial.render.shapefile import ShapeFile, choose_shape
from seatrial.render.store import store_release
from seatrial.runtimes import RUNTIMES
from seatrial.runtimes.observed import Observed
from seatrial.spec.release import Release
from seatrial.spec.shape import Lane


@dataclass
class Fetched(command.Result):
    programs: dict[str, str]  # by service: its image and id, or its executable
    models: dict[str, list[str]]  # by lane: each model, with the commit that was fetched

    def text(self) -> str:
        return "\n".join(
            f"{name}: {', '.join([program, *self.models.get(name, [])])}" for name, program in self.programs.items()
        )


def fetch_shape(source: ShapeFile, runtime: str = "") -> Fetched:
    release = render_release(source, runtime)
    require_files(release, source.kept)
    RUNTIMES[release.runtime].versions(release)
    store_release(release, source.kept)
    return fetch_release(release, read_box().observed)


def fetch_release(release: Release, observed: list[Observed]) -> Fetched:
    programs = RUNTIMES[release.runtime].prepare(release)
    paths.hub().mkdir(parents=True, exist_ok=True)  # or Docker would create it, owned by root
    with capped_memory() if any(seen.running for seen in observed) else nullcontext():
        models = {name: _fetch_lane(release.shape.lanes[name], release.models[name]) for name in release.lanes}
        for name in release.overlays:
            models[name].append(scales_checks.prepare_overlay(release, name))
        for name in release.adapters:
            models[name].append(prepare_adapter(release, name))
    return Fetched(programs, models)


def _fetch_lane(lane: Lane, model: str) -> list[str]:
    if lane.engine == "llamacpp":
        return [_fetch_gguf(lane, Path(model))]
    repos = [(lane.model, lane.revision), *ENGINES[lane.engine].companions(lane)]
    return [
        repo if repo.startswith("/") else f"{repo}@{hub.fetch_snapshot(repo, revision).name}"
        for repo, revision in repos
    ]


def _fetch_gguf(lane: Lane, gguf: Path) -> str:
    if str(gguf) == lane.model:
        return lane.model
    receipt = gguf.with_name("origin.json")  # written last
    if not (receipt.exists() and gguf.exists()):
        origin = _convert(lane, Path(lane.model), gguf) if lane.is_local else _from_repository(lane, gguf)
        write_json(receipt, {"version": 1, "origin": origin})
    return str(json.loads(receipt.read_text())["origin"])


def _from_repository(lane: Lane, gguf: Path) -> str:
    if folder := hub.fetched_snapshot(lane.model, lane.revision):
        return _convert(lane, folder, gguf)
    names = hub.list_files(lane.model, lane.revision)
    if not any(name.endswith(".gguf") for name in names):
        from seatrial.models.gguf_writer import check_convertible

        check_convertible(hub.download(lane.model, lane.revision, ["config.json"]))
        return _convert(lane, hub.fetch_snapshot(lane.model, lane.revision), gguf)
    parts = hub.gguf_files(lane.model, names, lane.quantization, lane.gguf_file)
    folder = hub.download(lane.model, lane.revision, parts)
    for part in parts:
        with replacing(gguf if part == parts[0] else gguf.with_name(Path(part).name)) as draft:
            draft.hardlink_to((folder / part).resolve())  # a symbolic link would dangle in a container
    return f"{lane.model}@{folder.name} {parts[0]}"


def _convert(lane: Lane, folder: Path, gguf: Path) -> str:
    from seatrial.scripts.export_gguf import UNQUANTIZED, export_gguf

    quantization = lane.quantization or UNQUANTIZED
    say(f"Converting {lane.model_id} to GGUF ({quantization}), once.")
    export_gguf(folder, gguf, quantization)
    return f"{lane.model if lane.is_local else f'{lane.model}@{folder.name}'} as {quantization}"


def main(argv: list[str] | None = None) -> int:
    args = command.parser(__doc__, "shape", "board", "arm", "runtime").parse_args(argv)
    return command.run(lambda: fetch_shape(choose_shape(args.board, args.shape, args.arm), args.runtime), args.json)


if __name__ == "__main__":
    sys.exit(main())
