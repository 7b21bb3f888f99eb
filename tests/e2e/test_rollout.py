"""The driver, in both runtimes, with scripted engines."""

import json
import os
import signal
import subprocess
from pathlib import Path

import pytest
import requests

from seatrial.base import paths
from seatrial.base.paths import release_folder
from seatrial.client.api import is_healthy
from seatrial.render.shapefile import load_shape
from seatrial.runtimes import process
from seatrial.scripts.fetch_shape import fetch_shape
from seatrial.scripts.render_compose import render_compose
from tests.support.box import failed
from tests.support.servers import free_port, wait_until

ODD = '$HOME ${X:-y} $$ "q" \'q\' \\ a\nb {"k": [1]} é'


def test_odd_text_and_secrets_reach_the_engine_but_not_the_evidence(either_box, monkeypatch):
    box = either_box
    monkeypatch.setenv("MY_PASS", "pa$$ 'word")
    monkeypatch.setenv("LLAMA_ARG_CTX_SIZE", "1")
    lane = box.fake_lane(args={"odd": ODD}, env={"ODD": ODD}, secrets=["MY_PASS"])
    box.roll_out({"chat": lane})

    pid = box.pids()["chat"]
    assert Path(f"/proc/{pid}/cmdline").read_text().split("\0")[-2] == ODD
    env = Path(f"/proc/{pid}/environ").read_text().split("\0")
    assert {f"ODD={ODD}", "MY_PASS=pa$$ 'word"} < set(env)
    assert "LLAMA_ARG_CTX_SIZE=1" not in env
    stored = [path for folder in (box.evidence, paths.home()) for path in folder.rglob("*") if path.is_file()]
    assert not [path for path in stored if "'word" in path.read_text(errors="replace")]


def test_a_lane_that_exits_is_noticed_at_once_and_quoted(either_box):
    box = either_box
    cause = "ValueError: No available memory for the cache blocks."
    lane = box.fake_lane({"die_in_boot": cause}, engine="vllm", boot_timeout_s=86400)
    detail = failed(box.roll_out({"first": box.fake_lane(), "chat": lane}, boot_order=["first", "chat"], code=1))
    assert cause in detail["boot chat"]
    assert "Raise memory_fraction" in detail["boot chat"]
    assert box.run("down")["stopped"] == []


def test_a_lane_that_hangs_times_out(box):
    lane = box.fake_lane({"boot_s": 3600}, boot_timeout_s=1)
    assert "boot_timeout_s" in failed(box.roll_out({"chat": lane}, code=1))["retry chat"]


@pytest.mark.parametrize(
    ("script", "check"), [({"context": 512}, "chat.context"), ({"answer": "Lyon"}, "chat.known_answer.1")]
)
def test_a_wrong_lane_fails_its_check(box, script, check):
    result = box.roll_out({"chat": box.fake_lane(script)}, code=1)
    assert list(failed(result)) == [check]
    assert json.loads(Path(result["record"]).read_text())["verdict"] == "fail"


def test_a_key_guards_the_gateway_and_is_never_dropped_by_accident(box, monkeypatch):
    box.roll_out()
    before = box.pids()
    monkeypatch.setenv("SEATRIAL_API_KEY", "open-sesame")
    assert "$SEATRIAL_API_KEY" in box.roll_out()["curl"]
    assert requests.get(f"{box.url}/v1/models").status_code == 401
    assert box.pids()["chat"] == before["chat"]
    monkeypatch.delenv("SEATRIAL_API_KEY")
    assert "has a key" in box.roll_out(code=2)["error"]


def test_a_plain_compose_up_boots_in_order(compose_box, compose_command):
    box = compose_box
    fetch_shape(load_shape(box.shape()))  # builds the gateway's image, for which Compose would need buildx
    lanes = {"a": box.fake_lane(), "b": box.fake_lane({"boot_s": 1})}
    file = render_compose(load_shape(box.shape(lanes, boot_order=["b", "a"])), box.folder / "out").path
    compose = [*compose_command, "--file", file]
    try:
        subprocess.run([*compose, "up", "--detach"], check=True, capture_output=True)
        ids = subprocess.check_output([*compose, "ps", "--quiet"], text=True).split()
        containers = json.loads(subprocess.check_output(["docker", "inspect", *ids]))
        state = {each["Config"]["Labels"]["com.docker.compose.service"]: each["State"] for each in containers}
        first_healthy = next(probe["End"] for probe in state["b"]["Health"]["Log"] if probe["ExitCode"] == 0)
        assert first_healthy < state["a"]["StartedAt"] < state["gateway"]["StartedAt"]
        wait_until(lambda: is_healthy(f"{box.url}/health"))
        assert box.ask("a") == "Paris."
        assert box.run("down")["stopped"] == ["gateway", "a", "b"]
    finally:
        subprocess.run([*compose, "down", "--timeout", "1"], check=True, capture_output=True)


def test_a_lane_that_dies_after_its_own_checks_fails_the_rollout(box):
    port = free_port()
    lanes = {"one": box.fake_lane(), "two": box.fake_lane({"ttft_s": 3}, port=port)}
    driver = box.start("rollout", "--shape", box.shape(lanes), "--json")
    wait_until(
        lambda: is_healthy(f"{box.url}/health") and requests.get(f"http://127.0.0.1:{port}/seen").json()["received"]
    )
    os.kill(process.observe("one")["one"].pid, signal.SIGKILL)
    assert list(failed(json.loads(driver.communicate()[0]))) == ["one.stayed_up"]


def test_a_container_edited_by_hand_is_drift(compose_box, compose_command):
    box = compose_box
    file = release_folder(box.roll_out()["release"]) / "compose.yaml"
    file.write_text(file.read_text().replace('"--metrics"', '"--by-hand"'))
    subprocess.run([*compose_command, "--file", file, "up", "--detach", "--no-deps", "chat"], check=True)
    assert box.run("status", code=1)["drift"] == ["chat: its argv is not the release's"]
    assert "chat.release" in failed(box.run("accept", code=1))
    box.roll_out()
    assert box.run("status")["drift"] == []
