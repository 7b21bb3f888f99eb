"""Features together, on the scripted engine. tests/unit/test_combinations.py says which test covers which pair."""

import json
import shutil
from pathlib import Path

import pytest
import requests

from tests.support.box import compose_as_a_drill, failed, steps
from tests.support.features import adapter, over, script, six_bit, vllm_lane
from tests.support.nodes import processes_with, worker_boxes
from tests.support.servers import wait_until
from tests.support.targets import write_target
from tests.support.users import Users
from tests.support.watching import happened, room_for

SLOW, FAST = {"token_s": 0.012}, {"token_s": 0.002}
AB = {"gen_tokens": 16, "concurrency": 2, "depth_tokens": 300, "rounds": 4}
ONE_ROUND = AB | {"rounds": 1}
OWN_CHECKS = ("adapter.served", "kv_cache", "known_answer.1")


@pytest.fixture
def workers(tmp_path, box):
    with worker_boxes(tmp_path, 1) as boxes:
        yield boxes
        box.take_down()  # while they can still be reached


def passed(checks):
    return {check["name"] for check in checks if check["verdict"] == "pass"}


def checks_of(*instances):
    return {f"{instance}.{check}" for instance in instances for check in OWN_CHECKS}


def greetings(box, lane, replicas):
    """What each replica says."""
    body = {"model": lane, "messages": [{"role": "user", "content": "Hi"}]}
    urls = [f"{box.url}/replicas/{number + 1}/v1/chat/completions" for number in range(replicas)]
    return [requests.post(url, json=body).json()["choices"][0]["message"]["content"] for url in urls]


def gain_of(result):
    (challenger,) = result["challengers"].values()
    return challenger["metrics"]["decode_tps"]["gain"]


def with_turns(box, **keys):
    """Two lanes on demand, of which only one can be awake."""
    box.watch = None
    return {name: vllm_lane(box, {"greeting": f"from-{name}"}, **room_for(1)) | keys for name in ("a", "b")}


def nodes(box):
    return processes_with("NODE_OF", str(box.folder))


def on_workers(box, workers):
    return over(workers) | {"env": {"NODE_OF": str(box.folder)}}


@compose_as_a_drill
def test_each_replica_serves_the_adapter_on_the_six_bit_cache(either_box):
    box = either_box
    result = box.roll_out({"chat": vllm_lane(box, replicas=2, **adapter(box, "one"), **six_bit(box))})
    assert checks_of("chat", "chat.R2") < passed(result["checks"])
    assert greetings(box, "chat", 2) == ["from-one"] * 2


@pytest.mark.drill
def test_replicas_change_their_adapter_one_at_a_time_beside_lanes_on_demand_and_roll_back_without_its_files(box):
    def roll_out(mark):
        lanes = {"chat": vllm_lane(box, replicas=2, **adapter(box, mark), **six_bit(box)), **turns}
        return box.roll_out(lanes, rollout={"strategy": "replace"})

    turns = with_turns(box)
    first = roll_out("one")
    with Users(box.url, long_tokens=30) as users:
        second = roll_out("two")
        assert steps(second).index("accept") < steps(second).index("stop chat.R2")
        assert {"a.known_answer.1", "b.known_answer.1", *checks_of("chat", "chat.R2")} < passed(second["checks"])
        assert [box.ask(name, "Hi") for name in "ab"] == ["from-a", "from-b"]
        assert greetings(box, "chat", 2) == ["from-two"] * 2
        shutil.rmtree(box.folder / "one")
        (box.folder / "scales.json").unlink()
        assert box.run("rollback")["live"] == first["release"]
    assert (users.failed(), greetings(box, "chat", 2)) == ([], ["from-one"] * 2)


@pytest.mark.drill
def test_a_lane_on_demand_wakes_with_its_adapter_and_the_six_bit_cache(either_box):
    box, lanes = either_box, with_turns(either_box)
    lanes["a"] |= adapter(box, "one") | six_bit(box)
    assert checks_of("a") < passed(box.roll_out(lanes)["checks"])
    shutil.rmtree(box.folder / "one")
    (box.folder / "scales.json").unlink()
    assert [box.ask(name, "Hi") for name in "ba"] == ["from-b", "from-one"]
    assert wait_until(lambda: happened("woke", "a"))
    assert checks_of("a") < passed(box.run("accept")["checks"])


@pytest.mark.drill
def test_a_lane_with_workers_serves_beside_lanes_with_the_features_that_it_cannot_have(either_box, workers):
    box = either_box
    lanes = {"big": vllm_lane(box, **on_workers(box, workers)), **with_turns(box)}
    lanes["chat"] = vllm_lane(box, replicas=2, **adapter(box, "one"), **six_bit(box))
    assert {"big.N1.weights", *checks_of("chat", "chat.R2")} < passed(box.roll_out(lanes)["checks"])
    before = nodes(box)
    assert [box.ask(name, "Hi") for name in ("big", "a", "b")] == ["Hello there.", "from-a", "from-b"]
    box.roll_out(lanes | {"chat": lanes["chat"] | adapter(box, "two")})
    assert (greetings(box, "chat", 2), len(before), nodes(box)) == (["from-two"] * 2, 2, before)


