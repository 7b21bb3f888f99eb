"""Steady traffic, and the verdict on each of its requests."""

import math
import threading
import time
from contextlib import contextmanager
from dataclasses import dataclass, field

import requests

from bench.soak.lanes import LANES, mark_of_reply, marks_of_release
from seatrial.box.state import load_state
from seatrial.render.store import load_release
from tests.support.users import HELLO, Reply

PAUSE_S = 0.5
SHORT_TOKENS, STREAM_TOKENS = 4, 24
NOTICE_S = 5  # a request that a kill has cut must end this soon


@dataclass
class Kill:
    victim: str  # a lane, or the gateway
    began: float
    ended: float = math.inf  # when it was dead
    is_back_at: float = math.inf  # of the gateway


@dataclass
class MarkedReply(Reply):
    live_marks: set = field(default_factory=set)  # its lane's, in each release that was live before its first byte

    def __str__(self):
        return f"{self.lane}, {self.began:.1f} to {self.ended:.1f} s: {self.status} {self.body[-200:]!r}"


@dataclass
class Tally:
    count: int = 0
    cut: int = 0
    refused: int = 0
    failed: list = field(default_factory=list)
    unaccepted: list = field(default_factory=list)


def tally(replies, kills):
    result = Tally(len(replies))
    for reply in replies:
        mark = mark_of_reply(reply)
        if mark not in reply.live_marks and (mark is not None or reply.is_whole):
            result.unaccepted.append(f"mark {mark}, and not {reply.live_marks}. {reply}")
        elif reply.is_whole:
            continue
        elif any(was_in_flight(reply, kill) for kill in kills):
            result.cut += 1
        elif any(found_no_gateway(reply, kill) for kill in kills):
            result.refused += 1
        else:
            result.failed.append(str(reply))
    return result


def was_in_flight(reply, kill):
    is_cut = reply.status in (0, 200, 502, 503) and kill.began < reply.ended < kill.ended + NOTICE_S
    return kill.victim in (reply.lane, "gateway") and reply.began < kill.ended and is_cut


def found_no_gateway(reply, kill):
    is_refused = reply.status == 0 and reply.ended - reply.began < NOTICE_S
    return kill.victim == "gateway" and is_refused and kill.began < reply.began < kill.is_back_at


class Traffic:
    """On each lane, one client of short replies on a kept connection, and one of streams on new connections."""

    def __init__(self, url, key):
        self.url, self.key, self.replies, self.faults = url, key, [], []
        self.history = []  # the marks of each release that has been live, in order
        self._live, self._noting = None, threading.Lock()

    def note_live(self):
        """Return the place of the live release in the history."""
        with self._noting:
            if (live := load_state().live) != self._live:
                self._live = live
                self.history.append(marks_of_release(load_release(live)))
            return len(self.history) - 1

    @contextmanager
    def flowing(self):
        """Send until the block ends. By then each client must have had a whole reply."""
        ended, earlier = threading.Event(), len(self.replies)
        kinds = [(lane, streams, ended) for lane in LANES for streams in (False, True)]
        clients = [threading.Thread(target=self._use, args=kind, daemon=True) for kind in kinds]
        for client in clients:
            client.start()
        try:
            yield
        finally:
            ended.set()
        for client in clients:
            client.join()
        served = {(reply.lane, reply.tokens) for reply in self.replies[earlier:] if reply.is_whole}
        if len(served) < len(clients):
            self.faults.append(f"in one phase, only these clients had a whole reply: {sorted(served)}")

    def _use(self, lane, streams, ended):
        with requests.Session() as kept:
            while not ended.wait(PAUSE_S):
                try:
                    self.replies.append(self._ask(requests if streams else kept, lane, streams))
                except Exception as error:  # such as a state that cannot be read
                    self.faults.append(f"a client of {lane}: {error!r}")

    def _ask(self, client, lane, streams):
        first, reply = self.note_live(), MarkedReply(lane, STREAM_TOKENS if streams else SHORT_TOKENS)
        body = HELLO | {"model": lane, "max_tokens": reply.tokens, "ignore_eos": True, "stream": streams}
        body |= {"stream_options": {"include_usage": True}} if streams else {}
        url, headers = f"{self.url}/v1/chat/completions", {"Authorization": f"Bearer {self.key}"}
        try:
            with client.post(url, json=body, headers=headers, stream=True, timeout=900) as response:
                reply.status = response.status_code
                reply.live_marks = {marks[lane] for marks in self.history[first : self.note_live() + 1]}
                for chunk in response.iter_content(None):  # so that a stream which is cut keeps its mark
                    reply.body += chunk.decode(errors="replace")
        except requests.RequestException as error:
            reply.body += f"{type(error).__name__}: {error}."
        reply.ended = time.monotonic()
        return reply
