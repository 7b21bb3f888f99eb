"""The `kubernetes` runtime on a real cluster, with the scripted engine. bench/kubernetes.py runs real llama.cpp."""

import json
import signal
import time
from pathlib import Path

import pytest
import requests

from seatrial.base.errors import BadInput, CouldNotRun
from seatrial.base.lease import LEASE_S
from seatrial.render.shapefile import load_shape
from seatrial.runtimes import kubernetes_fetch
from seatrial.scripts.fetch_shape import fetch_shape
from tests.support.box import failed, steps
from tests.support.cluster_node import NODE
from tests.support.fake_hub import COMMIT, fake_hub
from tests.support.servers import wait_until
from tests.support.targets import write_target
from tests.support.users import Users, mark_of, signing_lane

GPU = {"resources": {"nvidia.com/gpu": 1}}


@pytest.fixture
def elsewhere(monkeypatch, tmp_path):
    """Call it to go on as a second operator, whose machine has none of the first one's files."""

    def move():
        monkeypatch.setenv("SEATRIAL_HOME", str(tmp_path / "second" / "home"))
        monkeypatch.setenv("SEATRIAL_CACHE", str(tmp_path / "second" / "cache"))

    return move


def wait_for_line(process, text):
    next(line for line in process.stderr if text in line)


def test_secrets_are_secrets_no_check_of_this_machine_is_claimed_and_strangers_are_left_alone(box, monkeypatch):
    monkeypatch.setenv("SEATRIAL_API_KEY", "the-gateways-own-key")
    monkeypatch.setenv("LICENCE", "a-secret-$(HOME)")
    box.kubectl("create", "configmap", "theirs")
    box.kubectl("create", "service", "clusterip", "seatrial-lane-taken", "--tcp=80")
    lane = box.fake_lane({"needs": {"LICENCE": "a-secret-$(HOME)", "TEXT": "$(FAKE) $$"}}, secrets=["LICENCE"])
    lane["env"]["TEXT"] = "$(FAKE) $$"
    result = box.roll_out({"qwen2.5_x": lane}, kubernetes={"service_type": "NodePort"})
    record = json.loads(Path(result["record"]).read_text())
    assert ({"oom", "budget"} & {check["name"] for check in result["checks"]}, record.get("samples")) == (set(), None)
    shown = json.dumps(box.get("deployments,pods,jobs,services,leases")) + Path(result["transcript"]).read_text()
    assert "the-gateways-own-key" not in shown + json.dumps(box.get("configmaps"))
    port = box.get("service", "seatrial-gateway")["spec"]["ports"][0]["nodePort"]
    assert requests.get(f"http://{NODE}:{port}/v1/models").status_code == 401
    assert box.run("top", "--once")["box"] is None
    assert box.run("accept")["verdict"] == box.run("needle", "--tokens", "300", "--no-wait")["verdict"] == "pass"
    assert not box.run("plan", "--shape", box.folder / "scratch.toml")["has_changes"]
    for words in (["prune"], ["watch"], ["unit"], ["keys.add", "--name", "a"], ["ab", "--arms", "qwen2.5_x,x"]):
        assert box.run(*words, code=2)["error"]

    taken = box.roll_out({"qwen2.5_x": lane, "taken": box.fake_lane()}, kubernetes={"service_type": "NodePort"}, code=3)
    assert "The Service seatrial-lane-taken" in failed(taken)["boot taken"]
    box.run("down")
    left = [name for name in box.names("all,configmaps,secrets,networkpolicies") if "-release-" not in name]
    theirs = ["ConfigMap kube-root-ca.crt", "ConfigMap theirs", "Service seatrial-lane-taken"]
    assert left == sorted([*theirs, "ConfigMap seatrial-state"])


def test_a_candidate_with_no_room_replaces_its_lane_and_one_that_never_fits_stops_nothing(box, node):
    node.pretend_gpus(1)
    box.roll_out({"chat": signing_lane(box, "a", **GPU)}, gateway={"hold_s": 120})
    with Users(box.url) as users:
        second = box.roll_out({"chat": signing_lane(box, "b", **GPU)}, gateway={"hold_s": 120})
        assert "Insufficient nvidia.com/gpu" in Path(second["transcript"]).read_text()
        assert mark_of(users.settle()) == "b"
        box.run("restart", "--lane", "chat")
        pod = box.status()["lanes"]["chat"]["pod"]
        never = box.roll_out({"chat": signing_lane(box, "c", resources={"nvidia.com/gpu": 2})}, code=1)
        assert "Insufficient nvidia.com/gpu" in failed(never)["retry chat"]
        assert box.status()["lanes"]["chat"]["pod"] == pod
    assert users.failed() == []


