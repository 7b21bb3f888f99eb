"""Rented workers against a scripted head. tests/e2e/test_rented_workers.py has real Ray on a private network."""

from pathlib import Path

import pytest

from seatrial.base.errors import BadInput, CheckFailed, CouldNotRun
from seatrial.fleet.pods import Pods
from seatrial.fleet.ray_head import RayCluster, Unjoinable
from seatrial.fleet.targetfile import load_target
from seatrial.scripts.expire_pods import expire_pods
from seatrial.scripts.plan_fleet import plan_fleet
from seatrial.scripts.reconcile_fleet import reconcile_fleet
from seatrial.scripts.run_wave import run_wave
from seatrial.scripts.show_fleet import show_fleet
from tests.support.fake_runpod import private_network

HEAD, IMAGE = "10.65.0.2", "rayproject/ray:2.61.0-py311-gpu"
RAY = {"head": "other_0.runpod.internal:6379"}


@pytest.fixture
def pods(runpod, monkeypatch):
    """The first pod of the account is the head. `joins` says whether a new worker does."""
    runpod.pods["other_0"] |= {"globalNetworking": private_network(HEAD), "ports": ["22/tcp", "8888/http"]}
    runpod.working, runpod.joins, runpod.trouble, runpod.advertised = [HEAD], True, None, HEAD
    runpod.on_create = lambda pod: runpod.joins and runpod.working.append(pod["globalNetworking"].get("ip"))

    def ask_head(spec, unproven):
        runpod.calls.append("head")
        if runpod.trouble:
            raise runpod.trouble
        return RayCluster("2.61.0", "3.11.7", runpod.advertised, runpod.working)

    monkeypatch.setattr("seatrial.fleet.ray_layout.ask_head", ask_head)
    monkeypatch.setattr("seatrial.fleet.pod_provider.POLL_S", 0.01)
    runpod.workers = lambda **keys: runpod.declare(**{"image": IMAGE, "global_networking": True, "ray": RAY} | keys)
    return runpod


@pytest.mark.parametrize(
    ("keys", "refusal"),
    [
        ({"command": ["ray", "start", "--address", "head.example:6379", "--block"]}, "would bill without working"),
        ({"command": ["bash", "-c", "pip install x && ray start --address=h:6379"]}, "would bill without working"),
        ({"ports": ["22/tcp", "8265/http"]}, "open Ray's 8265/http to the internet"),
        ({"command": ["ray", "start", "--head", "--port=7000"], "ports": ["7000/tcp"]}, "open Ray's 7000/tcp"),
        ({"command": ["sh", "-c", "tailscale up && ray start --address h:6379"]}, None),
        ({"command": ["sh", "-c", "ray start --head; jupyter lab --port 8888"], "ports": ["8888/http"]}, None),
        ({"command": ["sh", "-c", "a && ray start --head || ray start \\\n --address h:1"]}, "would bill without"),
        ({"command": ["serve", "--port", "30000"], "ports": ["30000/http"]}, None),
    ],
)
def test_a_command_of_ones_own_is_refused_only_if_it_cannot_join_or_exposes_ray(pods, keys, refusal):
    pods.declare(**keys)
    assert [refusal in said for said in plan_fleet().refusals] == ([True] if refusal else [])


@pytest.mark.parametrize(
    ("keys", "head", "refusal"),
    [
        ({"ray": {"head": "head.example:6379"}}, {}, "outside RunPod's private network"),
        ({"ray": {"head": "gone.runpod.internal:6379"}}, {}, "is not in this RunPod account"),
        ({"global_networking": False}, {}, "no private network"),
        ({"ports": ["70000/tcp"]}, {}, "to the internet"),
        ({"image": "rayproject/ray:latest-gpu"}, {}, "changes over time"),
        ({"image": "registry.example:5000/worker"}, {}, "changes over time"),
        ({"image": "rayproject/ray:2.60.0-py311-gpu"}, {}, f"Use {IMAGE}"),
        ({"image": "rayproject/ray:2.61.0-py312-gpu"}, {}, f"Use {IMAGE}"),
        ({"image": "rayproject/ray:2.61.0-gpu"}, {}, f"Use {IMAGE}"),
        ({}, {"status": "EXITED"}, "is exited"),
        ({}, {"globalNetworking": private_network(None)}, "has no global networking"),
        ({}, {"globalNetworking": private_network("10.65.0.3")}, "--node-ip-address 10.65.0.3"),
        ({}, {"ports": ["22/tcp", "6379/tcp"]}, "exposes 6379/tcp"),
    ],
)
def test_a_layout_that_cannot_work_is_refused_before_anything_is_rented(pods, keys, head, refusal):
    pods.workers(**keys)
    pods.pods["other_0"] |= head
    assert refusal in show_fleet().text()
    with pytest.raises(CheckFailed, match=refusal):
        reconcile_fleet(yes=True)
    assert pods.made == 0


