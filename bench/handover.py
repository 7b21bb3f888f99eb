"""What users lose while a box changes its release, on real llama.cpp. The Compose half needs Docker."""

import os
import re
import tempfile
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

from bench.measure import at_most
from seatrial.base import runner
from seatrial.base.errors import CouldNotRun
from tests.support.box import ScratchBox, failed, steps
from tests.support.image import ensure_image
from tests.support.users import Users, unaccepted

SMOL = {"engine": "llamacpp", "model": "HuggingFaceTB/SmolLM2-135M-Instruct", "quantization": "q8_0", "context": 1024}
FIRST, CHANGED, ADDED, REJECTED = 1, 2, 3, 4  # each lane's mark: how many digits, and so tokens, its template has
TEMPLATE = (
    "<|im_start|>system\nYou are assistant MARK.<|im_end|>\n"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
LONG_TOKENS = 200


@contextmanager
def scratch_box(runtime):
    with (
        tempfile.TemporaryDirectory() as scratch,
        patch.dict(os.environ, SEATRIAL_HOME=f"{scratch}/home", SEATRIAL_EVIDENCE=f"{scratch}/evidence"),
    ):
        box = ScratchBox(Path(scratch), runtime)
        try:
            yield box
        finally:
            box.run("down")


def require_docker():
    if runner.attempt(["docker", "info"]) is None:
        raise CouldNotRun("No Docker engine answers, and half of these runs are under Compose.")
    ensure_image()


def lane(box, mark, **accept):
    args = {"threads": 1, "parallel": 4, "chat-template": TEMPLATE.replace("MARK", "7" * mark)}
    return SMOL | box.llamacpp_keys() | {"args": args, "accept": {"needle_tokens": [], **accept}}


def prompt_tokens(reply):
    return int(re.search(r'"prompt_tokens":(\d+)', reply.body)[1])


def five_changes(box, strategy):
    """Return the users, and the whole replies that came from a release which was not accepted."""
    keys, chat = {"rollout": {"strategy": strategy}}, lane(box, CHANGED)
    releases = {FIRST: box.roll_out({"chat": lane(box, FIRST)}, **keys)["release"]}
    with Users(box.url, long_tokens=LONG_TOKENS) as users:
        unmarked = prompt_tokens(users.settle()) - FIRST

        def mark_of(reply):
            return prompt_tokens(reply) - unmarked

        changed = box.roll_out({"chat": chat}, **keys)
        taken, releases[CHANGED] = steps(changed), changed["release"]
        assert (taken.index("boot chat") < taken.index("stop chat")) == (strategy == "auto")
        assert mark_of(users.settle()) == CHANGED

        releases[ADDED] = box.roll_out({"chat": chat, "added": lane(box, ADDED)}, **keys)["release"]
        users.join("added")
        removed = box.roll_out({"chat": chat}, **keys)["release"]
        users.leave("added")

        rejected = box.roll_out({"chat": lane(box, REJECTED, tool_calls=True)}, **keys, code=1)
        assert list(failed(rejected)) == ["chat.tool_call"]
        assert mark_of(users.settle()) == CHANGED

        box.run("rollback", "--release", releases[FIRST])
        assert mark_of(users.settle()) == FIRST
    # A lane that was removed on purpose is rightly not found.
    users.replies[:] = [r for r in users.replies if (r.lane, r.status, r.accepted[-1:]) != ("added", 404, [removed])]
    return users, unaccepted(users, releases, lambda reply: mark_of(reply) if reply.is_whole else FIRST)


def under_load():
    """A changed flag, an added lane, its removal, a rejected release and a rollback, on SmolLM2-135M. Each lane has
    three clients that never pause or retry: short replies, short streams, and streams of 200 tokens. A request counts
    as lost if it fails, is cut, or is answered by a release that had not been accepted. Each release has its own
    --chat-template, so the count of prompt tokens in a reply shows which one answered."""
    require_docker()
    for runtime in ("process", "compose"):
        for way, strategy in (("beside", "auto"), ("replace", "replace")):
            with scratch_box(runtime) as box:
                users, leaked = five_changes(box, strategy)
            broken = users.failed()
            yield at_most(
                f"{runtime}.{way}",
                f"Requests lost in five changes: {runtime}, {way}",
                len(broken) + len(leaked),
                0,
                "{value} of {requests:,} (target: {target}). The slowest short reply took {slowest_s:.1f} s",
                requests=len(users.replies),
                long_streams=sum(reply.tokens == LONG_TOKENS for reply in users.replies),
                failed=sum(reply.status != 200 for reply in broken),
                cut=sum(reply.status == 200 for reply in broken),
                unaccepted=len(leaked),
                slowest_s=max(reply.ended - reply.began for reply in users.replies if reply.tokens != LONG_TOKENS),
            )


BENCHMARKS = [under_load]
