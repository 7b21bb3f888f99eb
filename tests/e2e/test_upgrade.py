"""What the released Seatrial stored opens whole in this one. Keep this passing in every later release."""

import json
import subprocess
from pathlib import Path

import pytest

from seatrial.scripts.check_evidence import check_evidence
from tests.e2e.test_real_engine import CHAT
from tests.support.targets import queue, write_target


@pytest.fixture
def old(released, box):
    """Run a command of the released Seatrial on the same box."""
    prefix = ["env", f"PYTHONPATH={released / 'lib'}", *box.command[:1]]
    where = subprocess.check_output([*prefix, "-c", "import seatrial; print(seatrial.__file__)"], text=True)
    assert Path(where).is_relative_to(released)

    def run(*argv):
        return json.loads(subprocess.check_output([*prefix, "-m", "seatrial", *map(str, argv), "--json"]))

    return run


def assert_upgrades(box, old, first_lanes, second_lanes):
    first = old("rollout", "--shape", box.shape(first_lanes, name="first"))["release"]
    shape = box.shape(second_lanes, name="second")
    second, before = old("rollout", "--shape", shape)["release"], old("status")

    assert box.run("status") == before
    assert before["verdict"] == "pass"
    pids = box.pids()
    assert box.run("rollout", "--shape", shape)["release"] == second
    assert box.pids() == pids
    assert box.run("rollback")["live"] == first
    assert "Paris" in box.ask()
    assert box.run("rollback", "--release", second)["live"] == second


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


def test_containers_with_mounts_and_local_models_are_not_restarted(compose_box, old):
    box = compose_box
    (box.folder / "template").write_text("text")
    lanes = {"chat": box.fake_lane(mounts=[{"source": "template", "target": "/t"}])}
    assert_upgrades(box, old, lanes, lanes | {"embed": box.fake_lane(task="embed")})


def test_every_built_in_shape_renders_to_the_same_release(box, old, released):
    program = """
import json
from seatrial.render import render_release
from seatrial.shapefile import known_shapes, load_shape
hashes = {}
for name, path in known_shapes(built_in=False).items():
    for arm in ("", *load_shape(path).shape.arms):
        for runtime in ("process", "compose") if "cpu-vllm" not in name else ("process",):
            release = render_release(load_shape(path, arm), runtime)
            hashes[f"{name} {arm} {runtime}"] = [release.hash, *(each.hash for each in release.services.values())]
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
