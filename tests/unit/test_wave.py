import json
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import psutil
import pytest

from seatrial.base import paths
from seatrial.base.errors import BadInput, CouldNotRun
from seatrial.fleet.targetfile import Acceptance, Health, Purge, Queue, load_target
from seatrial.scripts.render_report import render_report
from seatrial.scripts.run_wave import run_wave
from seatrial.scripts.show_fleet import show_fleet
from seatrial.waves.acceptance import judge
from seatrial.waves.health import Watch
from seatrial.waves.pools import _join
from seatrial.waves.trials import Attempt, Trial, expand
from tests.support.servers import wait_until
from tests.support.targets import queue, write_target

LOGGED = "print(json.dumps(a), file=open('log', 'a'), flush=True)\n"


def logged():
    return list(map(json.loads, Path("log").read_text().splitlines())) if Path("log").exists() else []


def ids(**keys):
    write_target(queue={"q": queue("", **keys)})
    return {trial.id for trial in expand(load_target().target, {})["q"]}


def test_ids_survive_a_reordered_or_grown_grid():
    first = ids(grid={"a": [1, 2], "b": ["x", True]})
    assert len(first) == 4
    assert first == ids(grid={"b": [True, "x", "x"], "a": [2, 1]}) < ids(grid={"a": [1, 2, 3], "b": ["x", True]})
    assert len(ids(configs=[{"a": 1}, {"a": 2}], seeds=[1, 2, 3])) == 6


def test_values_arrive_as_they_are_in_order_of_priority_and_are_not_run_again():
    values = ["a b; touch x", "$(touch x)", "{v}", "<b>é\n"]
    low, high = queue(LOGGED + "out(loss=1)", "{{v}}"), queue(LOGGED + "out(loss=len(a[0]))", "{v}", grid={"v": values})
    write_target(queue={"low": low, "high": high | {"priority": 1, "better": "higher"}}, wave={"max_pending": 1})
    assert run_wave(check=True).exit_status() == 1
    result = run_wave()
    assert (result.verdict, result.done, result.queues["high"].leaders[0]["value"]) == ("pass", 5, 12)
    assert run_wave().done == 5
    assert logged() == [[each] for each in [*values, "{v}"]]
    assert not Path("x").exists()
    assert show_fleet().wave.done == 5
    render_report()
    assert "&lt;b&gt;é" in (paths.evidence() / "report.html").read_text()


def test_no_more_than_max_pending_are_in_flight():
    code = "open(a[0] + '.on', 'w'); time.sleep(0.1); out(loss=sum(n.endswith('.on') for n in os.listdir()))"
    code += "; os.remove(a[0] + '.on')"
    write_target(queue={"q": queue(code, "{seed}", seeds=list(range(9)), cpus=0, max_pending=3, better="higher")})
    with_seeds = run_wave()
    assert 1 < max(float(event["text"].split()[2]) for event in with_seeds.events) <= 3


def test_a_battery_reruns_the_best_by_their_mean():
    code = LOGGED + "out(loss=-50 if a == ['3', '1'] else 100 if a[0] == '3' else int(a[0]))"  # 3 has one lucky seed
    sweep = queue(code, "{x}", "{seed}", grid={"x": [1, 2, 3, 4], "seed": [1, 2]})
    write_target(queue={"again": {"battery_of": "sweep", "top": 2, "seeds": [7, 8]}, "sweep": sweep})
    assert run_wave(check=True).pending == 12
    result = run_wave()
    assert sorted(logged()[8:]) == [["1", "7"], ["1", "8"], ["2", "7"], ["2", "8"]]
    assert result.best == {"queue": "again", "params": {"x": 1}, "metric": "loss", "value": 1, "runs": 2}


def test_a_tie_goes_to_the_config_that_a_stored_battery_ran():
    losses = {"a": [0.2, 0.1, 0.8], "b": [0.1, 0.3, 0.7]}  # their means are equal but for rounding
    sweep = queue(f"out(loss={losses}[a[0]][int(a[1])])", "{c}", "{seed}", grid={"c": ["a", "b"]}, seeds=[0, 1, 2])
    write_target(queue={"q": sweep})
    # The released formula. It gives b up to Python 3.11, where pandas' mean gives a. Later, `sum` rounds otherwise.
    winner = min(losses, key=lambda config: sum(loss / 3 for loss in losses[config]))
    assert run_wave().best["params"] == {"c": winner}


