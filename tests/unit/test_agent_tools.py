import os
import signal
import time
from pathlib import Path

import psutil
import pytest

from seatrial.agents.tools import AgentTools
from seatrial.base import paths
from seatrial.base.errors import BadInput, CheckFailed
from seatrial.fleet.detached import progress_of
from seatrial.scripts.follow_apply import follow_apply
from seatrial.scripts.reconcile_fleet import detach_reconcile, reconcile_fleet
from seatrial.scripts.show_evidence import show_evidence


def test_an_old_plan_is_refused_even_if_nothing_has_changed(railway, monkeypatch):
    railway.declare({"api": {"image": "api:1"}})
    tools, now = AgentTools(Path("mission.target.toml"), allow_changes=True), time.time
    plan_id = tools.fleet_plan()["plan_id"]
    monkeypatch.setattr(time, "time", lambda: now() + 31 * 60)
    with pytest.raises(CheckFailed, match="over 30 minutes old"):
        tools.mission_reconcile(plan_id)
    assert not paths.home().exists()


def test_a_detached_apply_that_is_killed_is_never_shown_as_running_or_passed(railway):
    def kill(handler, call):
        (apply,) = [child for child in psutil.Process().children() if "--plan=/dev/stdin" in child.cmdline()]
        os.kill(apply.pid, signal.SIGKILL)

    railway.declare({"api": {"image": "api:1"}})
    railway.faults["Create"] = kill
    started = detach_reconcile()
    assert (started.state, progress_of(started.run, 60).state, follow_apply().exit_status()) == ("running", "died", 3)


def test_a_record_that_was_edited_is_not_shown(railway):
    railway.declare({"api": {"image": "missing"}})
    record = reconcile_fleet().transcript.with_suffix(".json")
    assert show_evidence(str(record)).record["verdict"] == "fail"
    record.write_text(record.read_text().replace('"fail"', '"pass"'))
    assert (show_evidence().runs, len(show_evidence().problems)) == ([], 1)
    with pytest.raises(BadInput, match="cannot be trusted"):
        show_evidence(record.name)
