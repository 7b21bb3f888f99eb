"""Fetch, convert and build all that a shape needs, without touching what runs.

python scripts/fetch_shape.py --shape cpu-small
"""

from seatrial.box.attachment import look_at
from seatrial.box.live import read_box
from seatrial.box.preflight import require_files
from seatrial.cli import command
from seatrial.render.renderer import render_release
from seatrial.render.shapefile import ShapeFile, choose_shape
from seatrial.render.store import store_release
from seatrial.rollout.fetch import Fetched, fetch_release
from seatrial.runtimes import RUNTIMES


def fetch_shape(source: ShapeFile, runtime: str = "") -> Fetched:
    release = render_release(source, runtime)
    look_at(release)
    require_files(release, source.copied_files)
    RUNTIMES[release.runtime].versions(release)
    store_release(release, source.copied_files)
    return fetch_release(release, read_box().observed)


def main(argv: list[str] | None = None) -> int:
    args = command.parser(__doc__, "shape", "board", "arm", "runtime").parse_args(argv)
    return command.run(lambda: fetch_shape(choose_shape(args.board, args.shape, args.arm), args.runtime), args.json)


if __name__ == "__main__":
    raise SystemExit(main())
