"""Flags as people type them, checked against lines of each engine's real help."""

import os
from pathlib import Path

import pytest

from seatrial.checks import engine_checks
from seatrial.engines import ENGINES
from seatrial.engines.flag_list import flag_problem, read_flag_list
from tests.support.box import failed, steps
from tests.support.memory import memory_box

DATA = Path(__file__).parents[1] / "data"


def problem(engine, **args):
    listed, words = read_flag_list((DATA / f"{engine}-flags.txt").read_text()), ENGINES[engine].render_args(args)
    return flag_problem(words, listed, ENGINES[engine].COMMAND_LINE, has_plugins=False)


@pytest.mark.parametrize(
    ("engine", "key", "value", "words"),
    [
        ("llamacpp", "ngl", 99, "-ngl 99"),
        ("llamacpp", "np", 2, "-np 2"),
        ("llamacpp", "t", -1, "-t -1"),
        ("llamacpp", "fa", True, "-fa on"),
        ("llamacpp", "fa", False, "-fa off"),
        ("llamacpp", "fa", "auto", "-fa auto"),
        ("llamacpp", "kvo", False, "--no-kv-offload"),
        ("llamacpp", "nkvo", True, "-nkvo"),
        ("llamacpp", "cache_ram", 0, "--cache_ram 0"),
        ("llamacpp", "mmap", False, "--no-mmap"),
        ("vllm", "tp", 2, "-tp 2"),
        ("vllm", "ep", False, "--no-enable-expert-parallel"),
        ("vllm", "cc.mode", 3, "-cc.mode 3"),
        ("vllm", "kv-cache-dtype", "fp8-e4m3", "--kv-cache-dtype fp8-e4m3"),  # left to its parser
        ("vllm", "O3", True, "-O3"),
        ("vllm", "max_num_seqs", 2, "--max_num_seqs 2"),
        ("vllm", "kv-cache-memory", "2G", "--kv-cache-memory 2G"),  # argparse takes the start of a flag
        ("vllm", "speculative-config.method", "ngram", "--speculative-config.method ngram"),
        ("vllm", "chat-template", "-x", "--chat-template=-x"),
        ("vllm", "allowed-media-domains", ["a", "b"], "--allowed-media-domains a b"),
    ],
)
def test_a_sound_flag_renders_as_its_engine_takes_it(engine, key, value, words):
    assert " ".join(ENGINES[engine].render_args({key: value})) == words
    assert problem(engine, **{key: value}) is None


@pytest.mark.parametrize(
    ("engine", "key", "value", "message"),
    [
        ("llamacpp", "--ngl", 99, "no flag --ngl. Did you mean -ngl?"),
        ("llamacpp", "thread", 2, "Did you mean --threads?"),
        ("llamacpp", "tp", 2, "no flag --tp"),
        ("llamacpp", "flash-attn", True, "needs a value: [on|off|auto]"),
        ("llamacpp", "flash-attn", False, "flash-attn takes a value: [on|off|auto]"),
        ("llamacpp", "mmap", "true", "takes no value"),
        ("vllm", "max-num-sequences", 2, "Did you mean --max-num-seqs?"),
        ("vllm", "max-num", 2, "no flag --max-num"),
        ("vllm", "max-num-seqs", [1, 2], "takes one value"),
        ("llamacpp", "nkvo", False, "Leave it out"),
        ("vllm", "ngl", 99, "no flag --ngl"),
        ("vllm", "enforce-eager", "true", "takes no value"),
        ("vllm", "tool-call-parser", "hermez", "Did you mean 'hermes'?"),
        ("vllm", "dtype", "bf16", "Did you mean 'bfloat16'?"),
    ],
)
def test_a_wrong_flag_is_named_with_its_fix(engine, key, value, message):
    assert message in problem(engine, **{key: value})


@pytest.fixture
def box(tmp_path, monkeypatch):
    monkeypatch.setenv("SEATRIAL_CACHE", str(tmp_path / "cache"))
    with memory_box(tmp_path) as in_memory:
        yield in_memory


def lane_on(box, script, **args):
    Path("engine").write_text(f'#!/bin/sh\necho "$*" >> {box.folder}/asked\n{script}\n')
    Path("engine").chmod(0o755)
    os.utime("engine", (1, 1))
    return {"chat": box.fake_lane(args=args) | {"command": ["./engine"]}}


LLAMACPP = f"""case "$*" in
  --help) cat {DATA}/llamacpp-flags.txt;;
  *"--threads many"*) echo 'error while handling argument "--threads": stoi'; exit 1;;
esac"""


def test_a_wrong_flag_fails_plan_doctor_and_rollout_and_stops_nothing(box):
    box.roll_out(lane_on(box, LLAMACPP, ngl=99, np=1, t=2, fa=True))
    pids, shape = box.pids(), box.shape(lane_on(box, LLAMACPP, thread=2, **{"--np": 2}))
    for command in ("plan", "doctor", "rollout"):
        result = box.run(command, "--shape", shape, code=1)
        detail = failed({"checks": result.get("refusals") or result["checks"]})["chat.flags"]
        assert "lanes.chat.args.thread: the engine has no flag" in detail
        assert "Did you mean -np?" in detail
    assert "stoi" in failed(box.roll_out(lane_on(box, LLAMACPP, threads="many"), code=1))["chat.flags"]
    assert (steps(result), box.pids()) == (["preflight"], pids)


@pytest.mark.parametrize("script", ["exit 1", "echo '--port N  a wrapper of mine'", "exec sleep 60"])
def test_an_engine_that_cannot_list_its_flags_is_not_judged_and_never_given_the_lanes(box, monkeypatch, script):
    monkeypatch.setattr(engine_checks, "TIMEOUT_S", 0.5)
    result = box.roll_out(lane_on(box, script, anything=1))
    assert "Not judged: chat.flags" in Path(result["transcript"]).read_text()
    assert Path("asked").read_text() == "--help\n"


def test_the_engine_is_asked_once_and_a_stored_list_rejects_nothing(box):
    listing = Path("flags").absolute()
    listing.write_text((DATA / "llamacpp-flags.txt").read_text())
    lanes = lane_on(box, f"cat {listing}", threads=2, log_file="/live.log")
    for _ in range(2):
        box.run("doctor", "--shape", box.shape(lanes))
    assert [line.split()[-1] for line in Path("asked").read_text().splitlines()] == ["--help", "--help"]
    assert "/live.log" not in Path("asked").read_text()  # parsing that flag would empty the file
    listing.write_text(listing.read_text() + "--added-by-an-upgrade N\n")
    box.run("doctor", "--shape", box.shape(lane_on(box, f"cat {listing}", added_by_an_upgrade=1)))


def test_an_engine_too_old_for_seatrials_own_flags(box):
    lanes = lane_on(box, f"grep -v metrics {DATA}/llamacpp-flags.txt", threads=2)
    assert "lacks --metrics" in failed(box.roll_out(lanes, code=1))["chat.flags"]


def test_a_variable_that_the_engine_refuses_fails_and_an_odd_exit_is_no_pass(box):
    refuses = 'echo "error while handling environment variable LLAMA_ARG_THREADS: stoi"; exit 1'
    assert "Fix the variable" in failed(box.roll_out(lane_on(box, refuses, threads=2), code=1))["chat.flags"]
    crashes = f'[ "$*" = --help ] && exec cat {DATA}/llamacpp-flags.txt; exit 139'
    assert (
        "did not parse"
        in box.run("doctor", "--shape", box.shape(lane_on(box, crashes, threads=2)))["not_judged"]["chat.flags"]
    )