def test_replicas_with_no_spare_gpu_are_replaced_one_at_a_time(box, node):
    node.pretend_gpus(2)
    box.roll_out({"chat": signing_lane(box, "one", **GPU)}, gateway={"hold_s": 0})
    with Users(box.url) as users:
        box.roll_out({"chat": signing_lane(box, "a", replicas=2, **GPU)}, gateway={"hold_s": 0})
        result = box.roll_out({"chat": signing_lane(box, "b", replicas=2, **GPU)}, gateway={"hold_s": 0})
    assert steps(result).index("accept") < steps(result).index("stop chat.R2")
    assert (users.failed(), mark_of(users.replies[-1])) == ([], "b")


def test_a_fleets_host_deploys_to_its_cluster_repairs_drift_and_takes_it_down_when_it_leaves(box):
    def applied(mark):
        shape = box.shape({"chat": signing_lane(box, mark)})
        write_target(fleet={"hosts": {"ops": {"shape": str(shape), "env": {"SEATRIAL_HOME": str(box.folder / "ops")}}}})
        return box.run("fleet.apply")["changed"], box.ask(prompt="Hello")

    assert [applied(mark) for mark in "aab"] == [(["ops"], "from-a"), ([], "from-a"), (["ops"], "from-b")]
    box.kubectl("delete", "deployments", "--all", "--cascade=foreground")
    assert box.run("fleet.plan")["hosts"]["ops"]["drift"]
    assert applied("b") == (["ops"], "from-b")
    write_target(fleet={"hosts": {}})
    box.run("fleet.apply", "--yes")
    assert box.names("deployments,services") == []


def test_a_second_operator_sees_the_lock_and_the_release_and_rolls_back_without_its_files(box, elsewhere):
    (questions := box.folder / "questions.csv").write_text("prompt,expect\nWhat is the capital of France?,Paris\n")
    first = box.roll_out({"chat": signing_lane(box, "a", accept={"needle_tokens": [], "questions": str(questions)})})
    rollout = box.start("rollout", "--shape", box.shape({"chat": signing_lane(box, "b", {"boot_s": 15})}))
    wait_for_line(rollout, "boot chat")
    elsewhere()
    assert box.run("status")["release"] is None
    box.run("attach", "--context", "admin", "--namespace", box.namespace)
    assert "locked by" in box.run("down", code=3)["error"]
    assert box.run("status", code=3)["release"] == first["release"]
    assert (rollout.communicate(), rollout.returncode)[1] == 0
    for name in ("questions.csv", "fake.gguf", "scratch.toml"):
        (box.folder / name).unlink()
    assert "chat.questions" in {check["name"] for check in box.run("rollback")["checks"]}
    assert (box.status()["release"], box.ask(prompt="Hello")) == (first["release"], "from-a")


def test_a_driver_that_slept_past_its_lock_changes_nothing_more(box, elsewhere):
    box.roll_out({"chat": signing_lane(box, "a")})
    sleeper = box.start("rollout", "--shape", box.shape({"chat": signing_lane(box, "b")}))
    wait_for_line(sleeper, "accept")
    sleeper.send_signal(signal.SIGSTOP)
    time.sleep(LEASE_S + 1)
    elsewhere()
    live = box.roll_out({"chat": signing_lane(box, "c")})
    sleeper.send_signal(signal.SIGCONT)
    assert "lost the cluster's lock" in "".join(sleeper.communicate())
    assert (box.status()["release"], box.ask(prompt="Hello")) == (live["release"], "from-c")


