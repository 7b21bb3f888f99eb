import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from seatrial import tasks
from seatrial.base import paths
from seatrial.spec.board import Machine, read_machine
from tests.support.imports import loaded_by


def test_listing_tasks_loads_no_heavy_library():
    assert not loaded_by("import seatrial.tasks") & {"pydantic", "requests", "rich", "numpy", "aiohttp", "psutil"}


def test_a_script_runs_by_its_path():
    script = paths.packaged("scripts/run_rollout.py")
    assert f"python scripts/{script.name}" in subprocess.check_output([sys.executable, script, "--help"], text=True)


def test_another_board_is_refused_but_can_be_planned(box, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    if read_machine() != Machine():
        pytest.skip("this machine may be an Orin")
    assert "seatrial plan" in box.run("rollout", "--board", "orin", code=2)["error"]
    plan = box.run("plan", "--board", "orin")
    assert [change["service"] for change in plan["changes"]] == ["associate", "embed", "rerank", "gateway"]
    box.run("plan", "--board", "orin", "--check", code=1)
    assert box.run("doctor", "--board", "orin", code=1)["checks"][0]["verdict"] == "fail"
    assert not paths.home().exists()


@pytest.mark.parametrize(
    "argv",
    [["rollout", "--bogus"], ["logs", "--lines", "many"], ["plan", "--shape", "~nobody9/x"], ["accept"], ["logs"]],
)
def test_bad_input_exits_2(box, argv):
    assert box.text(*argv, code=2) == ""
    assert box.run(*argv, code=2)["exit_code"] == 2


@pytest.mark.parametrize(("typed", "completed"), [("fleet.a", "fleet.answer fleet.apply"), ("rollout --sh", "--shape")])
def test_bash_completes_tasks_and_flags(typed, completed):
    script = (
        'source <(seatrial --print-completion-script bash); COMP_WORDS=(seatrial $0); _complete_seatrial _ "${0##* }"'
    )
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    printed = subprocess.check_output(["bash", "-c", script + '; echo "${COMPREPLY[@]}"', typed], env=env, text=True)
    assert sorted(printed.split()) == completed.split()


@pytest.mark.parametrize("flag", ["--dry", "-T5"])
def test_a_flag_of_invoke_that_would_be_ignored_is_refused_and_is_not_offered(box, flag):
    assert "nothing was done" in box.run(flag, "rollout", "--shape", box.shape(), code=2)["error"]
    assert not paths.home().exists()
    assert "--dry" not in box.text("--help")


def test_help_shows_what_takes_a_value_and_a_command_that_works_without_a_clone(box):
    assert "Takes a number. The highest learning rate. Default: 0.0002." in " ".join(
        box.text("adapt", "--help").split()
    )
    printed = subprocess.check_output([sys.executable, "-m", "seatrial.scripts.show_status", "--help"], text=True)
    assert "python -m seatrial.scripts.show_status --json" in printed


def test_help_lists_every_command_once_with_the_everyday_ones_first(box):
    commands = re.findall(r"^  ([a-z][a-z.]+)  ", box.text("--help"), re.MULTILINE)
    assert sorted(commands) == sorted(tasks.namespace.task_names)
    assert commands[:3] == ["init", "plan", "rollout"]


@pytest.mark.parametrize("engine", ["vllm"], indirect=True)
def test_a_probes_task_passes_its_flags_and_its_exit_code_on(box, engine):
    url = engine.url
    result = box.run("needle", "--url", url, "--tokens", "300,400", "--no-wait", "--no-stream", "--config", "mine")
    assert [(cell["tokens"], cell["ttft_s"]) for cell in result["cells"]] == [(300, None), (400, None)]
    assert "Ask for at most" in box.run("load", "--url", url, "--prompt-tokens", "99999", code=2)["error"]


def test_calibrate_has_its_scripts_flags(box):
    assert "--import" in box.text("calibrate", "--help")
    assert "--out" in box.run("calibrate", "--model", "org/m", code=2)["error"]


def test_help_into_a_pipe_that_has_closed_gives_no_traceback(box):
    command = box.start("rollout", "--help")
    command.stdout.close()
    assert (command.stderr.read(), command.wait()) == ("", 0)
