"""The templates beside this file. Every value is escaped."""

import json
from functools import partial
from typing import Any

import jinja2

from seatrial.base import paths
from seatrial.base.console import plain
from seatrial.base.tables import clock, shown


def render(name: str, **values: Any) -> bytes:
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(paths.packaged("report")),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    templates.filters |= {"shown": shown, "clock": clock, "json": partial(json.dumps, ensure_ascii=False)}
    return plain(templates.get_template(name).render(**values)).lstrip().encode(errors="replace")
