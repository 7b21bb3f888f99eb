import json
from pathlib import Path

import pytest

from seatrial.base import paths
from seatrial.base.errors import BadInput, CheckFailed, CouldNotRun
from seatrial.box.lock import exclusive
from seatrial.fleet.pods import Pods
from seatrial.fleet.targetfile import load_target
from seatrial.scripts.expire_pods import expire_pods
from seatrial.scripts.plan_fleet import plan_fleet
from seatrial.scripts.reconcile_fleet import detach_reconcile, reconcile_fleet
from seatrial.scripts.run_wave import run_wave
from tests.support.fake_runpod import KEY
from tests.support.targets import write_target


def test_pods_run_the_declared_command_and_share_the_total(runpod, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_secret_value")
    runpod.declare(command=["ray", "start", "a b; c"], secrets=["HF_TOKEN"])
    assert "for 10.0 hours" in plan_fleet().text()
    assert not runpod.ours()
    assert reconcile_fleet().verdict == "pass"
    made = runpod.pods["pod_1"]
    assert (made["entrypoint"] + made["cmd"], made["env"]) == (
        ["ray", "start", "a b; c"],
        {"HF_TOKEN": "hf_secret_value"},
    )
    assert [each.usd(each.deadline) for each in Pods(load_target()).live] == pytest.approx([5, 5])
    assert (reconcile_fleet().changed, runpod.made) == ([], 2)
    written = "".join(path.read_text() for top in (paths.home(), paths.evidence()) for path in top.rglob("*.*"))
    assert KEY not in written and "hf_secret_value" not in written
    assert [json.loads(line)["event"] for line in (paths.home() / "audit.jsonl").read_text().splitlines()] == [
        "create"
    ] * 2


def test_a_released_tables_pods_keep_their_hash(runpod):
    runpod.declare()
    assert load_target().target.fleet.runpod.pod_hash == "086564284326"


def test_a_plan_over_the_hourly_cap_or_a_readonly_one_is_refused(runpod):
    for keys, message in (({"count": 3}, r"\$1.50 an hour"), ({"readonly": True}, "readonly")):
        runpod.declare(**keys)
        assert plan_fleet().exit_status() == 1
        with pytest.raises(CheckFailed, match=message):
            reconcile_fleet(yes=True)
    assert runpod.made == 0


def test_a_pod_that_costs_more_than_was_listed_lives_less_long_or_is_ended(runpod):
    runpod.declare()
    runpod.cost = 0.8
    assert (reconcile_fleet().verdict, runpod.ours()) == ("fail", ["pod_1"])
    (kept,) = Pods(load_target()).live
    assert kept.usd(kept.deadline) == pytest.approx(5)


@pytest.mark.parametrize("fault", ["cut", 502, 429])
def test_a_lost_reply_makes_no_second_pod(runpod, fault):
    runpod.declare(count=1)
    runpod.faults = [fault]
    assert (reconcile_fleet().verdict, reconcile_fleet().changed, runpod.made) == ("pass", [], 1)


def test_a_pod_that_is_listed_late_holds_its_place(runpod):
    runpod.declare(count=1)
    runpod.faults = ["late"]
    assert [reconcile_fleet().verdict for _ in range(2)] == ["inconclusive"] * 2
    runpod.unlisted.clear()
    assert (reconcile_fleet().verdict, runpod.made) == ("pass", 1)


def test_a_refused_request_can_be_made_again(runpod):
    runpod.declare(count=1)
    runpod.faults = [400]
    assert [reconcile_fleet().verdict for _ in range(2)] == ["inconclusive", "pass"]


@pytest.mark.parametrize("run", [reconcile_fleet, run_wave])
def test_pods_past_their_deadline_are_ended_and_not_replaced(runpod, later, run):
    runpod.declare()
    reconcile_fleet()
    later(9.9)
    run()
    assert len(runpod.ours()) == 2
    later(10.01)
    run()
    assert (runpod.ours(), plan_fleet().pods["new pods"].action, plan_fleet().exit_status()) == ([], "unmet", 3)
    assert plan_fleet().spent_usd == pytest.approx(10, abs=0.1)


def test_removal_needs_yes_even_once_the_table_is_gone(runpod):
    runpod.declare()
    reconcile_fleet()
    runpod.declare(image="newer")
    with pytest.raises(BadInput, match="needs --yes"):
        reconcile_fleet()
    reconcile_fleet(yes=True)
    assert runpod.ours() == ["pod_3", "pod_4"]
    write_target()
    reconcile_fleet(yes=True)
    assert runpod.ours() == []


def test_a_redirect_is_not_taken_for_the_end_of_a_pod(runpod):
    runpod.declare(count=1)
    reconcile_fleet()
    runpod.declare(count=0)
    runpod.faults = ["moved"]
    assert (reconcile_fleet(yes=True).verdict, len(Pods(load_target()).live)) == ("inconclusive", 1)


def test_a_wrong_key_leaves_the_pods_unknown(runpod, monkeypatch):
    runpod.declare()
    monkeypatch.setenv("RUNPOD_API_KEY", "wrong")
    plan = plan_fleet()
    assert (plan.exit_status(), plan.has_changes) == (3, False)
    assert "Check RUNPOD_API_KEY" in plan.text()


def test_a_pod_that_one_list_misses_is_terminated_before_it_is_replaced(runpod):
    runpod.declare(count=1)
    reconcile_fleet()
    runpod.unlisted.add("pod_1")
    reconcile_fleet(yes=True)
    assert runpod.ours() == ["pod_2"]


def test_a_new_name_or_a_move_keeps_the_pods_and_a_copy_is_refused(runpod):
    runpod.declare(count=1)
    file = Path("mission.target.toml")
    file.write_text(f'name = "one"\n{file.read_text()}')
    reconcile_fleet()
    Path("copy.toml").write_text(file.read_text())
    with pytest.raises(BadInput, match="has that name"):
        plan_fleet("copy.toml")
    file.unlink()
    reconcile_fleet("copy.toml")
    Path("copy.toml").write_text(Path("copy.toml").read_text().replace('"one"', '"two"'))
    assert (reconcile_fleet("copy.toml").verdict, runpod.made) == ("pass", 1)


def test_expire_ends_overdue_pods_even_when_the_target_is_broken(runpod, later):
    runpod.declare()
    reconcile_fleet()
    Path("mission.target.toml").write_text("oops")
    assert expire_pods().ended == []
    later(11)
    assert (len(expire_pods().ended), runpod.ours()) == (2, [])


def test_an_error_that_quotes_a_pods_secret_is_masked_everywhere(runpod, monkeypatch):
    monkeypatch.setenv("DATABASE", "a-plain-name's-value")
    runpod.declare(secrets=["DATABASE"])
    runpod.faults = ["quote"]
    assert "[secret]" in reconcile_fleet().text()
    assert not any("plain-name" in path.read_text() for path in Path().rglob("*.*"))


def test_a_saved_plan_is_stale_after_any_edit_of_the_table_and_a_released_one_still_applies(runpod):
    runpod.declare()
    saved = plan_fleet(out="plan.json").as_json()
    runpod.declare(max_usd_per_hour=99.0)
    with pytest.raises(CheckFailed, match="were edited"):
        reconcile_fleet(saved_plan="plan.json")
    Path("plan.json").write_text(json.dumps({key: saved[key] for key in ("version", "hosts", "pods", "order")}))
    assert reconcile_fleet(saved_plan="plan.json").verdict == "pass"


def test_a_detached_apply_ends_overdue_pods_and_is_refused_while_another_runs(runpod, later):
    runpod.declare()
    reconcile_fleet()
    later(11)
    with exclusive(load_target().apply_lock, ""), pytest.raises(CouldNotRun, match="Another apply"):
        detach_reconcile()
    assert (runpod.ours(), list(paths.home().glob("logs/*"))) == ([], [])
