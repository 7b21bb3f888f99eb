"""Lanes' logs are bounded and private, and no secret leaves the box through them or through the evidence."""

import os
import stat
import subprocess
import sys
from pathlib import Path

import psutil
import requests

from seatrial.base import paths
from tests.support.servers import free_port, wait_until

MIB = 2**20


def print_in_lane(port, text, times=1):
    requests.post(f"http://127.0.0.1:{port}/print", json={"text": text, "times": times}).raise_for_status()


def test_logs_mask_what_a_lane_printed_though_this_shell_lacks_it(either_box, monkeypatch):
    box, said = either_box, "using zq7zq7-listed, then 'zq7zq7-proxy' at http://me:zq7zq7-other@host"
    monkeypatch.setenv("LISTED", "zq7zq7-listed")
    keys = {"secrets": ["LISTED"], "env": {"HTTPS_PROXY": "http://me:zq7zq7-proxy@127.0.0.1:9"}}
    box.roll_out({"chat": box.fake_lane({"log": said}, **keys)})
    monkeypatch.delenv("LISTED")
    masked = "using [secret], then '[secret]' at http://me:[secret]@host\n"
    assert masked in box.run("logs")["logs"]["chat"]
    with box.start("logs", "--lane", "chat", "--follow") as follower:
        line = follower.stdout.readline()
        tail = psutil.Process(follower.pid).children()
        follower.terminate()
    assert line == masked
    assert not psutil.wait_procs(tail, timeout=30)[1]


def test_once_the_lane_is_dead_a_known_kind_of_token_is_masked_and_logs_says_what_it_cannot_mask(box, monkeypatch):
    monkeypatch.setenv("LISTED", token := "hf_" + "zq7" * 10)
    box.roll_out({"chat": box.fake_lane({"log_env": "LISTED"}, secrets=["LISTED"])})
    monkeypatch.delenv("LISTED")
    lane = psutil.Process(box.pids()["chat"])
    lane.kill()
    wait_until(lambda: not lane.is_running() or lane.status() == psutil.STATUS_ZOMBIE)
    stdout, stderr = box.start("logs").communicate()
    assert ("LISTED=[secret]" in stdout, token in stdout, "LISTED cannot be masked" in stderr) == (True, False, True)


def test_a_proxys_password_reaches_neither_the_terminal_nor_the_evidence(box):
    box.roll_out()
    env = {"HTTPS_PROXY": "http://me:zq7zq7-one@127.0.0.1:9", "http_proxy": "me:zq7zq7-two@127.0.0.1:9"}
    shape = box.shape({"chat": box.fake_lane(env=env)})
    printed = "".join(text for task in ("plan", "rollout") for text in box.start(task, "--shape", shape).communicate())
    stored = "".join(file.read_text() for file in box.evidence.iterdir())
    assert "HTTPS_PROXY" in stored
    assert "zq7zq7" not in printed + stored


def test_logs_are_private_even_those_of_an_earlier_seatrial(box):
    earlier = paths.home() / "logs" / "gone.log"
    earlier.parent.mkdir(parents=True)
    earlier.touch(0o644)
    box.roll_out()
    assert {stat.S_IMODE(file.stat().st_mode) for file in earlier.parent.iterdir()} == {0o600}


def test_a_log_is_appended_to_and_bounded_while_its_lane_runs(box):
    port, log = free_port(), paths.home() / "logs" / "chat.log"
    box.roll_out({"chat": box.fake_lane(port=port)})
    print_in_lane(port, "x" * 999, 1000)
    os.truncate(log, 0)
    print_in_lane(port, "after the truncation")
    assert log.read_text() == "after the truncation\n"

    print_in_lane(port, "y" * 999, 100_000)
    wait_until(lambda: sum(file.stat().st_size for file in log.parent.glob("chat.*")) <= 40 * MIB, 20)
    print_in_lane(port, "the last line")
    assert box.run("logs", "--lines", 3)["logs"]["chat"].splitlines()[::2] == ["y" * 999, "the last line"]

    trimmers = [each for each in psutil.process_iter(["cmdline"]) if str(log) in (each.info["cmdline"] or [])]
    os.kill(box.pids()["chat"], 9)
    assert trimmers
    wait_until(lambda: not any(each.is_running() and each.status() != psutil.STATUS_ZOMBIE for each in trimmers))


def test_the_end_of_a_log_with_a_huge_hole_is_read_in_little_memory(box):
    box.roll_out()
    with Path(paths.home(), "logs", "gateway.log").open("r+b") as log:
        trimmers = [each for each in psutil.process_iter(["cmdline"]) if log.name in (each.info["cmdline"] or [])]
        for trimmer in trimmers:  # as for a lane that an earlier Seatrial started
            trimmer.kill()
        log.seek(3000 * MIB)
        log.write(b"one\ntwo\n")
    limited = ["prlimit", f"--data={1000 * MIB}", sys.executable, "-m", "seatrial", "logs", "--lane", "gateway"]
    assert subprocess.check_output([*limited, "--lines", "20"], text=True) == "one\ntwo\n"