@pytest.mark.drill
def test_an_ab_adopts_an_adapter_and_the_six_bit_cache_for_each_replica(either_box):
    box = either_box
    arms = {"new": {"lane": "chat", **adapter(box, "new", **FAST), "kv_cache": "e2m3"}}
    lane = vllm_lane(box, SLOW, replicas=2, **adapter(box, "old"), **six_bit(box) | {"kv_cache": ""})
    box.roll_out({"chat": lane}, arms=arms, ab=AB)
    result = box.run("ab", "--arms", "chat,new", "--adopt")
    assert {"chat.R2.kv_scales", "chat.R2.adapter.served"} < passed(result["arms"]["chat"]["checks"])
    assert checks_of("chat", "chat.R2") < passed(result["arms"]["new"]["checks"])
    assert (result["winner"], greetings(box, "chat", 2)) == ("new", ["from-new"] * 2)
    assert checks_of("chat", "chat.R2") < passed(result["adoption"]["checks"])


@pytest.mark.drill
def test_tuning_chooses_among_adapters_caches_and_counts_of_replicas(box):
    space = {"adapter": [adapter(box, "old")["adapter"], adapter(box, "new", **FAST)["adapter"]]}
    space |= {"kv_cache": ["e2m3"], "replicas": [2]}
    lane = vllm_lane(box, SLOW, adapter="./old", **six_bit(box) | {"kv_cache": ""})
    box.roll_out({"chat": lane}, ab=AB, tune={"space": space})
    result = box.run("tune", "--adopt")
    assert [trial["state"] for trial in result["trials"]].count("failed") == 0
    assert result["best"] == {"adapter": "./new", "kv_cache": "e2m3", "replicas": 2}
    assert checks_of("chat", "chat.R2") < passed(result["adoption"]["checks"])
    assert greetings(box, "chat", 2) == ["from-new"] * 2


def experiment(box, lanes, lane, command, *, adopt):
    """Roll out the lanes, and let `ab` or `tune` measure a faster script for one. Without `adopt`, for a round."""
    faster = script(**FAST, greeting="from-faster")
    tables = {"arms": {"faster": {"lane": lane, "env": {"FAKE": faster}}}, "ab": AB if adopt else ONE_ROUND}
    box.roll_out(lanes, **tables, tune={"lane": lane, "space": {"env.FAKE": [faster]}})
    flags = [*(["--arms", f"{lane},faster"] if command == "ab" else []), *(["--adopt"] if adopt else [])]
    result = box.run(command, *flags, code=0 if adopt else 3)
    assert gain_of(result) > 0
    return result


@pytest.mark.drill
@pytest.mark.parametrize(("command", "adopt"), [("ab", False), ("tune", True)])
def test_an_experiment_on_a_sleeping_lane_leaves_every_lane_able_to_wake(box, command, adopt):
    lanes = with_turns(box)
    lanes["a"]["env"]["FAKE"] = script(**SLOW, greeting="from-a")
    lanes["on"] = vllm_lane(box, replicas=2, **adapter(box, "one"), **six_bit(box))
    experiment(box, lanes, "a", command, adopt=adopt)
    said = [box.ask(name, "Hi") for name in ("b", "a", "on")]
    assert (said, box.status()["drift"]) == (["from-b", "from-faster" if adopt else "from-a", "from-one"], [])


@pytest.mark.drill
@pytest.mark.parametrize("command", ["ab", "tune"])
def test_an_experiment_leaves_the_other_lanes_replicas_and_nodes_running(box, workers, command):
    lanes = {"chat": vllm_lane(box, SLOW), "big": vllm_lane(box, **on_workers(box, workers)), **with_turns(box)}
    lanes["two"] = vllm_lane(box, replicas=2)
    result = experiment(box, lanes, "chat", command, adopt=False)
    assert [step for step in steps(result) if step.startswith(("stop big", "stop two"))] == []
    assert [box.ask(name, "Hi") for name in ("a", "b", "big", "two")] == ["from-a", "from-b", *["Hello there."] * 2]


@pytest.mark.drill
@pytest.mark.parametrize("command", ["ab", "tune"])
def test_an_experiment_boots_each_arm_on_every_node(box, workers, command):
    result = experiment(box, {"chat": vllm_lane(box, SLOW, **on_workers(box, workers))}, "chat", command, adopt=True)
    assert (result["decision"], box.ask(prompt="Hi")) == ("adopt", "from-faster")
    assert ["from-faster" in node.environ()["FAKE"] for node in nodes(box)] == [True, True]


