"""Render a shape as one flat Compose file.

    python scripts/render_compose.py --shape orin-associate --arm w4a16
    python scripts/render_compose.py --shape orin-associate --out deploy

--out also writes the gateway's build context, so that `docker compose up` works in that folder once
fetch_shape has fetched the models.
"""

from dataclasses import dataclass
from pathlib import Path

from seatrial.base import paths
from seatrial.base.errors import BadInput
from seatrial.box.preflight import require_key_if_exposed
from seatrial.cli import command
from seatrial.render.renderer import render_release
from seatrial.render.shapefile import ShapeFile, choose_shape
from seatrial.runtimes.compose_file import COMPOSE_FILE, compose_yaml, write_compose_folder


@dataclass
class Rendered(command.Result):
    release: str
    hashes: dict[str, str]  # by service
    path: Path | None
    compose: str

    def text(self) -> str:
        return str(self.path or self.compose.rstrip("\n"))


def render_compose(source: ShapeFile, out: Path | None = None) -> Rendered:
    release = render_release(source, "compose", own_copies=False)
    require_key_if_exposed(release)
    for name in [name for name in release.lanes if release.services[name].workers]:
        raise BadInput(f"{source.path}: lanes.{name}.workers: one Compose file starts one box. Use `seatrial rollout`.")
    if out:
        write_compose_folder(release, out)
    hashes = {name: service.hash for name, service in release.services.items()}
    return Rendered(release.hash, hashes, out and out / COMPOSE_FILE, compose_yaml(release, paths.project()))


def main(argv: list[str] | None = None) -> int:
    parser = command.parser(__doc__, "shape", "board", "arm")
    parser.add_argument("--out", type=Path, metavar="DIR", help="Write into this folder instead of stdout.")
    args = parser.parse_args(argv)
    return command.run(lambda: render_compose(choose_shape(args.board, args.shape, args.arm), args.out), args.json)


if __name__ == "__main__":
    raise SystemExit(main())