def test_workers_are_on_the_private_network_with_no_port_and_share_the_total(pods):
    pods.workers(image="registry.example:5000/worker:7", data_centers=["EU-RO-1"])
    assert (reconcile_fleet().verdict, plan_fleet().verdict) == ("pass", "pass")
    asked = [
        (pod["globalNetworking"]["enabled"], pod["ports"], pod["dataCenterIds"])
        for pod in map(pods.pods.get, pods.ours())
    ]
    assert asked == [(True, [], ["EU-RO-1"])] * 2
    assert [rental.usd(rental.deadline) for rental in Pods(load_target()).live] == pytest.approx([5, 5], abs=0.01)
    pods.workers(command=["ray", "start"])
    with pytest.raises(BadInput, match="Seatrial writes the workers' command"):
        plan_fleet()


def test_a_first_worker_that_does_not_join_is_ended_and_no_other_is_rented(pods):
    pods.workers(ray=RAY | {"join_within": "50ms"})
    pods.joins = False
    applied = reconcile_fleet()
    assert (applied.verdict, pods.made, pods.ours()) == ("fail", 1, [])
    assert "was not in Ray's cluster in time, so it was ended" in applied.text()


@pytest.mark.parametrize(("run", "lists"), [(plan_fleet, 1), (expire_pods, 1), (reconcile_fleet, 2)])
def test_a_command_asks_the_head_once_and_each_check_lists_the_pods_once(pods, run, lists):
    pods.workers()
    reconcile_fleet()
    pods.calls.clear()
    assert (run().verdict, pods.calls.count("head"), pods.calls.count("list")) == ("pass", 1, lists)


def test_a_late_worker_is_ended_even_if_an_overdue_pod_cannot_be(pods, later, monkeypatch):
    interrupt_the_wait(pods, monkeypatch)
    stored = Pods(load_target())
    stuck = {"name": "stuck", "id": "stuck", "head": None, "deadline": 0, "join_by": None}
    stored.ledger.rentals.insert(0, stored.live[0].model_copy(update=stuck | {"api": (pods.url, "UNSET_KEY")}))
    stored.save()
    later(0.3)
    expired = expire_pods()
    assert (expired.verdict, len(expired.ended), pods.ours()) == ("inconclusive", 1, [])
    assert "Pod stuck may still be billing" in expired.problems[0]


def interrupt_the_wait(pods, monkeypatch):
    pods.workers(count=1)
    pods.joins = False
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("seatrial.fleet.pod_provider.PodProvider._wait_until_joined", lambda *_: 1 / 0)
        reconcile_fleet()


@pytest.mark.parametrize("run", [expire_pods, run_wave])
@pytest.mark.parametrize("trouble", [None, CouldNotRun("no ssh")])
def test_a_late_worker_is_ended_even_if_its_apply_died(pods, later, monkeypatch, run, trouble):
    interrupt_the_wait(pods, monkeypatch)
    assert plan_fleet().verdict == "inconclusive"
    pods.trouble = trouble
    run()
    assert len(pods.ours()) == 1
    later(0.3)
    run()
    assert pods.ours() == []


def test_a_worker_that_joined_unobserved_is_kept(pods, later, monkeypatch):
    interrupt_the_wait(pods, monkeypatch)
    pods.working.append("10.65.0.11")
    later(0.3)
    assert (plan_fleet().verdict, expire_pods().ended) == ("pass", [])


@pytest.mark.parametrize(
    ("change", "is_ended"),
    [
        (lambda pods: pods.working.pop(), True),
        (lambda pods: pods.pods["other_0"].update(status="EXITED"), True),
        (lambda pods: setattr(pods, "trouble", Unjoinable("down", is_down=True)), True),
        (lambda pods: setattr(pods, "trouble", Unjoinable("another token", is_down=False)), False),
        (lambda pods: setattr(pods, "trouble", CouldNotRun("no ssh")), False),
    ],
)
def test_a_worker_that_had_joined_is_ended_only_once_it_is_known_to_be_out(pods, later, change, is_ended):
    pods.workers(count=1)
    reconcile_fleet()
    change(pods)
    assert (plan_fleet().verdict != "pass", expire_pods().ended) == (True, [])
    later(0.3)
    assert (expire_pods().verdict, len(pods.ours())) == (("fail", 0) if is_ended else ("inconclusive", 1))
    pods.workers(count=0)
    assert (reconcile_fleet(yes=True).verdict, pods.ours()) == ("pass", [])


@pytest.mark.parametrize("edit", ["image", "typo", "no ssh"])
def test_a_worker_that_came_back_unobserved_is_not_ended_for_its_old_absence(pods, later, edit):
    pods.workers(count=1)
    reconcile_fleet()
    address = pods.working.pop()
    expire_pods()
    pods.working.append(address)
    later(0.3)
    if edit == "image":
        pods.workers(count=1, image="worker:2")
        with pytest.raises(BadInput, match="needs --yes"):
            reconcile_fleet()
    elif edit == "typo":
        Path("mission.target.toml").write_text("oops")
    else:
        pods.trouble = CouldNotRun("no ssh")
    assert (expire_pods().verdict, len(pods.ours())) == ("pass" if edit == "image" else "inconclusive", 1)


def test_a_lower_count_ends_workers_while_the_head_cannot_be_asked(pods):
    pods.workers()
    reconcile_fleet()
    pods.trouble = CouldNotRun("no ssh")
    pods.workers(count=1)
    assert (reconcile_fleet(yes=True).verdict, len(pods.ours())) == ("inconclusive", 1)