@pytest.mark.drill
def test_an_arm_or_a_trial_boots_only_if_its_workers_pass_their_checks(box, workers):
    spread = on_workers(box, workers)
    space = {"workers": [spread["workers"]], "args.tp": [2]}
    tables = {"arms": {"spread": {"lane": "chat", **spread}}, "ab": ONE_ROUND, "tune": {"space": space}}
    box.roll_out({"chat": vllm_lane(box, SLOW)}, **tables)
    pids = box.pids()
    (workers[0].home / "hosted").mkdir(parents=True)
    (workers[0].home / "hosted" / "version").write_text("0.29.0")
    assert "it has version 0.29.0" in failed(box.run("ab", "--arms", "chat,spread", code=1))["chat.N1.image"]
    assert "it has version 0.29.0" in failed(box.run("tune", code=1))["chat.N1.image"]
    assert box.pids() == pids

    (workers[0].home / "hosted" / "version").unlink()
    result = box.run("ab", "--arms", "chat,spread", "--waive", "chat.N1.budget", "--reason", "a test", code=3)
    assert (result["arms"]["spread"]["gate"], nodes(box), box.ask()) == ("pass", [], "Paris.")


@pytest.mark.drill
def test_a_trial_whose_worker_fails_a_check_is_ruled_out_with_no_boot(box, workers):
    lane = vllm_lane(box, SLOW, **on_workers(box, workers))
    box.roll_out({"chat": lane}, ab=ONE_ROUND, tune={"space": {"context": [512]}})
    before = nodes(box)
    (workers[0].home / "hosted" / "version").write_text("0.29.0")
    (trial,) = box.run("tune")["trials"]
    assert (trial["state"], trial["reason"].partition(":")[0], nodes(box)) == ("ruled out", "chat.N1.image", before)


@pytest.fixture
def host(tmp_path):
    (tmp_path / "fleet").mkdir()
    with worker_boxes(tmp_path / "fleet", 1) as (made,):
        yield made


def apply_to(host, box, lanes, **tables):
    """Make the host serve these lanes at the box's URL, and return the checks of its rollout."""
    write_target(fleet={"hosts": {"h": host.entry | {"shape": str(box.shape(lanes, **tables))}}})
    assert box.run("fleet.apply")["changed"] == ["h"]
    assert box.run("fleet.plan", "--check")["hosts"]["h"]["action"] == "keep"
    return json.loads(max(box.evidence.glob("hosts/h/*.json")).read_text())["checks"]


@pytest.mark.drill
def test_a_fleets_host_gets_the_adapter_and_the_scales_for_replicas_and_lanes_on_demand(either_box, host):
    box = either_box
    lanes = {"chat": vllm_lane(box, replicas=2, **adapter(box, "one"), **six_bit(box)), **with_turns(box)}
    assert checks_of("chat", "chat.R2") < passed(apply_to(host, box, lanes))
    for name in ("one", "model"):
        (box.folder / name).rename(box.folder / f"{name}.away")
    assert [box.ask(name, "Hi") for name in "ab"] == ["from-a", "from-b"]
    host.run("restart", "--lane", "chat")
    assert greetings(box, "chat", 2) == ["from-one"] * 2
    for name in ("one", "model"):
        (box.folder / f"{name}.away").rename(box.folder / name)

    adapter(box, "one", greeting="from-again")
    assert box.run("fleet.apply")["changed"] == ["h"]
    assert greetings(box, "chat", 2) == ["from-again"] * 2


@pytest.mark.drill
def test_a_fleets_host_is_the_head_of_a_lane_with_workers(box, workers, host):
    lane = vllm_lane(box, **on_workers(box, workers), model=str(box.folder / "model"))
    assert "chat.N1.weights" in passed(apply_to(host, box, {"chat": lane}))
    assert (box.ask(), len(nodes(box))) == ("Paris.", 2)
    write_target(fleet={"hosts": {}})
    box.run("fleet.apply", "--yes")
    assert nodes(box) == []


@pytest.mark.drill
@pytest.mark.parametrize("command", ["ab", "tune"])
def test_an_experiment_on_a_fleets_host_has_its_files_and_leaves_the_host_as_the_target_has_it(box, host, command):
    Path("questions.csv").write_text("prompt,expect\nWhat is the capital of France?,Paris\n")
    new = adapter(box, "new", **FAST)
    tables = (
        {"arms": {"new": {"lane": "chat", **new}}} if command == "ab" else {"tune": {"space": {"adapter": ["./new"]}}}
    )
    apply_to(host, box, {"chat": vllm_lane(box, SLOW)}, ab=ONE_ROUND | {"questions": "questions.csv"}, **tables)
    asked = [command, "--yes", *(["--arms", "chat,new"] if command == "ab" else [])]
    assert "a copy that a fleet sent" in host.run(*asked, "--adopt", code=2)["error"]
    assert gain_of(host.run(*asked, code=3)) > 0
    assert (box.run("fleet.plan")["hosts"]["h"]["action"], box.ask(prompt="Hi")) == ("keep", "Hello there.")
