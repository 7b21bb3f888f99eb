"""Seatrial's pipelines: `invoke NAME` in a checkout, `seatrial NAME` anywhere.

Each task imports its scripts when it runs, so that listing the tasks loads nothing.
"""

from __future__ import annotations

from invoke import Context

from seatrial.cli.command import Result
from seatrial.cli.pipeline import collection, pipeline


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
    from seatrial.render.shapefile import choose_shape
    from seatrial.scripts.plan_rollout import plan_rollout

    return plan_rollout(choose_shape(board, shape, arm), runtime, check=check)


@pipeline
def rollout(
    c: Context,
    board: str = "",
    shape: str = "",
    arm: str = "",
    runtime: str = "",
    host: str = "",
    waive: list[str] | None = None,
    reason: str = "",
    approver: str = "",
    yes: bool = False,
    detach: bool = False,
    json: bool = False,
) -> Result:
    """Budget, fetch, boot and accept a shape, or put back the release that was live."""
    from seatrial.render.shapefile import choose_shape
    from seatrial.scripts.roll_out_host import roll_out_host
    from seatrial.scripts.run_rollout import Request, detach_rollout, run_rollout

    if host:
        return roll_out_host(host, board, shape, arm, runtime, waive or [], reason, approver, yes=yes, detach=detach)
    request = Request.of_shape(choose_shape(board, shape, arm), runtime).waiving(waive or [], reason, approver)
    return detach_rollout(request, yes=yes) if detach else run_rollout(request, yes=yes)


@pipeline
def rollback(
    c: Context,
    release: str = "",
    waive: list[str] | None = None,
    reason: str = "",
    approver: str = "",
    yes: bool = False,
    detach: bool = False,
    json: bool = False,
) -> Result:
    """Roll out the release before the live one, or undo a run that died."""
    from seatrial.box.live import first_rollout_died
    from seatrial.scripts.run_rollout import Request, detach_rollout, run_rollout
    from seatrial.scripts.stop_release import stop_release

    if first_rollout_died() and not release:
        return stop_release(yes=yes)
    request = Request.of_rollback(release).waiving(waive or [], reason, approver)
    return detach_rollout(request, yes=yes) if detach else run_rollout(request, yes=yes)


@pipeline
def ab(
    c: Context,
    arms: str = "",
    board: str = "",
    shape: str = "",
    runtime: str = "",
    depth: int = 0,
    rounds: int = 0,
    max_hours: float = 0.0,
    adopt: bool = False,
    waive: list[str] | None = None,
    reason: str = "",
    approver: str = "",
    yes: bool = False,
    detach: bool = False,
    json: bool = False,
) -> Result:
    """Measure arms of a lane in turn, decide between them, and put back what was live."""
    from seatrial.scripts.run_ab import Contest, detach_ab, run_ab

    contest = Contest.of(arms, board, shape, runtime, adopt=adopt, depth=depth, rounds=rounds, max_hours=max_hours)
    contest.waiving(waive or [], reason, approver)
    return detach_ab(contest, yes=yes) if detach else run_ab(contest, yes=yes)


@pipeline
def adapt(
    c: Context,
    corpus: list[str] | None = None,
    board: str = "",
    shape: str = "",
    lane: str = "",
    base: str = "",
    out: str = "",
    probes: str = "",
    regression: str = "",
    rank: int = 8,
    lr: float = 2e-4,
    epochs: float = 2.0,
    qlora: bool = False,
    waive: list[str] | None = None,
    reason: str = "",
    approver: str = "",
    yes: bool = False,
    json: bool = False,
) -> Result:
    """Export a corpus, train an adapter, gate it, and serve it. The default shape is the live one.

    --lane: The lane to adapt. Default: the only chat lane.
    --out: The folder to work in. Default: in Seatrial's home.
    """
    from seatrial.scripts.run_adapt import Job, run_adapt

    job = Job(corpus or [], board, shape, lane, base, out, probes, regression, rank, lr, epochs, qlora)
    return run_adapt(job, waive or [], reason, approver, yes=yes)


@pipeline
def report(c: Context, out: str = "", check: bool = False, json: bool = False) -> Result:
    """Write one HTML page from the evidence, and the docs' tables of figures.

    --out: The page's file. Default: report.html in the evidence folder.
    """
    from pathlib import Path

    from seatrial.scripts.render_report import render_report

    return render_report(Path(out) if out else None, check=check)


@pipeline
def follow(c: Context, json: bool = False) -> Result:
    """Show the run in progress, or the last one, and exit as it does."""
    from seatrial.scripts.follow_run import follow_run

    return follow_run()


