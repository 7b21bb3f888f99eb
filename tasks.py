"""Seatrial's pipelines: `invoke NAME` in a checkout, `seatrial NAME` anywhere.

Each task imports its scripts when it runs, so that listing the tasks loads nothing.
"""

from __future__ import annotations

from invoke import Context

from seatrial.command import Result
from seatrial.pipeline import pipeline


@pipeline
def plan(
    c: Context,
    board: str = "",
    shape: str = "",
    arm: str = "",
    runtime: str = "",
    check: bool = False,
    json: bool = False,
) -> Result:
    """Show what a rollout would change. Works for any board, from any machine."""
    from seatrial.scripts.plan_rollout import plan_rollout
    from seatrial.shapefile import choose_shape

    return plan_rollout(choose_shape(board, shape, arm), runtime, check=check)


@pipeline
def rollout(
    c: Context,
    board: str = "",
    shape: str = "",
    arm: str = "",
    runtime: str = "",
    yes: bool = False,
    json: bool = False,
) -> Result:
    """Fetch, boot and accept a shape, or put back the release that was live."""
    from seatrial.scripts.run_rollout import run_rollout
    from seatrial.shapefile import choose_shape

    return run_rollout(choose_shape(board, shape, arm), runtime, yes=yes)


@pipeline
def accept(c: Context, json: bool = False) -> Result:
    """Run the live release's checks again."""
    from seatrial.scripts.accept_lanes import accept_lanes

    return accept_lanes()


@pipeline
def status(c: Context, json: bool = False) -> Result:
    """Show the live release and the health of each lane."""
    from seatrial.scripts.show_status import show_status

    return show_status()


@pipeline
def logs(c: Context, lane: str = "", lines: int = 100, follow: bool = False, json: bool = False) -> Result:
    """Show the end of each lane's log."""
    from seatrial.scripts.show_logs import show_logs

    return show_logs(lane, lines, follow=follow)


@pipeline
def down(c: Context, yes: bool = False, json: bool = False) -> Result:
    """Stop every lane and the gateway."""
    from seatrial.scripts.stop_release import stop_release

    return stop_release(yes=yes)


@pipeline
def doctor(
    c: Context, board: str = "", shape: str = "", arm: str = "", runtime: str = "", json: bool = False
) -> Result:
    """Check that this box can roll out a shape."""
    from seatrial.scripts.check_box import check_box
    from seatrial.shapefile import choose_shape

    return check_box(choose_shape(board, shape, arm), runtime)
