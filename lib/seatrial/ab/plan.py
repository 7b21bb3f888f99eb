"""The plan of an A/B: which lanes stop serving, and for how long. Planning changes nothing."""

from collections.abc import Iterable

from seatrial.ab.adoption import plan_edit
from seatrial.ab.downtime import Costs, PastTimings
from seatrial.ab.progress import ABProgress, load_progress
from seatrial.ab.request import ABRequest
from seatrial.ab.rule import BALANCED_ROUNDS
from seatrial.ab.trial import ABTrial
from seatrial.base.console import say
from seatrial.base.errors import BadInput
from seatrial.base.stats import LEAST_ROUNDS
from seatrial.base.tables import clock
from seatrial.box import preflight
from seatrial.box.changes import plan_changes
from seatrial.box.handover import Handover, plan_handover
from seatrial.box.live import Box
from seatrial.probes.accuracy_tool import require_tool
from seatrial.rollout.session import BoxSession
from seatrial.spec.release import Release
from seatrial.spec.replicas import lane_name

ALL_SERVE = "Every lane goes on serving, since each arm fits beside them. A window with users' requests is discarded."


def confirm_downtime(request: ABRequest, session: BoxSession) -> tuple[ABProgress, PastTimings, str]:
    """Check every arm's preflight, show the plan, and ask. Return the saved progress, the timings and that plan."""
    trial, box = request.trial, session.box
    for arm, release in trial.releases.items():
        preflight.require_all(release, trial.sources[arm].copied_files, box)
        if request.adopt:
            plan_edit(trial.source, arm)
    if trial.settings.max_accuracy_loss:
        require_tool(trial.settings.accuracy_args)
    progress, past = load_progress(trial), PastTimings(trial, box)
    span = _time_needed(trial, progress, past.costs())
    handovers = plan_handovers(trial, box, trial.releases)
    if refusal := why_refused(handovers):
        raise BadInput(refusal)
    is_beside = box.live is not None and not any(handover.replaced for handover in handovers.values())
    arms = ", ".join(f"{arm} ({release.hash})" for arm, release in trial.releases.items())
    lines = [f"A/B of {trial.source.name}, lane {trial.lane}: {arms}", str(trial)]
    if progress.path.exists():
        lines.append(f"Resuming after round {progress.rounds}.")
    if trial.rule.rounds < LEAST_ROUNDS:
        lines.append(f"Warning: with fewer than {LEAST_ROUNDS} rounds, no arm can be adopted.")
    if box.live:
        lines.append(who_is_down(trial.lane, handovers, box.live))
    lines.append(f"{'Time' if is_beside else 'Downtime'}: {span}. It ends within {clock(trial.max_hours * 3600)}.")
    say(summary := "\n".join(lines))
    if any(seen.running for seen in box.observed):
        session.confirm("The arms share the board with users. Continue?" if is_beside else "Continue?")
    return progress, past, summary


def plan_handovers(trial: ABTrial, box: Box, arms: Iterable[str]) -> dict[str, Handover]:
    """Decide for each arm which live lanes stay up."""
    handovers = {}
    for arm in arms:
        release = trial.releases[arm].with_awake([trial.lane])
        handovers[arm] = plan_handover(release, box, plan_changes(release, box.observed, box.live))
    return handovers


def why_refused(handovers: dict[str, Handover]) -> str:
    """Say so if the shape insists on `beside`, and an arm has no room."""
    refusal = next((handover.refusal for handover in handovers.values() if handover.refusal), "")
    return refusal and f"An arm does not fit beside the live lane: {refusal}."


def who_is_down(lane: str, handovers: dict[str, Handover], live: Release | None) -> str:
    """Name the lanes that stop serving. If one replica of the arms' own lane must stop, they all do."""
    replaced = {
        lane if lane_name(name) == lane else name: f"for {arm}, {why}"
        for arm, handover in handovers.items()
        for name, why in handover.replaced.items()
    }
    sentences = [f"{name} stops serving: {why}." for name, why in replaced.items()]
    sentences.append("Other lanes go on." if replaced else ALL_SERVE)
    if live and live.on_demand:
        sentences.append(f"But no lane on demand is woken until the end: {', '.join(live.on_demand)}.")
    return " ".join(sentences)


def _time_needed(trial: ABTrial, progress: ABProgress, costs: Costs) -> str:
    """Say how long the rounds that are left take. Raise if those that a decision needs cannot fit the limit."""
    unchecked = sum(not found.accepted for found in progress.arms.values())

    def seconds_for(rounds: int) -> float:
        more = max(min(rounds, trial.rule.rounds) - progress.rounds, 0)
        return costs.rounds_s(more, len(trial.releases), unchecked) + (costs.restore_s or 0)

    if (least_s := seconds_for(LEAST_ROUNDS)) > trial.max_hours * 3600:
        raise BadInput(
            f"By earlier runs, the {LEAST_ROUNDS} rounds that a decision needs take {clock(least_s)}, and the limit is "
            f"{clock(trial.max_hours * 3600)}. Raise --max-hours, or lower --depth."
        )
    return costs.span(seconds_for(BALANCED_ROUNDS), seconds_for(trial.rule.rounds))