def test_kubernetes_restarts_a_lane_and_the_gateway_and_a_pod_replaced_in_the_checks_fails_them(box):
    live = box.roll_out({"chat": signing_lane(box, "a")})
    box.kubectl("delete", "pods", "--all")
    wait_until(lambda: box.start("status").wait() == 0)
    assert box.ask() == "Paris."
    assert "Listening" in box.run("logs", "--lane", "gateway")["logs"]["gateway"]

    lanes = {"chat": signing_lane(box, "b"), "slow": box.fake_lane({"ttft_s": 20})}
    rollout = box.start("rollout", "--shape", box.shape(lanes), "--json")
    wait_for_line(rollout, "chat.known_answer.1")
    box.kubectl("delete", "pod", candidate_of(box))
    result = json.loads(rollout.communicate()[0])
    assert (failed(result), result["live"]) == ({"chat.stayed_up": "it restarted during the checks"}, live["release"])


def candidate_of(box):
    pods = [pod["metadata"] for pod in box.get("pods")["items"]]
    return next(pod["name"] for pod in pods if pod["annotations"]["seatrial/instance"] == "chat.B")


def test_a_missing_image_and_a_missing_model_are_found_before_anything_changes(box, monkeypatch):
    live, pods = box.roll_out(), box.names("pods")
    with fake_hub(NODE) as hub:
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        hub.add("org/gated", {"config.json": {}, "model.safetensors": b"weights"})
        hub.gated.add("org/gated")
        for keys, cause in (({"image": "localhost/none:1"}, "ImagePullBackOff"), ({"model": "org/gated"}, "HF_TOKEN")):
            result = box.roll_out({"chat": box.fake_lane(engine="vllm", **{"model": "./fake.gguf"} | keys)}, code=3)
            assert cause in failed(result)["fetch"]
    assert (box.status()["release"], box.names("pods")) == (live["release"], pods)


def test_the_printed_manifests_download_and_serve_by_themselves(box, monkeypatch):
    with fake_hub(NODE) as hub:
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        hub.add("org/model", {"config.json": {}, "model.safetensors": b"weights", "onnx/model.onnx": 10**9})
        hub.add("org/model-GGUF", {"model-q4_0.gguf": b"GGUF 4", "model-q8_0.gguf": 10**9})
        lanes = {"chat": box.fake_lane(engine="vllm", model="org/model", replicas=2)}
        lanes["small"] = box.fake_lane(model="org/model-GGUF", quantization="q4_0")
        (box.folder / "all.yaml").write_text(box.text("manifests", "--shape", box.shape(lanes)))
        box.kubectl("apply", "-f", box.folder / "all.yaml")
        box.kubectl("wait", "--for=condition=Complete", "--timeout=120s", "jobs", "--all")
    box.kubectl("wait", "--for=condition=Available", "--timeout=120s", "deployments", "--all")
    wait_until(lambda: box.get("endpoints", "seatrial-gateway").get("subsets"))
    time.sleep(2)
    assert (box.ask("chat"), box.ask("small")) == ("Paris.", "Paris.")
    volume = box.node.folder / "volumes" / box.namespace
    files = {path.name: path.read_bytes() for path in volume.glob("[gh]*/**/*") if path.is_file()}
    assert files == {
        "config.json": b"{}",
        "model.safetensors": b"weights",
        "main": COMMIT.encode(),
        "q4_0.gguf": b"GGUF 4",
    }


def test_a_volume_that_cannot_be_mounted_ends_the_fetch(box, monkeypatch):
    source = {
        "hostPath": {"path": "/nowhere", "type": "Directory"},
        "claimRef": {"namespace": box.namespace, "name": "own"},
    }
    modes, size = {"accessModes": ["ReadWriteOnce"]}, {"storage": "1Gi"}
    for kind, spec in (
        ("PersistentVolume", source | {"capacity": size}),
        ("PersistentVolumeClaim", {"resources": {"requests": size}}),
    ):
        box.kubectl(
            "create",
            "-f",
            "-",
            given={"apiVersion": "v1", "kind": kind, "metadata": {"name": "own"}, "spec": spec | modes},
        )
    monkeypatch.setattr(kubernetes_fetch, "PLACE_TIMEOUT_S", 25)
    with pytest.raises(CouldNotRun, match="its volume was not mounted"):
        fetch_shape(load_shape(box.shape(kubernetes={"claim": "own"})))
    with pytest.raises(BadInput, match="is ReadWriteOnce, and that cannot change"):
        fetch_shape(load_shape(box.shape(kubernetes={"claim": "own", "access_mode": "ReadWriteMany"})))
