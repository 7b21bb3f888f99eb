"""What the released Seatrial stored opens whole in this one. Keep this passing in every later release."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import requests
import tomlkit

from seatrial.base import paths
from seatrial.box.live import read_box
from seatrial.history import load_records
from seatrial.scripts.check_evidence import check_evidence
from tests.e2e.test_real_engine import CHAT
from tests.support.box import compose_as_a_drill, steps
from tests.support.released import ROOT, lost_keys
from tests.support.research import FAST, commit, make_repository
from tests.support.servers import fake_engine
from tests.support.targets import queue, write_target
from tests.support.users import LYON, Users, mark_of, signing_lane, unaccepted


@pytest.fixture
def old(released, box):
    """Run a command of the released Seatrial on the same box."""
    box.watch = None  # it has no such key, so these shapes get a watcher
    prefix = ["env", f"PYTHONPATH={released / 'lib'}", *box.command[:1]]
    where = subprocess.check_output([*prefix, "-c", "import seatrial; print(seatrial.__file__)"], text=True)
    assert Path(where).is_relative_to(released)

    return lambda *argv: run_command(prefix, *argv)


def run_command(python, name, *flags):
    """Return the JSON of a task, or of a script if the name ends in .py."""
    module = [f"seatrial.scripts.{name.removesuffix('.py')}"] if name.endswith(".py") else ["seatrial", name]
    done = subprocess.run([*python, "-m", *module, *map(str, flags), "--json"], capture_output=True, text=True)
    result = json.loads(done.stdout)
    assert "error" not in result, done.stderr
    return result


def current(*argv):
    return run_command([sys.executable], *argv)


def with_record(result):
    """Put the run's record in place of its path."""
    return result | {"record": json.loads(Path(result["record"]).read_text())} if result.get("record") else result


@pytest.fixture
def both(old):
    """Run a command with the released Seatrial and then with this one, whose JSON and record must have every key."""

    def run(*argv):
        before, after = with_record(old(*argv)), with_record(current(*argv))
        assert list(lost_keys(before, after)) == [], argv
        return before, after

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


def test_the_commands_of_a_box_keep_their_json_keys(box, old, both):
    arms = {name: {"lane": "chat", "env": {"ARM": name}} for name in "ab"}
    settings = {"gen_tokens": 24, "concurrency": 1, "depth_tokens": 300, "deciding": ["output_tps"]}
    shape = box.shape({"chat": box.fake_lane({"token_s": 0.008})}, arms=arms, ab=settings)
    commands = [[name, "--shape", shape] for name in ("doctor", "plan_budget.py", "fetch_shape.py", "rollout", "plan")]
    commands += [["status"], ["logs"], ["accept"], ["unit"], ["follow"], ["ab", "--arms", "a,b", "--rounds", 3]]
    commands += [["render_compose.py", "--shape", "orin-associate"], ["check_evidence.py"], ["report"], ["down"]]
    before = {argv[0]: with_record(old(*argv)) for argv in commands}
    after = {argv[0]: with_record(current(*argv)) for argv in commands}
    assert list(lost_keys(before, after)) == []
    judged = both("ab_judge.py", before["ab"]["samples"], "--arms", "a,b", "--deciding", "output_tps")
    assert judged[0]["decision"] == judged[1]["decision"]


def test_the_probes_keep_their_json_keys_and_read_the_released_history(box, both):
    with fake_engine(token_s=0.008) as engine:
        flags = ["--url", engine.url, "--no-wait"]
        both("load_bench.py", *flags, "--requests", 2, "--prompt-tokens", 90, "--gen-tokens", 16)
        both("needle_probe.py", *flags, "--tokens", 400, "--gen-tokens", 16)
        both("agentic_probe.py", *flags, "--sessions", 1)
    history = load_records(box.evidence / "history.jsonl")
    assert len(history) == 6
    for before, after in zip(history[::2], history[1::2], strict=True):  # a trend joins rows by these two
        assert after["config_hash"] == before["config_hash"]
        assert after["cells"][0]["workload"] == before["cells"][0]["workload"]
        assert list(lost_keys(before, after)) == []
    both("ncu_sweep.py", "--import", ROOT / "tests/data/ncu-raw.csv")
    both("accuracy_bench.py", "--import", ROOT / "tests/data/tool-eval.sqlite")


