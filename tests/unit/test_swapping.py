"""Which lanes on demand share memory, and a simulated box on which they swap."""

import copy
import functools
import random
from dataclasses import replace

import pytest

from seatrial.box.budget import Demand, MemoryPool
from seatrial.box.sharing import Sharing
from seatrial.engines.common import CacheSettings
from seatrial.gateway.traffic import LaneTraffic
from seatrial.spec.shape import Memory
from seatrial.watch.swapping import LaneUse, Swap, next_swap
from tests.support.box import failed, steps
from tests.support.memory import memory_box
from tests.support.watching import room_for


def demand(name, gib, **fields):
    return Demand(name, "llamacpp", 1024, CacheSettings(contexts=1), Memory(resident_gib=gib), **fields)


def sharing(total_gib, always_on=0, **sizes):
    return Sharing(
        [demand("on", always_on)], {n: demand(n, gib) for n, gib in sizes.items()}, [MemoryPool(total_gib, 1)]
    )


def wanted(name, wanted_s=1):
    return LaneUse(name, LaneTraffic("asleep", waiting=1, wanted_s=wanted_s), boot_s=1)


def idle(name, idle_s):
    return LaneUse(name, LaneTraffic("serving"), boot_s=1, awake_s=1000, idle_s=idle_s)


def fresh(name, idle_s):
    return replace(idle(name, idle_s), awake_s=1)


def busy(name, awake_s=1000, oldest_s=1):
    return LaneUse(name, LaneTraffic("serving", active=1, oldest_s=oldest_s), boot_s=1, awake_s=awake_s)


def test_the_sets_that_fit_count_the_lanes_that_are_always_on_and_the_host():
    assert sharing(13, 2, a=7, b=4, c=3, d=10).awake_together() == [["a", "c"], ["b", "c"], ["d"]]
    assert sharing(13, 2, a=7, b=4, c=3).turns(first=["b"]) == [["b", "c"], ["a"]]
    assert len(sharing(13, **{f"lane{number}": 5 for number in range(64)}).awake_together()) == 32


def test_a_lane_of_unknown_size_is_awake_alone_and_lanes_on_other_gpus_do_not_count():
    assert sharing(100, a=1, b=None, c=1).awake_together() == [["a", "c"], ["b"]]
    lanes = {"a": demand("a", 7), "b": demand("b", 7), "c": demand("c", 7, gpus=(1,))}
    assert Sharing([], lanes, [MemoryPool(10, 0)] * 2).awake_together() == [["a", "c"], ["b", "c"]]


def test_a_vllm_lane_needs_its_whole_fraction_free_and_a_lane_that_has_grown_counts_as_it_is():
    room = sharing(11, a=3, b=2)
    assert room.admits("b", ["a"])
    assert not room.with_measured({"a": 8.5}).admits("b", ["a"])
    fraction = replace(demand("b", 2), engine="vllm", cache=CacheSettings(fraction=0.7))
    assert not replace(room, on_demand={**room.on_demand, "b": fraction}).admits("b", ["a"])


