"""The soak's verdict on a request: what it must count, and what it must excuse."""

import json

import pytest

from bench.soak.traffic import Kill, MarkedReply, tally

LANE_KILLED, GATEWAY_KILLED = Kill("tuned", 10, 10.1), Kill("gateway", 10, 10.1, is_back_at=12)


def reply(began=1, ended=2, *, mark=1, status=200, is_cut=False, lane="tuned"):
    body = json.dumps({"content": f"from-{mark}", "usage": {"completion_tokens": 4}}) if status == 200 else "Error."
    return MarkedReply(lane, 4, began, ended, status, body=body[:25] if is_cut else body, live_marks={1, 2})


@pytest.mark.parametrize(
    ("request_", "kill", "counted_as"),
    [
        (reply(), LANE_KILLED, None),
        (reply(9, 11, is_cut=True), LANE_KILLED, "cut"),
        (reply(9, 11, status=0), GATEWAY_KILLED, "cut"),
        (reply(11, 11.1, status=0), GATEWAY_KILLED, "refused"),
        (reply(mark=3), LANE_KILLED, "unaccepted"),
        (reply(mark="no-one"), LANE_KILLED, "unaccepted"),
        (reply(9, 11, mark=3, is_cut=True), LANE_KILLED, "unaccepted"),
        (reply(8, 9, is_cut=True), LANE_KILLED, "failed"),
        (reply(9, 909, status=0), LANE_KILLED, "failed"),
        (reply(9, 11, status=401), LANE_KILLED, "failed"),
        (reply(11, 911, status=0), GATEWAY_KILLED, "failed"),
        (reply(10.5, 11, status=503), LANE_KILLED, "failed"),
        (reply(9, 11, is_cut=True, lane="writer"), LANE_KILLED, "failed"),
        (reply(11, 11.1, status=503), GATEWAY_KILLED, "failed"),
        (reply(13, 13.1, status=0), GATEWAY_KILLED, "failed"),
    ],
)
def test_only_a_kill_of_what_a_request_was_on_excuses_it_and_nothing_excuses_a_wrong_mark(request_, kill, counted_as):
    counts = vars(tally([request_], [kill]))
    assert [name for name, found in counts.items() if found and name != "count"] == ([counted_as] if counted_as else [])