@pipeline
def accept(
    c: Context,
    url: str = "",
    model: str = "",
    shape: str = "",
    waive: list[str] | None = None,
    reason: str = "",
    approver: str = "",
    json: bool = False,
) -> Result:
    """Run every check on the live release, or on the server at --url."""
    from seatrial.scripts.accept_lanes import accept_lanes

    return accept_lanes(url, model, shape, waive or [], reason, approver)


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
    from seatrial.render.shapefile import choose_shape
    from seatrial.scripts.check_box import check_box

    return check_box(choose_shape(board, shape, arm), runtime)


@pipeline
def unit(c: Context, json: bool = False) -> Result:
    """Print a systemd unit that brings the live release back after a reboot."""
    from seatrial.scripts.render_unit import render_unit

    return render_unit()


@pipeline
def schema(c: Context, of: str = "shape", json: bool = False) -> Result:
    """Print the JSON Schema of a shape, a board or a target file."""
    from seatrial.scripts.render_schema import render_schema

    return render_schema(of)


@pipeline
def research_init(c: Context, tag: str = "", board: str = "", url: str = "", json: bool = False) -> Result:
    """Start a research run: a fresh branch, with the kernel as it stands for its baseline.

    --board: Whose editable files and program to use. Default: the detected board.
    """
    from seatrial.scripts.score_experiment import start_run

    return start_run(tag, board, url)


@pipeline
def research_evaluate(
    c: Context,
    hypothesis: str = "",
    author: str = "",
    source: list[str] | None = None,
    url: str = "",
    json: bool = False,
) -> Result:
    """Check, time and judge the committed kernel, and add it to the ledger."""
    from seatrial.scripts.score_experiment import Claim, score_experiment

    return score_experiment(Claim(hypothesis, author, source or []), url)


@pipeline
def research_stack(
    c: Context, commits: str = "", hypothesis: str = "", author: str = "", url: str = "", json: bool = False
) -> Result:
    """Apply several parked commits, and evaluate them as one."""
    from seatrial.scripts.score_experiment import Claim, stack_experiments

    return stack_experiments(commits, Claim(hypothesis, author), url)


@pipeline
def research_status(c: Context, tag: str = "", json: bool = False) -> Result:
    """Show the ledger and its progress."""
    from seatrial.scripts.show_research import show_research

    return show_research(tag)


@pipeline
def research_export(c: Context, tag: str = "", json: bool = False) -> Result:
    """Write the ledger, its chart and the best patch to research/runs/."""
    from seatrial.scripts.show_research import show_research

    return show_research(tag, export=True)


@pipeline
def research_run(c: Context, agent: str = "", json: bool = False) -> Result:
    """Start a coding agent on the research program."""
    from seatrial.scripts.run_agent import run_agent

    return run_agent(agent)


@pipeline
def fleet_plan(c: Context, target: str = "", out: str = "", check: bool = False, json: bool = False) -> Result:
    """Show what the fleet's hosts and pods need in order to match the target file.

    --out: Save the plan in this .json file, for fleet.apply --plan.
    """
    from seatrial.scripts.plan_fleet import plan_fleet

    return plan_fleet(target, out, check=check)


@pipeline
def fleet_apply(
    c: Context, target: str = "", plan: str = "", forget: str = "", yes: bool = False, json: bool = False
) -> Result:
    """Bring the fleet to its target: a canary, then batches, stopping at the first failure.

    --yes: Do not ask, and allow removals.
    """
    from seatrial.scripts.reconcile_fleet import reconcile_fleet

    return reconcile_fleet(target, plan, forget, yes=yes)


@pipeline
def fleet_status(c: Context, target: str = "", json: bool = False) -> Result:
    """Show the hosts, the pods and the wave, with its gates and its health."""
    from seatrial.scripts.show_fleet import show_fleet

    return show_fleet(target)


@pipeline
def fleet_expire(c: Context, json: bool = False) -> Result:
    """End every fleet's pods that are past their deadline, and do nothing else. For a timer."""
    from seatrial.scripts.expire_pods import expire_pods

    return expire_pods()


@pipeline
def fleet_answer(c: Context, json: bool = False) -> Result:
    """A host's side of the fleet's commands, which call it over ssh."""
    from seatrial.scripts.answer_fleet import answer_fleet

    return answer_fleet()


@pipeline
def wave(c: Context, target: str = "", address: str = "", check: bool = False, json: bool = False) -> Result:
    """Run the trials of the target file's queues, or resume them.

    --check: Run nothing, and exit 1 if a trial is pending.
    """
    from seatrial.scripts.run_wave import run_wave

    return run_wave(target, address, check=check)


namespace = collection(globals(), "research", "fleet")
