"""The soak's lanes. Each carries a mark in its settings, which shows in its replies."""

import json
import re

from bench.handover import SMOL, TEMPLATE
from tests.support.users import LYON, SMALL
from tests.support.watching import room_for

REAL, SCRIPTED = ("chat", "coder"), ("tuned", "writer")
LANES, ON_DEMAND = (*REAL, *SCRIPTED), ("coder", "writer")
SOUND_MARKS, BROKEN_MARK = range(1, 9), 9
SLOW_TOKEN_S, FAST_TOKEN_S = 0.03, 0.005
UNMARKED_TOKENS = 20  # of the users' prompt, in the template of a real lane


class Lanes:
    def __init__(self, box):
        self._box, self._room = box, room_for(1)

    def marked(self, name, mark):
        """Return a lane's keys. With the broken mark it boots and answers, and fails a check."""
        keys, is_broken = self._room if name in ON_DEMAND else {}, mark == BROKEN_MARK
        if name in SCRIPTED:
            return self._box.fake_lane(script(mark) | (LYON if is_broken else {}), **SMALL | keys)
        args = {"threads": 1, "parallel": 4, "cache-ram": 0, "chat-template": TEMPLATE.replace("MARK", "7" * mark)}
        accept = {"needle_tokens": [], "tool_calls": is_broken}
        return SMOL | self._box.llamacpp_keys() | keys | {"args": args, "accept": accept}


def script(mark, token_s=SLOW_TOKEN_S):
    return {"greeting": f"from-{mark}", "token_s": token_s}


def marks_of_release(release):
    lanes = release.shape.lanes
    real = {name: lanes[name].args["chat-template"].count("7") for name in REAL}
    return real | {
        name: int(json.loads(lanes[name].env["FAKE"])["greeting"].removeprefix("from-")) for name in SCRIPTED
    }


def mark_of_reply(reply):
    """Return None if the reply was cut before its mark."""
    pattern, offset = (r'"prompt_tokens":(\d+)', UNMARKED_TOKENS) if reply.lane in REAL else (r"from-(\d+)", 0)
    found = re.search(pattern, reply.body)
    return int(found[1]) - offset if found else None
