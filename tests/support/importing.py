"""Running `init` in the test's own process, and reading back the shape that it wrote."""

import itertools
import shlex
import textwrap
from pathlib import Path

import tomlkit

from seatrial.render.renderer import render_release
from seatrial.render.shapefile import load_shape
from seatrial.scripts.init_shape import init_shape

_numbers = itertools.count()


class Written:
    def __init__(self, board="spark", **flags):
        self.result = init_shape(board=board, out=f"shape{next(_numbers)}.toml", **flags)
        self.text = self.result.shape.read_text()
        self.data = tomlkit.parse(self.text).unwrap()
        self.lanes = self.data["lanes"]
        self.name, self.lane = next(iter(self.lanes.items()))
        self.not_carried, self.to_supply = "\n".join(self.result.not_carried), "\n".join(self.result.to_supply)

    def release(self):
        return render_release(load_shape(self.result.shape), own_copies=False)

    def argv(self, lane=None):
        """The lane's command line, as its release has it."""
        return shlex.join(self.release().services[lane or self.name].argv)


def from_command(command, **flags):
    return Written(command=command, **flags)


def from_file(text, name="source.yaml", **flags):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text(textwrap.dedent(text))
    return Written(source=name, **flags)
