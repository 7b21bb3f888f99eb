"""Whatever goes wrong, the box ends on a release that serves. These cases run on the in-memory runtime."""

import contextlib
import importlib
import json
import re
import socket
from pathlib import Path
from unittest.mock import patch

import pytest
import tomlkit

from seatrial.base import paths
from seatrial.box.differences import service_differences
from seatrial.box.live import read_box
from seatrial.box.lock import locked
from seatrial.box.state import load_state
from seatrial.evidence.reader import read_records
from seatrial.render.renderer import render_release
from seatrial.render.shapefile import load_shape
from seatrial.rollout.request import RolloutRequest
from seatrial.rollout.steps import RolloutSteps
from seatrial.scripts import boot_release, run_rollout
from tests.support.box import assert_restored, failed, steps
from tests.support.memory import memory_box
from tests.support.servers import free_port
from tests.support.targets import write_target


@pytest.fixture
def box(tmp_path):
    with memory_box(tmp_path) as in_memory:
        yield in_memory


def test_a_lane_gets_one_recorded_retry_unless_it_was_refused(box):
    result = box.roll_out({"chat": box.fake_lane({"die_once": str(box.folder / "tried")})})
    assert (
        "a first boot that fails"
        in json.loads(Path(result["record"]).read_text())["services"]["chat"]["first_boot_failed"]
    )
    refused = box.fake_lane({"die_in_boot": "error: invalid argument: --x"})
    assert "retry chat" not in steps(box.roll_out({"chat": refused}, code=1))


def test_rollback_uses_the_releases_own_copy_of_a_mounted_file(box):
    template = box.folder / "template"
    lanes = {"chat": box.fake_lane(mounts=[{"source": "template", "target": "/t"}], args={"chat-template-file": "/t"})}
    template.write_text("first")
    first = box.roll_out(lanes)["release"]
    template.write_text("second")
    second = box.roll_out(lanes)["release"]
    template.unlink()
    assert box.run("status")["earlier"] == {first: "scratch"}
    argv = json.loads(Path(box.run("rollback")["record"]).read_text())["services"]["chat"]["argv"]
    assert Path(argv[-1].replace("$SEATRIAL_HOME", str(paths.home()))).read_text() == "first"
    assert box.run("rollback", "--release", second[:6])["live"] == second


def test_what_cannot_fit_fetch_or_listen_stops_nothing(box, monkeypatch):
    box.roll_out()
    before = box.pids()
    too_large = box.roll_out({"chat": box.fake_lane(context=256, memory={"resident_gib": 10**6})}, code=1)
    assert (list(failed(too_large)), steps(too_large)) == (["budget"], [])

    monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{free_port()}")
    with patch("time.sleep"):  # the hub's library pauses for 23 s between its tries
        absent = box.roll_out({"chat": box.fake_lane(model="org/absent")}, code=3)
    assert "Cannot fetch org/absent" in failed(absent)["fetch"]

    with socket.create_server(("127.0.0.1", 0)) as stranger:
        port = stranger.getsockname()[1]
        for keys in ({"lanes": {"chat": box.fake_lane(port=port)}}, {"gateway": {"port": port}}):
            assert f"port {port} is taken" in failed(box.roll_out(code=1, **keys))["preflight"]
    assert box.pids() == before


def test_a_broken_limit_fails_and_a_waiver_is_recorded(box):
    lanes, limits = {"chat": box.fake_lane({"answer": "Lyon"})}, {"min_available_mib": 10**9}
    waive = ["--waive", "budget", "--waive", "chat.known_answer", "--reason", "a drill"]
    assert set(failed(box.roll_out(lanes, *waive, limits=limits, code=1))) == {
        "budget",
        "chat.known_answer.1",
        "limits.memory",
    }
    old = box.roll_out(lanes, *waive, "--waive", "limits", "--approver", "ops", limits=limits)
    assert "WAIVED     budget, approved by ops: a drill" in Path(old["transcript"]).read_text().splitlines()[1]
    # The restore of a release that passed by waiver does not demand the waived check.
    restored = box.roll_out({"chat": box.fake_lane({"context": 256})}, code=1)
    assert restored["live"] == old["release"]
    assert "The answers of chat are waived" in restored["outcome"]
    assert "chat.known_answer.1" in box.run("status")["waived"]
    write_target(fleet={"hosts": {"here": {"shape": str(box.shape(lanes, limits=limits))}}})
    assert "limits.memory waived" in box.text("fleet.plan")
    box.roll_out()
    assert box.run("rollback")["live"] == old["release"]