def test_purge_retries_quarantines_and_ends_trials(monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "very-secret")
    cases = {
        "nan": "out(loss=float('nan'))",
        "low": "out(loss=-5)",
        "slow": "time.sleep(60)",
        "mute": "print('no figures')",
        "dies": "out(loss=0); sys.exit(os.environ['MY_TOKEN'])",
        "flaky": "out(loss=2) if os.path.exists('once') else open('once', 'w')",
    }
    queues = {name: queue(LOGGED + code, name, secrets=["MY_TOKEN"], cpus=0) for name, code in cases.items()}
    write_target(queue=queues, purge={"max_runtime": "2s", "max_attempts": 2, "plausible": {"loss": {"min": 0}}})
    result = run_wave()
    assert (result.verdict, result.done, result.failed, result.quarantined, result.best) == ("fail", 1, 5, 2, None)
    assert sorted(logged()) == sorted([[name] for name in cases] * 2)
    assert "was ended" in result.queues["slow"].problems[0]
    assert "exited 1: [secret]" in result.queues["dies"].problems[0]


def test_a_bound_on_a_figure_that_no_trial_prints_is_no_pass():
    write_target(queue={"q": queue("out(loss=-5)")}, purge={"plausible": {"los": {"min": 0}}})
    assert "Did you mean 'loss'" in run_wave().text()
    assert run_wave(check=True).exit_status() == 3


def test_a_result_that_lacks_a_bounded_figure_is_no_pass_unless_its_queue_never_prints_it():
    some = queue("out(loss=1, mem=5) if a == ['1'] else out(loss=0)", "{x}", grid={"x": [1, 2]})
    write_target(queue={"some": some, "other": queue("out(loss=1)")}, purge={"plausible": {"mem": {"max": 10}}})
    result = run_wave()
    assert (result.verdict, result.checks[-1].detail) == ("inconclusive", "1 of the results lack it, and are unchecked")


def test_a_battery_on_its_queues_own_seeds_is_warned_of(capsys):
    write_target(queue={"q": queue("out(loss=1)", "{seed}", seeds=[1]), "b": {"battery_of": "q", "seeds": [1, 2]}})
    run_wave()
    assert "b repeats the seeds [1] that chose" in capsys.readouterr().err


def test_a_killed_wave_leaves_no_trial_running_and_resumes():
    code = LOGGED + "if a[0] == '3' and not os.path.exists('go'): time.sleep(60)\nout(loss=1)"
    write_target(queue={"q": queue(code, "{seed}", seeds=[1, 2, 3, 4], max_pending=1)})
    with subprocess.Popen([sys.executable, "-m", "seatrial", "wave"]) as driver:
        wait_until(lambda: len(logged()) == 3)
        children = psutil.Process(driver.pid).children(recursive=True)
        assert children
        driver.kill()
    wait_until(lambda: not any(child.is_running() and child.status() != "zombie" for child in children))
    Path("go").touch()
    assert run_wave().done == 4
    assert logged() == [["1"], ["2"], ["3"], ["3"], ["4"]]


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        ({"queue": {"q": queue("", grid={f"p{n}": list(range(100)) for n in range(9)})}}, "limit of 100,000"),
        ({"queue": {"q": queue("", "{lrr}", grid={"lr": [1]})}}, "queue.q.command: .*Did you mean 'lr'"),
        ({"queue": {"q": queue("", grid={"seed": [1]}, seeds=[1])}}, "given twice"),
        ({"queue": {"q": queue("", env={"HF_TOKEN": "x"})}}, "holds no secret"),
        ({"queue": {"q": queue("")}, "acceptance": {"a": {}}}, "could not fail"),
        ({"queue": {"q": queue("")}, "acceptance": {"a": {"coverage": {"x": 1}}}}, "not a parameter"),
        ({"purge": {"max_runtime": 600}}, "purge.max_runtime: .*not a duration"),
        ({"fleet": {"runpod": {"cuont": 1}}}, "fleet.runpod.cuont: unknown key. Did you mean 'count'"),
        ({"fleet": {"hosts": {"a": {"shape": "s", "ssh": "-oProxyCommand=x"}}}}, "fleet.hosts.a.ssh"),
    ],
)
def test_a_wrong_target_is_refused(tables, message):
    write_target(**tables)
    with pytest.raises(BadInput, match=message):
        load_target()


NO_SERVER = ConnectionError("Initialization failure from server:\nTraceback")


