"""Validating a shape file and its arms, so that one run reports all of their mistakes."""

import copy
import functools
import itertools
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from seatrial.base.errors import BadInput, suggest
from seatrial.base.tomlfile import MAX_REPORTED, SINGLE_KEYS_ONLY, explain, keys_of, read_toml, report_mistakes
from seatrial.engines import ENGINES
from seatrial.spec.board import load_board
from seatrial.spec.experiments import MERGED_TABLES
from seatrial.spec.flags import flag_name
from seatrial.spec.shape import Arm, Shape

MAX_PASSES = 5  # removing a wrong key can make its table wrong in turn
# Suggested for a missing key. They also stand in for a missing or wrong one, so that the other keys can be checked.
EXAMPLE_LANE = {"engine": "vllm", "model": "ORG/NAME", "context": 8192}
EXAMPLES = {"schema": 1, "board": "cpu", "lanes": {"chat": EXAMPLE_LANE}, **EXAMPLE_LANE}
# Stand-ins that no other key can conflict with. An example or a default here would cause false reports.
NEUTRAL = {"context": 2**30, "reply_tokens": 16, "port": 1}


def load_as_written(path: Path, arm: str = "") -> Shape:
    """Return the shape with the arm applied and its paths as written. Every arm is validated, asked for or not."""
    data = read_toml(path)
    shape, mistakes = check_shape(data, path)
    try:
        if load_board(shape.board, path.parent).gpu_access == "none":
            with_gpus = [name for name, lane in shape.lanes.items() if lane.gpus]
            mistakes += [f"lanes.{name}.gpus: the board {shape.board!r} has no GPU. Remove it." for name in with_gpus]
    except BadInput as error:
        mistakes += [f"board: {line}" for line in str(error).splitlines()]
    variations, known = {}, set(mistakes)
    for name, variation in shape.arms.items():
        has_lane = isinstance(data.get("lanes"), dict) and isinstance(data["lanes"].get(variation.lane), dict)
        if has_lane and len(mistakes) <= MAX_REPORTED:
            variations[name], found = check_shape(_with_arm(data, variation), path)
            own = [line for line in found if line not in known]
            mistakes += [re.sub(rf"^lanes\.{re.escape(variation.lane)}\.", f"arms.{name}.", line) for line in own]
    if mistakes:
        raise report_mistakes(path, mistakes)
    if arm and arm not in variations:
        raise BadInput(f"{path}: arms: there is no arm {arm!r}. {suggest(arm, variations)}")
    return variations.get(arm, shape)


def load_varied(path: Path, arm: dict[str, Any]) -> Shape:
    """Return the shape with an arm applied that is not in its file."""
    shape, mistakes = check_shape(_with_arm(read_toml(path), Arm(**arm)), path)
    if mistakes:
        raise BadInput(" ".join(line.removeprefix(f"lanes.{arm['lane']}.") for line in mistakes))
    return shape


def load_variations(path: Path) -> list[Shape]:
    """Return the shape, each arm, and each value of `[tune] space` that is not a flag, a variable or a size."""
    data = read_toml(path)
    shape, _ = check_shape(data, path)
    tuned = [shape.tune.lane] if shape.tune.lane else [name for name, lane in shape.lanes.items() if lane.kind.is_chat]
    values = [
        {key: value}
        for key, values in shape.tune.space.items()
        if key.partition(".")[0] not in (*MERGED_TABLES, "lane")
        for value in values
    ]
    arms = [*shape.arms.values(), *(Arm(lane=lane, **value) for lane in tuned for value in values)]
    return [shape, *(check_shape(_with_arm(data, arm), path)[0] for arm in arms)]


def spelt_as_in(args: Iterable[str], flag: str) -> str:
    """Return the flag as `args` spells it, so that an arm's `max_num_seqs` replaces the lane's `max-num-seqs`."""
    return next((key for key in args if flag_name(key) == flag_name(flag)), flag)


def _with_arm(data: dict[str, Any], arm: Arm) -> dict[str, Any]:
    lane = dict(data["lanes"][arm.lane])
    for key, value in (arm.model_extra or {}).items():
        if key in MERGED_TABLES and isinstance(value, dict) and isinstance(old := lane.get(key, {}), dict):
            value = old | {spelt_as_in(old, name) if key == "args" else name: new for name, new in value.items()}
        lane[key] = value
    return data | {"lanes": data["lanes"] | {arm.lane: lane}}


def check_shape(data: dict[str, Any], path: Path) -> tuple[Shape, list[str]]:
    """Return the shape, with stand-ins for any wrong keys, and a line for each mistake."""
    mistakes, replaced = list[str](), set[tuple[str, ...]]()
    for _ in range(MAX_PASSES):
        try:
            shape = Shape.model_validate(data, context=SINGLE_KEYS_ONLY)
            break
        except ValidationError as error:
            mistakes = mistakes or explain(Shape, error, EXAMPLES).split("\n")
            data = copy.deepcopy(data)
            replaced |= {_replace_key(data, details) for details in error.errors()}
    else:
        raise report_mistakes(path, mistakes)
    lost_a_lane = any(keys[0] == "lanes" and len(keys) <= 2 for keys in replaced)  # then its name would seem unknown
    mistakes += [] if lost_a_lane else [f"{mistake.key}: {mistake}" for mistake in shape.mistakes()]
    for name, lane in shape.lanes.items():
        of_engine = () if ("lanes", name, "engine") in replaced else ENGINES[lane.engine].mistakes(lane)
        mistakes += [f"lanes.{name}.{mistake.key}: {mistake}" for mistake in (*lane.mistakes(), *of_engine)]
    return shape, mistakes


def _replace_key(data: dict[str, Any], details: ErrorDetails) -> tuple[str, ...]:
    """Give a required key a stand-in, or remove any other that is at fault. Return which key that was."""
    # A list goes as a whole, and so does a table that lacks a key with no stand-in.
    keys = tuple(map(str, itertools.takewhile(lambda key: isinstance(key, str), keys_of(details))))
    is_of_lane = len(keys) == 3 and keys[0] == "lanes"
    is_required = keys[-1] in EXAMPLE_LANE if is_of_lane else keys in (("schema",), ("board",), ("lanes",))
    if details["type"] == "missing" and not is_required and keys == details["loc"]:
        keys = keys[:-1]
    owner = functools.reduce(lambda table, key: table.get(key, {}), keys[:-1], data)
    if is_required or keys == ("gateway", "port") or keys[2:] == ("accept", "reply_tokens"):
        owner[keys[-1]] = (EXAMPLES | NEUTRAL)[keys[-1]]
    else:
        owner.pop(keys[-1], None)
    return keys