def test_a_lane_that_is_healthy_but_mute_is_restarted_by_the_restore(box):
    lanes = {"chat": box.fake_lane()}
    old = box.roll_out(lanes)
    box.services.scripts["chat"]["answer"] = ""
    assert_restored(box, old, box.roll_out(lanes, code=1))


def test_a_model_overwritten_in_place_is_drift_and_its_lane_stops_only_by_waiver(box):
    box.roll_out()
    before = box.pids()
    (box.folder / "fake.gguf").write_text("other weights")
    assert "fake.gguf has changed" in box.run("status", code=1)["drift"][0]
    assert list(failed(box.run("accept", code=1))) == ["files"]
    assert list(failed(box.roll_out(code=1))) == ["restorable"]
    assert box.run("status", code=1)["lanes"]["chat"]["pid"] == before["chat"]
    waive = ["--waive", "restorable", "--reason", "new weights"]
    assert "fake.gguf has changed" in box.roll_out({"chat": box.fake_lane({"answer": "no"})}, *waive, code=1)["outcome"]
    assert box.roll_out(None, *waive)["verdict"] == "pass"


def test_the_limits_are_sampled_only_once_the_old_lanes_have_stopped(box):
    box.roll_out()
    record = json.loads(Path(box.roll_out({"chat": box.fake_lane(context=512)})["record"]).read_text())
    started = {step["name"]: step["started"] for step in record["steps"]}
    assert started["stop chat"] <= record["samples"]["started"] <= started["boot chat"]


def test_when_the_restore_fails_too_a_person_is_told_what_runs(box):
    broken = box.folder / "broken"
    old = box.roll_out({"chat": box.fake_lane({"die_if": str(broken)})})
    broken.touch()
    result = box.roll_out({"chat": box.fake_lane({"answer": "Lyon"})}, code=4)
    assert "Running now: gateway." in result["outcome"]
    assert "could not restore the box" in box.run("status", code=1)["interrupted"]
    broken.unlink()
    assert box.run("rollback")["live"] == old["release"]


@pytest.mark.parametrize(
    ("script", "check"),
    [
        ({"die_in_boot": "RuntimeError: no"}, "retry chat"),
        ({"answer": "Lyon"}, "chat.known_answer.1"),
        ({"context": 256}, "chat.context"),
    ],
)
def test_a_release_that_fails_is_rolled_back_and_a_first_one_leaves_nothing(box, script, check):
    bad = {"chat": box.fake_lane(script)}
    assert box.roll_out(bad, code=1)["live"] is None
    assert box.services.observe() == {}
    old = box.roll_out()
    result = box.roll_out(bad, code=1)
    assert list(failed(result)) == [check]
    assert_restored(box, old, result)
    assert read_records(box.evidence)[1] == []


@pytest.mark.parametrize("step", ["fetch", "budget", "boot", "accept", "commit"])
@pytest.mark.parametrize(("error", "code"), [(KeyboardInterrupt, 130), (OSError, 3), (ZeroDivisionError, None)])
def test_the_session_restores_after_any_error_before_any_step(box, step, error, code):
    old = box.roll_out()
    with (
        patch(f"seatrial.rollout.steps.RolloutSteps.{step}", side_effect=error),
        contextlib.nullcontext() if code else pytest.raises(error),  # a bug is raised again, after the restore
    ):
        assert box.roll_out({"chat": box.fake_lane({"answer": "Paris, I think."})}, code=code)["verdict"] != "pass"
    assert (box.run("status")["release"], box.ask(), load_state().run) == (old["release"], "Paris.", None)
    records, problems = read_records(box.evidence)
    assert (problems, [record["verdict"] for record in records.values()].count("inconclusive")) == ([], 1)


def test_a_session_that_is_not_committed_restores_even_without_an_error(box):
    old = box.roll_out()
    request = RolloutRequest.of_shape(load_shape(box.shape({"chat": box.fake_lane({"answer": "Paris, I think."})})))
    steps = RolloutSteps(request)
    with steps.session:
        for step in (steps.plan, steps.fetch, steps.budget, steps.boot, steps.accept):
            step()
        assert box.ask() == "Paris, I think."
    assert (steps.result().live, box.ask()) == (old["release"], "Paris.")


def test_a_caller_that_holds_the_lock_can_roll_out(box):
    request = RolloutRequest.of_shape(load_shape(box.shape()))
    with locked("a program of my own"):
        assert run_rollout.roll_out_locked(request, read_box()).live == request.release.hash