def test_joining_ray_is_tried_again_after_its_client_server_failed_to_start():
    ray = Mock(**{"init.side_effect": [NO_SERVER, NO_SERVER, None]})
    _join(ray, "ray://head:10001")
    assert [call[0] for call in ray.mock_calls] == ["init", "shutdown", "init", "shutdown", "init"]


@pytest.mark.parametrize(("error", "tries"), [(NO_SERVER, 3), (RuntimeError("Version mismatch"), 1)])
def test_joining_ray_is_given_up_after_three_such_failures_or_any_other(error, tries):
    ray = Mock(**{"init.side_effect": error})
    with pytest.raises(CouldNotRun, match=f"Cannot join Ray at ray://head:10001: {str(error)[:16]}"):
        _join(ray, "ray://head:10001")
    assert ray.init.call_count == tries


def test_durations_and_the_shipped_targets_load():
    write_target(purge={"max_runtime": "1H 30m"})
    assert load_target().target.purge.max_runtime == 5400
    root = Path(__file__).parents[2]
    assert [load_target(path).name for path in (root / "mission.target.toml", root / "examples/tune.target.toml")] == [
        "mission",
        "tune",
    ]


def trial(x, loss=None, worker="w", seed=0, **figures):
    attempts = [Attempt({"loss": loss, **figures}, "died" if loss is None else None, worker, 1, 0)]
    return Trial("t", "q", Queue(**queue("")), {"x": x, "seed": seed}, Purge(max_attempts=1), attempts)


FALLING = [trial(x, 10 - x + x % 2 / 10, cost=x) for x in range(1, 7)]
PARETO = {"figures": {"loss": "lower", "cost": "lower"}, "min_points": 6}


@pytest.mark.parametrize(
    ("rule", "trials", "verdict"),
    [
        ({"min_runs": 6}, FALLING, "pass"),
        ({"min_runs": 7}, [*FALLING, trial(7)], "fail"),
        ({"min_done_share": 0.8}, [*FALLING, trial(7)], "pass"),
        ({"min_done_share": 0.9}, [*FALLING, trial(7)], "fail"),
        ({"coverage": {"x": 1}}, FALLING, "pass"),
        ({"coverage": {"x": 1}}, [*FALLING, trial(7)], "fail"),
        ({"target": 4}, FALLING, "pass"),
        ({"target": 4}, [trial(1, 3), trial(1, 7, seed=1)], "fail"),
        ({"target": 4}, [trial(1)], "fail"),
        ({"target": 4}, [trial(1, 3), trial(1, seed=1)], "inconclusive"),
        ({"pareto": PARETO}, FALLING, "pass"),
        ({"pareto": PARETO}, [*FALLING, trial(9, 6, cost=2)], "fail"),
        ({"pareto": PARETO}, [trial(1, 1)], "inconclusive"),
        ({"slope": {"over": "x", "max": 0}}, FALLING, "pass"),
        ({"slope": {"over": "x", "min": 0}}, FALLING, "fail"),
        ({"slope": {"over": "x", "max": 0}}, [*FALLING, trial(7)], "inconclusive"),
        ({"slope": {"over": "x", "max": 0}}, [*FALLING, *FALLING, trial(6)], "pass"),
        ({"slope": {"over": "x", "max": 0}}, [trial(x, 1) for x in range(6)], "fail"),
        ({"slope": {"over": "x", "max": 0}}, [trial(x, x % 2) for x in range(1, 7)], "inconclusive"),
        ({"min_runs": 1}, [*FALLING, Trial("t", "q", FALLING[0].spec, {}, Purge())], "inconclusive"),
    ],
)
def test_acceptance(rule, trials, verdict):
    assert [check.verdict for check in judge("a", Acceptance(**rule), trials)] == [verdict]


def test_health_flags_each_fault_once_and_only_a_better_champion():
    watch = Watch(Health(silent_after="10s", min_results_per_hour=150, rate_window="1m"), [trial(1, 5)], now=0)

    def kinds(events):
        return [kind for kind, _ in events]

    assert kinds(watch.check({"a", "b"}, 0)) == kinds(watch.ended(trial(2, 6, "a"), 8)) == []
    assert kinds(watch.ended(trial(3, 4, "a"), 9)) == ["champion"]
    assert list(watch.check({"a", "b"}, 11)) == [("silent", "b has ended no trial for 0:00:11")]
    assert kinds(watch.check({"a", "b"}, 12)) == []
    assert kinds(watch.check({"b"}, 61)) == ["slow"]