def test_a_released_fleet_is_taken_over_as_it_runs(box, old, both, runpod):
    env = {"SEATRIAL_HOME": str(paths.home())}
    runpod.declare()
    target = tomlkit.parse(Path("mission.target.toml").read_text()).unwrap()
    target["fleet"]["hosts"] = {"here": {"shape": str(box.shape()), "env": env}}
    write_target(**target)
    both("fleet.plan")
    applied = old("fleet.apply")
    pods, lane = runpod.ours(), box.pids()["chat"]
    both("fleet.status")
    assert box.run("fleet.apply")["verdict"] == "pass"
    assert (runpod.ours(), box.pids()["chat"]) == (pods, lane)
    box.shape({"chat": box.fake_lane(context=512)})
    assert list(lost_keys(applied, box.run("fleet.apply"))) == []
    both("fleet.expire")
    write_target(fleet={"runpod": target["fleet"]["runpod"] | {"count": 0}})
    box.run("fleet.apply", "--yes")
    assert (runpod.ours(), read_box().observed) == ([], [])


@pytest.mark.parametrize("is_driver_released", [False, True])
def test_a_driver_reads_a_host_of_the_other_version(box, old, released, is_driver_released):
    shape, driver, host = box.shape(), *([old, box.run] if is_driver_released else [box.run, old])
    live = host("rollout", "--shape", shape)["release"]
    library = (ROOT if is_driver_released else released) / "lib"
    write_target(fleet={"hosts": {"here": {"shape": str(shape), "env": {"PYTHONPATH": str(library)}}}})
    planned = driver("fleet.plan")["hosts"]["here"]
    assert (planned["action"], planned["facts"]["release"]) == ("change", live)
    assert any(reason.startswith("install Seatrial") for reason in planned["reasons"])


def test_released_scales_are_served_by_the_same_lane(box, old, released, monkeypatch):
    monkeypatch.setenv("SEATRIAL_CACHE", str(box.folder / "cache"))
    program = """
import pathlib, sys
from tests.support.checkpoints import checkpoint, scales_for
folder = pathlib.Path(sys.argv[1])
(folder / "kv_scales.json").write_text(scales_for(checkpoint(folder / "model")).model_dump_json())
"""
    subprocess.run(["env", "PYTHONPATH=lib", sys.executable, "-c", program, box.folder], cwd=released, check=True)
    lane = box.fake_lane(engine="vllm", model="./model", kv_scales="./kv_scales.json", memory_fraction=0.01)
    assert_upgrades(box, old, {"chat": lane | {"context": 512}}, {"chat": lane})


def test_a_released_corpus_grows_and_keeps_its_rows_where_they_were(old):
    corpus = ROOT / "examples/ships-log.jsonl"
    before = old("export_leg_corpus.py", corpus, "--out", "data")
    rows = {path: path.read_bytes() for path in Path("data").glob("*.jsonl")}
    after = current("export_leg_corpus.py", corpus, "--out", "data", "--grow")
    assert list(lost_keys(before, after)) == []
    assert (len(rows), after["exported"], after["data"]) == (2, 0, before["data"])
    assert {path: path.read_bytes() for path in rows} == rows


def test_a_released_research_run_goes_on(box, old, both, tmp_path, monkeypatch):
    make_repository(tmp_path, monkeypatch)
    baseline = old("research.init", "--tag", "mine", "--board", "cpu")
    before, after = both("research.status")
    assert_within(before["rows"][0], after["rows"][0])
    commit(FAST)
    scored = current("research.evaluate")
    assert list(lost_keys(baseline, scored)) == []
    assert len(box.run("research.export")["rows"]) == 2