@pytest.mark.parametrize("by_script", [False, True], ids=["task", "script"])
def test_the_task_and_the_script_both_clean_up_a_killed_first_rollout(box, by_script):
    box.killed_in_boot(box.shape())
    assert list(box.services.observe()) == ["chat"]
    assert run_rollout.main(["--rollback"]) == 0 if by_script else box.run("rollback")["stopped"] == ["chat"]
    assert (box.services.observe(), load_state().run) == ({}, None)


@pytest.mark.parametrize("by", ["rollback", "boot_release"])
def test_a_killed_upgrade_is_undone(box, by):
    old = box.roll_out()
    box.killed_in_boot(box.shape({"chat": box.fake_lane({"answer": "Lyon"})}))
    assert "died at the step `boot chat`" in box.run("status", code=1)["interrupted"]
    box.run("rollback") if by == "rollback" else boot_release.boot_release()
    assert (box.run("status")["release"], box.ask()) == (old["release"], "Paris.")


@pytest.mark.parametrize(
    ("before", "after", "reasons"),
    [
        ({"args": {"batch-size": 512}}, {"args": {"batch-size": 256}}, ["--batch-size 512 -> 256"]),
        ({"args": {"seed": -1}}, {"context": 2048}, ["--ctx-size 1024 -> 2048", "--seed -1 -> unset"]),
        ({}, {"args": {"mlock": True}}, ["--mlock added"]),
        ({}, {"args": {"chat-template": "x" * 100}}, ["--chat-template changed"]),
        ({"env": {"A": "1"}}, {}, ["env A changed"]),
        ({"args": {"seed": 1, "keep": 2}}, {"args": {"keep": 2, "seed": 1}}, ["its flags are in another order"]),
    ],
)
def test_a_restart_names_what_changed(box, before, after, reasons):
    box.roll_out({"chat": box.fake_lane(**before)})
    plan = box.run("plan", "--shape", box.shape({"chat": box.fake_lane(**after)}))
    assert [change["reasons"] for change in plan["changes"]] == [reasons, []]


def test_a_restart_names_another_model_by_the_part_of_its_path_that_differs():
    def service(model):
        lane = {"engine": "llamacpp", "model": f"org/{model}", "context": 1024}
        Path("mine.toml").write_text(tomlkit.dumps({"schema": 1, "board": "cpu", "lanes": {"chat": lane}}))
        return render_release(load_shape("mine.toml")).services["chat"]

    [reason] = service_differences(service("small-instruct"), service("large-instruct"))
    assert re.fullmatch(r"--model org--small-instruct-\w+ -> org--large-instruct-\w+", reason)


def test_a_new_lane_leaves_the_gateway_running(box):
    box.roll_out()
    plan = box.run("plan", "--shape", box.shape({"chat": box.fake_lane(), "more": box.fake_lane()}))
    actions = {change["service"]: change["action"] for change in plan["changes"]}
    assert actions == {"chat": "keep", "more": "start", "gateway": "keep"}


def test_a_gateway_that_has_died_boots_before_the_lanes_so_that_users_of_the_others_are_served(box):
    first = box.roll_out({"chat": box.fake_lane(), "more": box.fake_lane()})
    box.services.stop("gateway")
    second = box.roll_out({"chat": box.fake_lane(args={"batch-size": 256}), "more": box.fake_lane()})
    boots = [[step for step in steps(result) if step.startswith("boot")] for result in (first, second)]
    assert boots == [["boot chat", "boot more", "boot gateway"], ["boot gateway", "boot chat"]]


def test_drift_says_which_value_is_the_releases(box):
    box.roll_out({"chat": box.fake_lane(args={"batch-size": 512})})
    box.killed_in_boot(box.shape({"chat": box.fake_lane(args={"batch-size": 256})}))
    expected = "chat: it is from another release, and to match this one it needs --batch-size 256 -> 512"
    assert box.run("status", code=1)["drift"] == [expected]


def test_a_passing_budget_gives_its_figures(box):
    checks = box.roll_out({"chat": box.fake_lane(memory={"resident_gib": 0.5})})["checks"]
    assert re.fullmatch(r"needs 0.5 GiB, \d+\.\d GiB free", checks[0]["detail"])


def test_an_unknown_command_or_flag_gets_a_suggestion(box):
    assert box.run("rolout", code=2)["error"] == "Unknown command 'rolout'. Did you mean 'rollout'?"
    assert box.run("rollout", "--shap", "x", code=2)["error"] == "rollout has no flag '--shap'. Did you mean '--shape'?"
    assert box.run("plan", "mine.toml", code=2)["error"].startswith("plan takes only flags, and 'mine.toml' is not")


