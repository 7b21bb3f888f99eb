"""Clients that use a box all the time and never retry, and what each of their requests got."""

import json
import re
import threading
import time
from dataclasses import dataclass, field

import requests

from seatrial.box.state import load_state
from tests.support.servers import wait_until

HELLO = {"messages": [{"role": "user", "content": "Hello"}]}
SMALL = {"memory": {"resident_gib": 0.05}}  # a known size, so that two instances fit side by side
LYON = {"preamble": "Lyon", "context": 512}  # it boots and answers, and fails a check


@dataclass
class Reply:
    lane: str
    tokens: int  # that were asked for
    began: float = field(default_factory=time.monotonic)
    ended: float = 0
    status: int = 0  # 0 if the connection failed
    headers: dict = field(default_factory=dict)
    body: str = ""
    accepted: list = field(default_factory=list)  # the releases that the box had accepted when the reply began

    @property
    def is_whole(self):
        if self.status != 200 or not self.body.rstrip().endswith(("[DONE]", "}")):
            return False
        try:
            events = [json.loads(line.removeprefix("data: ")) for line in self.body.splitlines() if "{" in line]
        except ValueError:
            return False
        return (events[-1].get("usage") or {}).get("completion_tokens") == self.tokens


class Users:
    """On each lane: one client of short replies on a kept connection, one of short streams on new connections, and
    one of long streams, back to back."""

    def __init__(self, url, lanes=("chat",), long_tokens=150, key="", **body):
        self.url, self.long_tokens, self.replies = url, long_tokens, []
        self._body, self._headers = HELLO | body, {"Authorization": f"Bearer {key}"} if key else {}
        self._first_lanes, self._threads, self._leaving, self._streaming = lanes, [], set(), set()

    def __enter__(self):
        for lane in self._first_lanes:
            self.join(lane)
        return self

    def __exit__(self, *_):
        self._leaving.update(thread.name for thread in self._threads)
        for thread in self._threads:
            thread.join()

    def join(self, lane):
        """Start using a lane, and return once its long stream is in flight."""
        self._leaving.discard(lane)
        for kind in ((4, False, requests.Session()), (4, True, requests), (self.long_tokens, True, requests)):
            self._threads.append(threading.Thread(target=self._use, args=(lane, *kind), name=lane, daemon=True))
            self._threads[-1].start()
        wait_until(lambda: lane in self._streaming)

    def settle(self, lane="chat"):
        """Return the first reply to a request that is sent from now on."""
        now = time.monotonic()
        return wait_until(lambda: next((r for r in self.replies[-50:] if r.began > now and r.lane == lane), None))

    def leave(self, lane):
        self._leaving.add(lane)
        for thread in [thread for thread in self._threads if thread.name == lane]:
            thread.join()
        self._streaming.discard(lane)

    def failed(self):
        return [reply for reply in self.replies if not reply.is_whole]

    def _use(self, lane, tokens, streams, client):
        body = self._body | {"model": lane, "max_tokens": tokens, "ignore_eos": True, "stream": streams}
        body |= {"stream_options": {"include_usage": True}} if streams else {}
        while lane not in self._leaving:
            reply = Reply(lane, tokens)
            try:
                url = f"{self.url}/v1/chat/completions"
                with client.post(url, json=body, headers=self._headers, stream=True, timeout=600) as response:
                    reply.status, reply.headers = response.status_code, response.headers
                    reply.accepted = load_state().accepted
                    self._streaming.update([lane] if tokens == self.long_tokens else [])
                    reply.body = response.text
            except requests.RequestException as error:
                reply.body = f"{type(error).__name__}: {error}."
            reply.ended = time.monotonic()
            self.replies.append(reply)
            time.sleep(0 if reply.is_whole and tokens == self.long_tokens else 0.05)


def signing_lane(box, mark, script=None, **keys):
    """A lane that signs its replies. The mark is in a flag too, so another mark is a changed flag."""
    signed = {"greeting": f"from-{mark}", "token_s": 0.01, **(script or {})}
    return box.fake_lane(signed, **SMALL | {"args": {"mark": mark}} | keys)


def mark_of(reply):
    return re.search(r"from-(\w+)", reply.body)[1]


def unaccepted(users, releases, mark_of=mark_of):
    """The replies from a lane that was in no accepted release yet. `releases` has each mark's first, if it passed."""
    return [r for r in users.replies if r.status == 200 and releases.get(mark_of(r)) not in r.accepted]


def assert_clean(users, releases):
    assert users.failed() == []
    assert unaccepted(users, releases) == []
    assert {mark_of(reply) for reply in users.replies} == set(releases)
