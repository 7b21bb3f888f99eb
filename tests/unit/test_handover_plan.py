"""Which way each lane goes to a new release, and what `plan` says of it."""

import pytest

from seatrial.base.errors import BadInput
from seatrial.box.budget_inputs import read_pools
from seatrial.client.access import read_routes
from seatrial.render.renderer import render_release
from seatrial.render.shapefile import load_shape
from tests.support.box import failed, steps
from tests.support.memory import memory_box
from tests.support.servers import free_port
from tests.support.users import SMALL


@pytest.fixture
def box(tmp_path):
    with memory_box(tmp_path) as in_memory:
        yield in_memory


def most_of_the_memory(box):
    pool = read_pools(render_release(load_shape(str(box.shape()))), [])[0]
    return {"memory": {"resident_gib": round(0.6 * (pool.total_gib - pool.host_used_gib), 1)}}


def changed(box, **keys):
    """Roll a lane out, and return it with a changed flag."""
    box.roll_out({"chat": box.fake_lane(**keys)})
    return {"chat": box.fake_lane(args={"batch-size": 256}, **keys)}


def planned(box, lanes, code=0, **keys):
    shape = box.shape(lanes, **keys)
    plan = box.run("plan", "--shape", shape, code=code)
    return (
        {change["service"]: change for change in plan["changes"]},
        plan,
        box.text("plan", "--shape", shape, code=code),
    )


def test_a_lane_that_fits_goes_beside_with_no_downtime(box):
    changes, plan, text = planned(box, changed(box, **SMALL))
    assert (changes["chat"]["strategy"], changes["gateway"]["action"]) == ("beside", "keep")
    assert plan["downtime"]["seconds"] == 0
    assert "Downtime: none." in text


@pytest.mark.parametrize(
    ("keys", "rollout", "why"),
    [
        (lambda box: {}, {}, "the memory that chat needs is unknown"),
        (most_of_the_memory, {}, "would be free beside the live lanes"),
        (lambda box: SMALL | {"port": free_port()}, {}, "it has a fixed port"),
        (lambda box: SMALL, {"strategy": "replace"}, 'rollout.strategy is "replace"'),
    ],
)
def test_a_lane_is_replaced_and_the_plan_says_why_and_for_how_long(box, keys, rollout, why):
    lanes = changed(box, **keys(box))
    changes, plan, text = planned(box, lanes, rollout=rollout)
    assert changes["chat"]["strategy"] == "replace"
    assert why in changes["chat"]["why_replaced"]
    assert plan["downtime"]["lanes"] == ["chat"]
    assert "for chat, by earlier runs. Requests wait in the gateway, for up to hold_s (60 s)" in text
    taken = steps(box.roll_out(lanes, rollout=rollout))
    assert taken.index("stop chat") < taken.index("boot chat")


def test_a_shape_that_insists_on_beside_is_refused_only_by_figures(box):
    insists = {"rollout": {"strategy": "beside"}}
    assert planned(box, changed(box), **insists)[0]["chat"]["strategy"] == "beside"
    lanes, pids = changed(box, **most_of_the_memory(box)), box.pids()
    assert 'set rollout.strategy to "auto"' in failed(box.roll_out(lanes, code=1, **insists))["budget"]
    assert box.pids() == pids


def test_the_downtime_counts_a_renamed_lane_and_the_larger_hold_s(box):
    box.roll_out({"old": box.fake_lane(aliases=["gpt"]), "gone": box.fake_lane()}, gateway={"hold_s": 1})
    lanes, holds = {"new": box.fake_lane(aliases=["gpt"])}, []
    _, plan, text = planned(box, lanes, gateway={"hold_s": 600})
    assert (plan["downtime"]["lanes"], "hold_s (600 s)" in text) == (["old"], True)
    box.services.after_start = lambda name: holds.append(read_routes().users.hold_s)
    box.roll_out(lanes, gateway={"hold_s": 600})
    assert holds == [600]


def test_routes_and_aliases_restart_nothing(box):
    box.roll_out({"chat": box.fake_lane()})
    pids, gateway = box.pids(), {"hold_s": 5, "read_timeout_s": 9, "cors_origins": ["https://a.example"]}
    box.roll_out({"chat": box.fake_lane(aliases=["gpt-4o"], max_active=2)}, gateway=gateway)
    assert box.pids() == pids


@pytest.mark.parametrize("name", ["qwen2.5", "qwen2.5-coder.v1"])
def test_a_dotted_name_without_quotes_gets_one_message_with_the_fix(box, name):
    path = box.shape({name: {"engine": "llamacpp", "model": "./fake.gguf", "context": 512}})
    assert list(load_shape(str(path)).shape.lanes) == [name]
    path.write_text(path.read_text().replace(f'"{name}"', name))
    with pytest.raises(BadInput) as raised:
        load_shape(str(path))
    assert str(raised.value).endswith(f'needs quotes: [lanes."{name}"]')
    assert "\n" not in str(raised.value)


@pytest.mark.parametrize(
    ("lanes", "keys", "message"),
    [
        ({"a": {"aliases": ["b"]}, "b": {}}, {}, "'b' already names lane 'b'"),
        ({"a": {"aliases": ["x"]}, "b": {"aliases": ["x"]}}, {}, "'x' already names lane 'a'"),
        ({"a": {}, "a.b": {}}, {}, "it starts with the name 'a' and a dot"),
        ({"a..b": {}}, {}, "single dots"),
        ({"a": {}}, {"gateway": {"cors_origins": ["example.com"]}}, "is not an origin"),
        ({"a": {}}, {"rollout": {"strategy": "besides"}}, "beside"),
    ],
)
def test_names_that_clash_and_wrong_settings_are_refused(box, lanes, keys, message):
    with pytest.raises(BadInput, match=message):
        load_shape(str(box.shape({name: box.fake_lane(**lane) for name, lane in lanes.items()}, **keys)))