@pytest.mark.parametrize(
    ("lanes", "expected"),
    [
        pytest.param([idle("a", 9), wanted("c")], Swap([], "c"), id="there is room"),
        pytest.param([idle("a", 5), idle("b", 9), wanted("c")], Swap(["b"], "c"), id="least recently used"),
        pytest.param([idle("tiny", 99), idle("a", 5), idle("b", 1), wanted("c")], Swap(["a"], "c"), id="fewest"),
        pytest.param([idle("a", 5), idle("b", 9), wanted("large")], Swap(["b", "a"], "large"), id="two must go"),
        pytest.param([busy("a"), idle("b", 1), wanted("c")], Swap(["b"], "c"), id="idle before busy"),
        pytest.param([busy("a", 1), busy("b", 1), wanted("c")], Swap(), id="their turns are not over"),
        pytest.param([busy("a", 1), busy("b"), wanted("c")], Swap(["b"], "c"), id="one turn is over"),
        pytest.param([busy("a", oldest_s=900), wanted("large")], Swap(), id="a long prefill holds nobody up"),
        pytest.param([busy("a", oldest_s=50), wanted("large", 90)], Swap(), id="nor does one that began later"),
        pytest.param([busy("a", oldest_s=50), wanted("large", 400)], Swap(["a"], "large"), id="but not for ever"),
        pytest.param([fresh("a", 0.5), wanted("large", 0.3)], Swap(["a"], "large"), id="a user changes models"),
        pytest.param([fresh("a", 0.5), wanted("large", 2)], Swap(), id="a client pauses, and both are in demand"),
        pytest.param([wanted("a", 1), wanted("large", 2)], Swap([], "large"), id="in order of arrival"),
        pytest.param([busy("a", 1), wanted("large", 2), wanted("tiny")], Swap([], "tiny"), id="it harms no one"),
        pytest.param([busy("a", 1), wanted("large", 2), wanted("b")], Swap(), id="it would starve the first"),
        pytest.param([idle("a", 9), wanted("huge")], Swap(no_room_for="huge"), id="nothing makes room"),
    ],
)
def test_what_wakes_next_and_what_sleeps_for_it(lanes, expected):
    assert next_swap(lanes, sharing(11, tiny=0.5, a=4, b=4, c=4, large=9, huge=11), hold_s=60) == expected


def simulate(names, room, boot_s, hold_s, think_s, seconds=3600, tick_s=0.25):
    """Two clients for each lane, which retry a 503 after ten seconds. Return the replies, the 503s and the boots."""
    rng, sizes = random.Random(0), sharing(1 + room * 4, **dict.fromkeys(names, 4))
    admits = functools.cache(sizes.admits)  # the sizes never change, and the budget would take most of the time
    fits = copy.copy(sizes)
    vars(fits)["admits"] = lambda name, awake: admits(name, tuple(awake))
    clients = [{"lane": name, "sends": 0, "since": None, "ends": None} for name in names * 2]
    woke, used, asked, held, booting = {}, {}, {}, [], None
    replies, refused, boots = dict.fromkeys(names, 0), 0, 0
    for now in (number * tick_s for number in range(int(seconds / tick_s))):
        if booting and now >= booting[1]:
            woke[booting[0]] = used[booting[0]] = now
            booting = None
        for client in clients:
            lane = client["lane"]
            if client["ends"] is not None:
                used[lane] = now
                if now >= client["ends"]:
                    replies[lane] += 1
                    client.update(sends=now + think_s, since=None, ends=None)
            elif now >= client["sends"]:
                client["since"] = now if client["since"] is None else client["since"]
                if lane in woke and lane not in held:
                    client["ends"] = now + rng.uniform(0.5, 4)
                    asked.pop(lane, None)
                elif asked.setdefault(lane, now) is not None and now - client["since"] > hold_s:
                    refused += 1
                    client.update(sends=now + 10, since=None)
        if booting:
            continue
        active = {name: sum(c["lane"] == name and c["ends"] is not None for c in clients) for name in names}
        traffic = {n: LaneTraffic(active=active[n], wanted_s=now - asked[n] if n in asked else None) for n in names}
        uses = [
            LaneUse(n, traffic[n], boot_s, now - woke[n] if n in woke else None, now - used.get(n, 0), n in held)
            for n in names
        ]
        swap = next_swap(uses, fits, hold_s)
        held = swap.sleep
        if swap.wake and not any(active[name] for name in held):
            woke = {name: at for name, at in woke.items() if name not in held}
            held, booting, boots = [], (swap.wake, now + boot_s), boots + 1
            assert len(woke) < room
    return replies, refused, boots


@pytest.mark.parametrize("think_s", [0, 1, 4])
@pytest.mark.parametrize(
    ("names", "room", "boot_s", "hold_s"), [("ab", 1, 10, 60), ("abc", 2, 10, 60), ("abc", 1, 5, 60)]
)
def test_lanes_that_are_all_in_demand_take_fair_turns_and_nobody_is_refused(names, room, boot_s, hold_s, think_s):
    replies, refused, boots = simulate(list(names), room, boot_s, hold_s, think_s, seconds=1200)
    assert refused == 0
    assert min(replies.values()) > 0.8 * max(replies.values())
    assert boots * boot_s < 0.35 * 1200 * room


