"""What the released Seatrial stored opens whole in this one. Keep this passing in every later release."""

import json
import subprocess
from pathlib import Path

import pytest
import requests

from seatrial.scripts.check_evidence import check_evidence
from tests.e2e.test_real_engine import CHAT
from tests.support.box import compose_as_a_drill, steps
from tests.support.targets import queue, write_target
from tests.support.users import LYON, Users, mark_of, signing_lane, unaccepted


@pytest.fixture
def old(released, box):
    """Run a command of the released Seatrial on the same box."""
    box.watch = None  # it has no such key, so these shapes get a watcher
    prefix = ["env", f"PYTHONPATH={released / 'lib'}", *box.command[:1]]
    where = subprocess.check_output([*prefix, "-c", "import seatrial; print(seatrial.__file__)"], text=True)
    assert Path(where).is_relative_to(released)

    def run(*argv):
        return json.loads(subprocess.check_output([*prefix, "-m", "seatrial", *map(str, argv), "--json"]))

    return run


def assert_within(before, after):
    """All that the released command said is still said."""
    if isinstance(before, dict):
        for key, value in before.items():
            assert_within(value, after[key])
    else:
        assert after == before


def assert_upgrades(box, old, first_lanes, second_lanes):
    first = old("rollout", "--shape", box.shape(first_lanes, name="first"))["release"]
    shape = box.shape(second_lanes, name="second")
    second, before = old("rollout", "--shape", shape)["release"], old("status")

    assert_within(before, box.run("status"))
    assert before["verdict"] == "pass"
    pids = box.pids()
    box.run("rollout", "--shape", shape)
    assert [name for name, pid in box.pids().items() if pid != pids[name]] == ["gateway"]
    assert requests.get(f"{box.url}/ready").status_code == 200
    box.run("plan", "--shape", shape, "--check")
    assert box.run("rollback", "--release", first)["live"] == first
    assert "Paris" in box.ask()
    assert box.run("rollback", "--release", second)["live"] == second


@compose_as_a_drill
def test_a_first_rollout_after_the_upgrade_already_keeps_users_from_its_candidate(either_box, old):
    """The released gateway cannot hold a request, so it goes first. Its restart is all that users notice."""
    box = either_box
    live = old("rollout", "--shape", box.shape({"chat": signing_lane(box, "a")}))["release"]
    pid = box.pids()["chat"]
    with Users(box.url, long_tokens=30) as users:
        shape = box.shape({"chat": signing_lane(box, "bad", LYON)}, rollout={"drain_s": 1})
        taken = steps(box.run("rollout", "--shape", shape, code=1))
        assert mark_of(users.settle()) == "a"
    assert taken.index("boot gateway") < taken.index("boot chat")
    assert unaccepted(users, {"a": live}) == []
    assert (box.pids()["chat"], box.run("status")["release"]) == (pid, live)


@pytest.mark.usefixtures("real_model")
def test_a_home_its_evidence_and_a_wave_open_after_an_upgrade(box, old):
    write_target(
        queue={"q": queue("out(loss=float(a[0]))", "{x}", grid={"x": [3, 1, 2]})},
        acceptance={"enough": {"min_runs": 3, "coverage": {"x": 1}}},
    )
    waved = old("wave")
    chat = CHAT | {"accept": {"needle_tokens": []}}
    assert_upgrades(box, old, {"chat": chat | {"context": 512}}, {"chat": chat})

    checked = box.run("wave", "--check")
    assert checked == waved | {"transcript": None}
    assert (checked["done"], checked["best"]["params"]) == (3, {"x": 1})
    audit, report = check_evidence(), box.run("report")
    assert (audit.problems, audit.records) == (report["problems"], report["runs"]) == ([], 6)


@pytest.mark.drill
def test_containers_with_mounts_and_local_models_are_not_restarted(compose_box, old):
    box = compose_box
    (box.folder / "template").write_text("text")
    lanes = {"chat": box.fake_lane(mounts=[{"source": "template", "target": "/t"}])}
    assert_upgrades(box, old, lanes, lanes | {"embed": box.fake_lane(task="embed")})


def test_every_built_in_shape_renders_to_the_same_lanes(box, old, released):
    program = """
import json
from seatrial.render import render_release
from seatrial.shapefile import known_shapes, load_shape
hashes = {}
for name, path in known_shapes(built_in=False).items():
    for arm in ("", *load_shape(path).shape.arms):
        for runtime in ("process", "compose") if "cpu-vllm" not in name else ("process",):
            release = render_release(load_shape(path, arm), runtime)
            hashes[f"{name} {arm} {runtime}"] = [release.shape_hash, *(release.services[n].hash for n in release.lanes)]
print(json.dumps(hashes))
"""
    before, after = (
        json.loads(subprocess.check_output(["env", *path, box.command[0], "-c", program], cwd=released))
        for path in ([f"PYTHONPATH={released / 'lib'}"], [])
    )
    assert len(before) > 10
    assert after == before


def test_the_released_evidence_is_read_whole(box, released, monkeypatch):
    monkeypatch.setenv("SEATRIAL_EVIDENCE", str(released / "evidence"))
    audit = check_evidence(require=["cpu-small"])
    assert (audit.problems, audit.records) == ([], len(list((released / "evidence").glob("2*.json"))))
    assert box.run("report", "--check")["stale"] == []
