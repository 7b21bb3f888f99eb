import json
import sys

import pytest

from seatrial.base import paths
from seatrial.box import events, notify, sensors
from seatrial.box.events import read_events, recent_events
from seatrial.box.notify import Announcer
from seatrial.render.renderer import render_release
from seatrial.render.shapefile import load_shape
from seatrial.watch import pressure
from tests.support.servers import wait_until
from tests.support.watching import happened

APPEND = [sys.executable, "-c", "import sys; open('told', 'a').write(sys.stdin.read())"]


@pytest.fixture
def announcing(box):
    def start(**keys):
        paths.home().mkdir(exist_ok=True)
        announcer, release = Announcer(), render_release(load_shape(box.shape(**keys)))
        announcer.follow(release)
        return announcer, release

    return start


def test_the_log_is_bounded_and_survives_a_torn_line_and_the_last_warning_stays_in_view(announcing, monkeypatch):
    monkeypatch.setattr(events, "MAX_FILE_BYTES", 5000)
    announcer, _ = announcing()
    for number in range(200):
        (announcer.warn if number == 185 else announcer.info)("woke", "a", f"number {number}")
    with paths.events_file().open("a") as log:
        log.write('{"id": 201, "ti')
    announcer.info("slept", "a", "last")
    assert sum(file.stat().st_size for file in paths.home().glob("events*.jsonl")) < 11_000
    assert [event.message for event in recent_events(3)] == ["number 185", "number 199", "last"]
    ids = [event.id for event in read_events(1000)]
    assert ids == list(range(ids[0], 202))


def test_an_event_holds_no_secret(announcing, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "a-secret-value")
    announcing()[0].warn("failed", "a", "401 for a-secret-value\x1b[31m")
    assert read_events(1)[0].message == "401 for [secret]"


@pytest.mark.parametrize("command", [["sleep", "60"], ["false"], ["./missing.sh"]])
def test_a_notify_command_that_hangs_or_fails_is_reported_once_and_stops_nothing(announcing, monkeypatch, command):
    monkeypatch.setattr(notify, "NOTIFY_TIMEOUT_S", 0.1)
    announcer, _ = announcing(watch={"notify": command})
    for name in "abc":
        announcer.info("woke", name, "awake")
    wait_until(lambda: paths.events_file().with_suffix(".sent").read_text() == "4")
    assert (len(happened("woke")), len(happened("notify_failed"))) == (3, 1)


def test_what_a_killed_watcher_had_not_sent_is_sent_by_the_next(announcing, box):
    paths.home().mkdir()
    Announcer().warn("died", "a", "it never got as far as its release; $(touch pwned)")
    announcing(watch={"notify": APPEND})[0].info("restarted", "a", "back")
    wait_until(lambda: paths.events_file().with_suffix(".sent").read_text() == "2")
    assert [json.loads(line)["kind"] for line in (box.folder / "told").read_text().splitlines()] == [
        "died",
        "restarted",
    ]


def test_a_temperature_that_hovers_at_its_limit_makes_one_warning(announcing, monkeypatch):
    announcer, release = announcing(limits={"max_temp_c": 90})
    readings, watching = iter([80, 91, 89, 92, None, 70]), pressure.Pressure(announcer)
    monkeypatch.setattr(sensors, "read_once", lambda board: sensors.Reading(next(readings)))
    monkeypatch.setattr(pressure, "TEMPERATURE_EVERY_S", 0)
    assert [watching.check(release) for _ in range(5)] == [None, "the box is too hot", None, "the box is too hot", None]
    monkeypatch.setattr(pressure, "CALM_S", 0)
    watching.check(release)
    assert [event.kind for event in read_events(9)] == ["temperature_limit", "temperature_ok"]