@pytest.mark.parametrize(
    ("script", "tasks"), [("run_rollout", ["rollout", "rollback"]), ("run_ab", ["ab"]), ("run_adapt", ["adapt"])]
)
def test_a_runbooks_script_has_every_flag_of_its_task(box, script, tasks, capsys):
    with pytest.raises(SystemExit):
        importlib.import_module(f"seatrial.scripts.{script}").main(["--help"])
    offered = set(re.findall(r"--[\w-]+", capsys.readouterr().out))
    for task in tasks:
        assert set(re.findall(r"(?m)^  (--[\w-]+)", box.text(task, "--help"))) <= offered


@pytest.mark.parametrize("what_is_left", ["the backup", "the evidence", "its own start", "nothing"])
def test_a_damaged_state_is_kept_and_the_way_back_is_found(box, monkeypatch, what_is_left):
    first, second = (box.roll_out({"chat": box.fake_lane(context=size)})["release"] for size in (256, 512))
    rejected = box.roll_out({"chat": box.fake_lane({"answer": "Lyon"})}, code=1)["release"]
    damaged = paths.state_file().read_text()[:-60] if what_is_left == "its own start" else ""
    paths.state_file().write_text(damaged)
    if what_is_left != "the backup":  # as in a home of the released Seatrial
        (paths.home() / "state.backup.json").unlink(missing_ok=True)
    if what_is_left != "the evidence":
        monkeypatch.setenv("SEATRIAL_EVIDENCE", str(box.folder / "elsewhere"))
    box.run("status", code=4)
    box.run("down")
    assert [copy.read_text() for copy in paths.home().glob("state.json.*")] == [damaged]
    assert box.run("rollback", "--release", rejected, code=2 if what_is_left == "the backup" else 1)["exit_code"]
    if what_is_left == "nothing":
        assert box.run("rollback", "--release", second)["live"] == second
    else:
        assert [box.run("rollback")["live"] for _ in range(2)] == [second, first]


def test_down_stops_everything_but_never_overwrites_a_newer_state(box):
    box.roll_out()
    paths.state_file().write_text(newer := '{"version": 2, "instances": []}')
    assert box.run("down")["stopped"] == ["gateway", "chat"]
    assert paths.state_file().read_text() == newer


def test_a_bare_plan_says_that_it_replaces_the_live_shape_and_how_to_name_that(box):
    shape = box.shape(name="my box")
    box.run("rollout", "--shape", shape)
    first_line = box.text("plan").splitlines()[0]
    assert first_line == f"The shape cpu-small would replace the live one. To keep my box, pass --shape '{shape}'"
    assert "replaces" not in box.text("plan", "--shape", shape)


def test_the_report_lists_the_users_own_shapes_first_as_their_files_are_now(box):
    def panel():
        page = Path(box.run("report")["page"]).read_text().partition('"card shapes">')[2]
        return re.sub("<[^>]*>", " ", page).split()[:4]

    box.roll_out(name="mine")
    assert panel() == ["mine", "validated", "cpu-small", "unvalidated"]
    box.shape(name="mine", summary="edited since")
    assert panel()[:2] == ["mine", "unvalidated"]


def test_a_users_shape_that_has_a_built_in_ones_name(box):
    box.roll_out(name="cpu-small")
    assert box.text("plan").splitlines()[0].endswith(f"--shape {box.folder / 'cpu-small.toml'}")
    assert f"cpu-small in {box.folder.name}/" in Path(box.run("report")["page"]).read_text()


def test_a_lane_under_its_minimum_score_is_rolled_back_and_a_release_keeps_its_own_questions(box):
    def lane(answer, **keys):
        accept = {"needle_tokens": [], "known_answers": [], "questions": "q.csv", "min_score": 0.6}
        return {"chat": box.fake_lane({"answer": answer}, accept=accept, **keys)}

    assert "accept.questions" in box.roll_out(lane("red"), code=2)["error"]
    (box.folder / "q.csv").write_text("prompt,expect\nA: red or blue?,red\nB: red or blue?,red\nC: red or blue?,blue\n")
    old = box.roll_out(lane("red"))
    assert [check["figures"]["score"] for check in old["checks"] if check["name"] == "chat.questions"] == [2 / 3]
    result = box.roll_out(lane("blue"), code=1)
    assert ("line 2: 'blue', expecting 'red'" in failed(result)["chat.questions"], result["live"]) == (
        True,
        old["live"],
    )
    (box.folder / "q.csv").write_text("prompt,expect\nA: red or blue?,blue\n")
    box.roll_out(lane("blue"))
    (box.folder / "q.csv").unlink()
    assert box.run("rollback")["live"] == old["live"]
