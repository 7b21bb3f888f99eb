"""Naming imported lanes, so that every name that clients sent still leads to its model."""

import itertools
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from pathlib import PurePosixPath

from seatrial.engines.lane_draft import LaneDraft
from seatrial.init.sizing import lane_spec
from seatrial.spec.shape import GATEWAY

MAX_CHARS = 40


def slug(text: str) -> str:
    """Return a model's name as a lane's or a file's, without its owner."""
    in_ascii = unicodedata.normalize("NFKD", PurePosixPath(text).name).encode("ascii", "ignore").decode()
    name = in_ascii.lower().removesuffix(".gguf")
    return re.sub(r"\.+", ".", re.sub(r"[^a-z0-9_.-]+", "-", name))[:MAX_CHARS].strip("._-") or "model"


def name_lanes(lanes: Sequence[LaneDraft], routed: Sequence[list[str]]) -> dict[str, LaneDraft]:
    """Name each lane, and give it its aliases. `routed` has, for each, the names that its source's proxy knew it by."""
    owners: dict[str, LaneDraft] = {}
    for lane, names in zip(lanes, routed, strict=True):
        for name in names:
            owners.setdefault(name, lane)
    served = Counter(name for lane in lanes for name in set(lane.names))
    for lane, names in zip(lanes, routed, strict=True):
        for name in lane.names:
            if served[name] == 1 or not names:  # behind a proxy, no client reached a name that several engines had
                owners.setdefault(name, lane)
    named: dict[str, LaneDraft] = {}
    for lane, names in zip(lanes, routed, strict=True):
        wanted = list(dict.fromkeys([*names, *lane.names]))
        name = _free_name(slug(wanted[0]), named, {name for name, owner in owners.items() if owner is not lane})
        named[name] = lane
        own = [alias for alias in wanted if owners.get(alias) is lane]
        if aliases := [alias for alias in own if alias not in (name, lane_spec(lane).model_id)]:
            lane.set("aliases", aliases)
        lost = [alias for alias in wanted if alias not in own and (alias != lane_spec(lane).model_id or not names)]
        lane.not_carried += [f"the name {alias}: another model has it too. Ask this one as {name}" for alias in lost]
    return named


def _free_name(wanted: str, lanes: dict[str, LaneDraft], of_others: set[str]) -> str:
    undotted = wanted.replace(".", "-")
    numbered = (f"{undotted[: MAX_CHARS - 5]}-{number}" for number in itertools.count(2))

    def is_free(name: str) -> bool:
        clashes = (f"{name}.".startswith(f"{other}.") or other.startswith(f"{name}.") for other in (*lanes, GATEWAY))
        return name not in of_others and not any(clashes)

    return next(filter(is_free, itertools.chain([wanted, undotted], numbered)))
