"""Real Ray on the layout of docs/runpod.md. The stand-in for RunPod runs each pod's command, on a private network."""

import shlex
import subprocess
import tempfile
from importlib.util import find_spec
from pathlib import Path

import psutil
import pytest

from seatrial.scripts.plan_fleet import plan_fleet
from seatrial.scripts.reconcile_fleet import reconcile_fleet
from tests.support.box import unavailable
from tests.support.fake_runpod import private_network
from tests.support.pod_network import pod_network, shell
from tests.support.servers import free_port, wait_until
from tests.support.sshd import sshd
from tests.support.targets import queue, write_target

pytestmark = pytest.mark.drill

HEAD, TOKEN = "10.65.0.2", "ray-token-0123456789abcdef"
HEAD_ENV = {"GRPC_ENABLE_FORK_SUPPORT": "0", "RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": TOKEN}


@pytest.fixture
def pods(runpod, tmp_path, monkeypatch):
    if not find_spec("ray"):
        unavailable("ray is not installed")
    monkeypatch.setenv("RAY_AUTH_TOKEN", TOKEN)
    monkeypatch.setattr("seatrial.fleet.pod_provider.POLL_S", 1)
    short = tempfile.TemporaryDirectory(prefix="", ignore_cleanup_errors=True)  # its sockets' paths are limited
    with short as folder, pod_network(Path(folder)) as network, sshd(tmp_path / "sshd") as server:
        network.start("other_0")
        network.attach("other_0", HEAD)
        runpod.pods["other_0"] |= {"globalNetworking": private_network(HEAD), "ports": ["22/tcp"]}
        python = tmp_path / "python-on-the-head"  # sshd itself is on this machine's loopback
        python.write_text(f'#!/bin/sh\nexec {shlex.join(network.inside("other_0", {}))} python3 "$@"\n')
        python.chmod(0o755)

        def start_head(*flags):
            network.run(
                "other_0",
                ["ray", "start", "--head", "--num-cpus=0", "--include-dashboard=false", "--block", *flags],
                HEAD_ENV,
            )
            wait_until(lambda: "runtime started" in (Path(folder) / "other_0.log").read_text(), 180)

        def start_worker(pod):
            network.start(pod["id"])
            network.run(pod["id"], pod["entrypoint"] + pod["cmd"], pod["env"])
            network.attach(pod["id"], pod["globalNetworking"]["ip"])

        def declare(join_within="3m", **keys):
            ray = {"head": "other_0.runpod.internal:6379", "ssh": server.destination, "ssh_args": server.ssh_args}
            ray |= {"python": str(python), "join_within": join_within}
            runpod.declare(
                **{"image": "worker:1", "global_networking": True, "secrets": ["RAY_AUTH_TOKEN"], "ray": ray} | keys
            )

        runpod.on_create, runpod.on_terminate = start_worker, lambda pod: network.end(pod["id"])
        runpod.network, runpod.start_head, runpod.workers = network, start_head, declare
        runpod.sshd = server
        yield runpod


def test_rented_workers_join_and_run_a_wave(pods, box, monkeypatch):
    pods.workers()
    assert "nothing listens" in plan_fleet().refusals[0]
    pods.start_head("--node-ip-address", HEAD)
    applied = reconcile_fleet()
    assert (applied.verdict, applied.checks[0].detail.count("joined Ray")) == ("pass", 2), applied.text()

    write_target(queue={"q": queue("time.sleep(1); out(loss=1)", grid={"x": list(range(12))})})
    port, head_network = free_port(), f"--net=/proc/{pods.network.holders['other_0'].pid}/ns/net"
    sshd_on_the_head = shlex.join(["nsenter", head_network, pods.sshd.args[0], "-i", "-f", str(pods.sshd.args[3])])
    forward = ["-N", "-L", f"127.0.0.1:{port}:{HEAD}:10001", f"-oProxyCommand={sshd_on_the_head}"]
    with subprocess.Popen(["ssh", *pods.sshd.ssh_args, *forward, pods.sshd.destination]) as tunnel:
        try:
            wait_until(lambda: any(one.status == "LISTEN" for one in psutil.Process(tunnel.pid).net_connections()))
            monkeypatch.setenv("RAY_AUTH_MODE", "token")
            assert box.run("wave", "--address", f"ray://127.0.0.1:{port}")["done"] == 12  # the head has no CPU
        finally:
            tunnel.terminate()


def test_a_head_that_no_worker_could_join_is_refused(pods, monkeypatch):
    pods.start_head()
    pods.workers()
    assert f"--node-ip-address {HEAD}" in plan_fleet().refusals[0]
    pods.workers(secrets=[])
    assert "Ray's token" in plan_fleet().refusals[0]
    pods.workers()
    monkeypatch.setenv("RAY_AUTH_TOKEN", "another-token-0123456789")
    assert "Ray's token" in plan_fleet().refusals[0]


def test_a_worker_that_reaches_the_head_but_cannot_be_reached_is_ended(pods):
    """Ray lists such a node for a while. It is what the pods of an outside head were."""
    pods.start_head("--node-ip-address", HEAD)
    pods.workers(join_within="45s")
    only_replies = "ip rule add to 10.65.0.11 dport 1024-65534 sport 32768-65534 blackhole"
    shell(pods.network.holders["other_0"].pid, only_replies)
    applied = reconcile_fleet()
    assert (applied.verdict, pods.made, pods.ours()) == ("fail", 1, [])
    assert "runtime started" in (pods.network.folder / "pod_1.log").read_text()
