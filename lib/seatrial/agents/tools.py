"""The tools that an agent gets. Each runs the script of its task, and returns what that prints with --json.

The target file is chosen when the server starts, and no tool takes another: such a file names programs to run and
addresses to send tokens to.
"""

import json
import threading
import time
import uuid
from dataclasses import dataclass, field
from pathlib import Path
from subprocess import PIPE
from typing import Annotated, Any

from pydantic import Field

from seatrial.base import runner
from seatrial.base.errors import BadInput, CheckFailed, CouldNotRun, SeatrialError
from seatrial.fleet import detached
from seatrial.fleet.plan import require_applicable
from seatrial.fleet.targetfile import load_target

FRESH_S, KEPT_PLANS, SCRIPT_TIMEOUT_S = 30 * 60, 20, 900

# Under the minute after which many clients give up on a call.
WaitSeconds = Annotated[float, Field(ge=0, le=50, description="How long to wait for the run to end before returning.")]


@dataclass
class AgentTools:
    target: Path
    allow_changes: bool
    _plans: dict[str, tuple[float, dict[str, Any]]] = field(default_factory=dict)  # by id, with its time
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def status(self) -> dict[str, Any]:
        """Show this box's live release, the state of each lane, any drift, and the watcher's last events."""
        return _run_script("show_status")

    def plan(
        self,
        shape: Annotated[str, Field(description="A shape's name or path. Default: the board's shape.")] = "",
        board: Annotated[str, Field(description="Plan this board's default shape. Default: detected.")] = "",
        arm: Annotated[str, Field(description="An arm of the shape to apply.")] = "",
        runtime: Annotated[str, Field(description="compose, process or kubernetes. Default: the shape's.")] = "",
    ) -> dict[str, Any]:
        """Show what a rollout of a shape would stop, start and keep on this box, and whether it fits."""
        return _run_script("plan_rollout", shape=shape, board=board, arm=arm, runtime=runtime)

    def fleet_plan(self) -> dict[str, Any]:
        """Show what the fleet's hosts, pods and Railway services need in order to match the target file.

        Pass the result's `plan_id` to mission_reconcile to apply it. `removals` lists what that would take away, and
        `refusals` why it cannot be applied.
        """
        began, plan, plan_id = time.time(), _run_script("plan_fleet", target=self.target), uuid.uuid4().hex[:16]
        with self._lock:
            self._plans = dict([*self._plans.items(), (plan_id, (began, plan))][-KEPT_PLANS:])
        return {"plan_id": plan_id, "changes_allowed": self.allow_changes} | plan

    def fleet_status(self) -> dict[str, Any]:
        """Show whether each host, pod and Railway service matches the target file, and how the wave stands."""
        return _run_script("show_fleet", target=self.target)

    def evidence(
        self,
        run: Annotated[str, Field(description='Follow this run of mission_reconcile, or the "last".')] = "",
        record: Annotated[str, Field(description="Return this whole record, by its name in the list.")] = "",
        kind: Annotated[str, Field(description="List only this kind of run, such as fleet or rollout.")] = "",
        limit: Annotated[int, Field(ge=1, le=200, description="How many runs to list.")] = 20,
        wait_s: WaitSeconds = 30,
    ) -> dict[str, Any]:
        """List the newest runs with their verdicts, return one run's record, or follow a run of mission_reconcile."""
        if run and record:
            raise BadInput("Give `run` or `record`, and not both.")
        if run:
            return detached.progress_of(detached.find_run(run), wait_s).as_json()
        return _run_script("show_evidence", record=record, kind=kind, limit=limit)

    def mission_reconcile(
        self,
        plan_id: Annotated[str, Field(description="From fleet_plan. It can be used once.")],
        allow_removals: Annotated[
            bool, Field(strict=True, description="Allow what the plan's `removals` lists.")
        ] = False,
        wait_s: WaitSeconds = 30,
    ) -> dict[str, Any]:
        """Apply a plan from fleet_plan, so that the fleet matches its target. It may restart models and cost money.

        It is refused if the plan is over 30 minutes old, or if the fleet or the file has changed since. The work goes
        on without this server. While `state` is "running", follow it with evidence(run=...). Only the verdict "pass"
        means that the fleet matches.
        """
        if not self.allow_changes:
            raise BadInput("Nothing was changed: this server was started without --allow-changes.")
        detached.require_no_apply(file := load_target(self.target))
        plan = self._take_plan(plan_id, allow_removals)
        progress = detached.progress_of(detached.start_apply(file, plan, yes=allow_removals), wait_s)
        if progress.result and "error" in progress.result:
            ended = [line for line in progress.log if line.startswith("Ended ")]  # pods past their deadline go first
            message = "\n".join([progress.result["error"], *ended])
            raise SeatrialError(message).with_exit_code(progress.result["exit_code"])
        return progress.as_json()

    def _take_plan(self, plan_id: str, allow_removals: bool) -> dict[str, Any]:
        with self._lock:
            if plan_id not in self._plans:
                raise BadInput("Nothing was changed: that plan is unknown, or has been used. Call fleet_plan.")
            made, plan = self._plans[plan_id]
            if not 0 <= time.time() - made <= FRESH_S:
                raise CheckFailed(f"Nothing was changed: that plan is over {FRESH_S // 60} minutes old. Plan again.")
            # The apply checks this too, but it would use up the plan and ask for --yes.
            require_applicable(
                plan["refusals"], plan["removals"], may_remove=allow_removals, permission="allow_removals"
            )
            return self._plans.pop(plan_id)[1]


def _run_script(script: str, **flags: object) -> dict[str, Any]:
    """Run it in a process of its own, so that nothing that it read or cached outlives the call."""
    words = [f"--{name}={value}" for name, value in flags.items() if value]
    if any("\0" in word for word in words):
        raise BadInput("An argument holds a NUL character.")
    argv = runner.module_argv(f"seatrial.scripts.{script}", *words, "--json")
    done = runner.outcome(argv, timeout_s=SCRIPT_TIMEOUT_S, stderr=PIPE)
    try:
        result: dict[str, Any] = json.loads(done.stdout)
    except ValueError:
        raise CouldNotRun(f"{script} exited {done.returncode}: {' '.join(done.stderr.splitlines()[-1:])}") from None
    if "error" in result:
        raise SeatrialError(result["error"]).with_exit_code(done.returncode)
    return result