def test_lanes_whose_boot_outlasts_the_hold_still_each_get_long_turns():
    replies, _, boots = simulate(["a", "b"], 1, boot_s=360, hold_s=60, think_s=0, seconds=5760, tick_s=1)
    assert min(replies.values()) > 0.8 * max(replies.values()) > 0
    assert boots * 360 < 0.35 * 5760


@pytest.fixture
def box(tmp_path, monkeypatch):
    monkeypatch.setattr("seatrial.rollout.session.start_watcher", lambda release: None)
    with memory_box(tmp_path) as in_memory:
        in_memory.watch = None
        yield in_memory


def running(box):
    return sorted(seen.name for seen in box.services.instances())


def test_a_lane_that_fails_in_the_last_turn_rejects_the_release_and_one_that_was_awake_stays(box):
    lanes = {name: box.fake_lane(**room_for(2)) for name in "abc"} | {"on": box.fake_lane()}
    first = box.roll_out(lanes)
    assert [step for step in steps(first) if step.startswith(("boot", "stop", "accept"))] == [
        *("boot on", "boot a", "boot b", "boot gateway", "accept", "stop b", "stop a", "boot c", "accept c")
    ]
    result = box.roll_out(lanes | {"b": box.fake_lane({"answer": "Lyon"}, **room_for(2))}, code=1)
    assert (list(failed(result)), result["live"]) == (["b.known_answer.1"], first["release"])
    assert "Asleep, and so not asked: a, b" in result["outcome"]
    assert box.run("status")["verdict"] == "pass"


def test_a_lane_that_is_always_on_and_dies_between_two_turns_fails_the_rollout(box):
    lanes = {name: box.fake_lane(**room_for(1)) for name in "ab"} | {"on": box.fake_lane()}
    stop = box.services.stop
    box.services.stop = lambda name, slot=None: [stop(lane) for lane in (name, *(["on"] if name == "a" else []))]
    assert list(failed(box.roll_out(lanes, code=1))) == ["on.stayed_up"]


def test_a_lane_on_demand_that_cannot_fit_even_alone_is_refused_by_name(box):
    lanes = {"a": box.fake_lane(**room_for(2)), "b": box.fake_lane(on_demand=True, memory={"resident_gib": 10**6})}
    assert failed(box.roll_out(lanes, code=1))["budget"].startswith("with b awake, ")
    assert running(box) == []


def test_a_restart_that_fails_beside_leaves_the_old_instance_and_one_in_its_place_says_so(box):
    lane = box.fake_lane({"die_if": str(box.folder / "broken")}, memory={"resident_gib": 0.01})
    box.roll_out({"chat": lane})
    (box.folder / "broken").touch()
    pids = box.pids()
    assert "the old one goes on serving" in box.run("restart", "--lane", "chat", code=1)["outcome"]
    assert box.pids() == pids
    box.services.stop("chat")
    assert "chat did not come back" in box.run("restart", "--lane", "chat", code=4)["outcome"]
    assert running(box) == ["gateway"]
    assert "Did you mean 'chat'?" in box.run("restart", "--lane", "cat", code=2)["error"]


def test_restarting_a_sleeping_lane_wakes_it_in_anothers_place(box):
    box.roll_out({name: box.fake_lane(**room_for(1)) for name in "ab"})
    assert box.run("restart", "--lane", "a")["verdict"] == "pass"
    assert (running(box), box.status()["lanes"]["b"]["state"]) == (["a", "gateway"], "asleep")


@pytest.mark.parametrize(
    ("lane", "keys", "problem"),
    [
        ({"idle_s": 5}, {}, "lanes.chat.idle_s: only a lane on demand sleeps"),
        ({"on_demand": True}, {"watch": {"enabled": False}}, "lanes.chat.on_demand: the watcher wakes such a lane"),
        ({}, {"watch": {"notify": "./notify.sh"}}, "watch.notify"),
    ],
)
def test_keys_that_cannot_work_are_refused(box, lane, keys, problem):
    assert problem in box.roll_out({"chat": box.fake_lane(**lane)}, **keys, code=2)["error"]
