"""The `fleet.*` tasks: hosts, pods and services against a target file. `mcp` serves them to agents."""

from seatrial.cli.command import Result
from seatrial.cli.pipeline import pipeline
from seatrial.cli.script_task import ScriptTask

mcp = ScriptTask("mcp", "serve_mcp", "Serve MCP on stdio, so that an agent can plan and reconcile the fleet.")


@pipeline
def fleet_plan(target: str = "", out: str = "", check: bool = False) -> Result:
    """Show what the fleet's hosts, pods and services need in order to match the target file.

    --out: Save the plan in this .json file, for fleet.apply --plan.
    """
    from seatrial.scripts.plan_fleet import plan_fleet

    return plan_fleet(target, out, check=check)


@pipeline
def fleet_apply(
    target: str = "", plan: str = "", forget: str = "", yes: bool = False, *, detach: bool = False
) -> Result:
    """Bring the fleet to its target: a canary, then batches, stopping at the first failure.

    --yes: Do not ask, and allow removals.
    --detach: Run in the background. `seatrial fleet.follow` shows it.
    """
    from seatrial.scripts.reconcile_fleet import detach_reconcile, reconcile_fleet

    return (detach_reconcile if detach else reconcile_fleet)(target, plan, forget, yes=yes)


@pipeline
def fleet_follow(run: str = "") -> Result:
    """Show a detached apply, or an agent's, and exit as it does."""
    from seatrial.scripts.follow_apply import follow_apply

    return follow_apply(run)


@pipeline
def fleet_status(target: str = "") -> Result:
    """Show the hosts, pods and services, and the wave, with its rules and its health."""
    from seatrial.scripts.show_fleet import show_fleet

    return show_fleet(target)


@pipeline
def fleet_expire() -> Result:
    """End every fleet's pods that are past their deadline or have not joined Ray. For a timer."""
    from seatrial.scripts.expire_pods import expire_pods

    return expire_pods()


@pipeline
def fleet_answer() -> Result:
    """Answer a request of the fleet's commands, which call this on a host over ssh."""
    from seatrial.scripts.answer_fleet import answer_fleet

    return answer_fleet()
