"""Which of a lane's replicas gets a request: the one that has its conversation in its cache, or the least busy."""

import itertools
from collections import OrderedDict
from collections.abc import Callable, Sequence

from .conversation import Conversation
from .routes import LaneRoute

MAX_MARKS = 20_000  # about 4 MiB
# A replica is much busier with more than this many times the requests of the least busy, and this many more.
BUSIER_TIMES, BUSIER_BY = 1.5, 2


class Balancer:
    def __init__(self) -> None:
        self._last_saw = OrderedDict[int, str]()  # by the mark of a lane's conversation: a replica. The oldest first
        self._last_given: dict[str, int] = {}  # by replica: the turn at which it last got a new conversation
        self._turns = itertools.count(1)

    def choose(self, replicas: Sequence[LaneRoute], talk: Conversation, load: Callable[[LaneRoute], int]) -> LaneRoute:
        lane, by_name = replicas[0].lane, {replica.name: replica for replica in replicas}
        least = min(replicas, key=lambda replica: (load(replica), self._last_given.get(replica.name, 0)))
        known = (self._last_saw.get(hash((lane, prefix))) for prefix in talk.prefixes)
        chosen = by_name.get(next(filter(None, known), ""))
        if chosen is None or load(chosen) > BUSIER_TIMES * load(least) + BUSIER_BY:
            chosen, self._last_given[least.name] = least, next(self._turns)
        # Only whole requests leave a mark, or a shared system prompt or greeting would draw every chat to one replica.
        if talk.prefixes:
            self._last_saw[mark := hash((lane, talk.prefixes[0]))] = chosen.name
            self._last_saw.move_to_end(mark)
        while len(self._last_saw) > MAX_MARKS:
            self._last_saw.popitem(last=False)
        return chosen
