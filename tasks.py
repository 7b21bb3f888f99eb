"""Seatrial's pipelines: `invoke NAME` in a checkout, `seatrial NAME` anywhere.

The four runbooks come first, then the tasks, which read flags and start a runbook or a script. Each imports what it
needs when it runs, so that listing the tasks loads nothing.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from seatrial.cli.command import Result
from seatrial.cli.pipeline import collection, pipeline
from seatrial.task_groups import fleet, keys, probes, research, upkeep

if TYPE_CHECKING:
    from seatrial.ab.request import ABRequest, Compared
    from seatrial.adapt.request import Adapted, AdaptRequest
    from seatrial.rollout.request import Rollout, RolloutRequest
    from seatrial.rollout.session import BoxSession
    from seatrial.tune.request import TuneRequest
    from seatrial.tune.summary import Tuned


def roll_out(request: RolloutRequest, *, yes: bool = False, session: BoxSession | None = None) -> Rollout:
    """Take the box to a release. If any step fails, the session restores the release that was live."""
    from seatrial.rollout.steps import RolloutSteps

    steps = RolloutSteps(request, yes=yes, session=session)
    with steps.session:
        steps.plan()
        steps.fetch()
        steps.budget()
        steps.boot()
        steps.accept()
        steps.commit()
        steps.retire()
    return steps.result()


def compare_arms(request: ABRequest, *, yes: bool = False) -> Compared:
    """Decide an A/B. Unless a winner is adopted, the session restores the release that was live."""
    from seatrial.ab.steps import ABSteps

    steps = ABSteps(request, yes=yes)
    with steps.session:
        steps.plan()
        steps.fetch()
        steps.measure()
        steps.decide()
        steps.adopt(roll_out)
    return steps.result()


def tune_lane(request: TuneRequest, *, yes: bool = False) -> Tuned:
    """Search for a lane's best settings. Unless they are adopted, the session restores the release that was live."""
    from seatrial.tune.steps import TuneSteps

    steps = TuneSteps(request, yes=yes)
    with steps.session:
        steps.plan()
        steps.fetch()
        steps.search()
        steps.compare()
        steps.adopt(roll_out)
    return steps.result()


def adapt_lane(request: AdaptRequest, waive: Sequence[str], reason: str, approver: str, *, yes: bool) -> Adapted:
    """Train an adapter for a lane, and serve it only if it passes its gate."""
    from seatrial.adapt.steps import AdaptSteps

    steps = AdaptSteps(request, waive, reason, approver)
    with steps.session():
        steps.export()
        if steps.train() and steps.gate():
            steps.serve(roll_out, yes=yes)
    return steps.result()


@pipeline
def init(model: str = "", command: str = "", source: str = "", board: str = "", out: str = "") -> Result:
    """Write a first shape, from a model's name, a command line or a file.

    --model: A Hugging Face repository, a folder or a GGUF file.
    --source: A Compose file, a recipe, a llama-swap config or a shell script.
    --board: The board to write it for. Default: the detected one.
    --out: The shape's file. Default: named after the model, in this folder.
    """
    from seatrial.scripts.init_shape import init_shape

    return init_shape(model, command, source, board, out)


@pipeline
def plan(board: str = "", shape: str = "", arm: str = "", runtime: str = "", check: bool = False) -> Result:
    """Show what a rollout would change. Works for any board, from any machine."""
    from seatrial.render.shapefile import choose_shape
    from seatrial.scripts.plan_rollout import plan_rollout

    return plan_rollout(choose_shape(board, shape, arm), runtime, check=check)


@pipeline
def rollout(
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
) -> Result:
    """Plan, fetch, budget, boot, accept and commit a shape, or restore the release that was live."""
    from seatrial.render.shapefile import choose_shape
    from seatrial.rollout.request import RolloutRequest
    from seatrial.rollout.steps import detach_rollout
    from seatrial.scripts.roll_out_host import roll_out_host

    if host:
        return roll_out_host(host, board, shape, arm, runtime, waive or [], reason, approver, yes=yes, detach=detach)
    request = RolloutRequest.of_shape(choose_shape(board, shape, arm), runtime).waiving(waive or [], reason, approver)
    return detach_rollout(request, yes=yes) if detach else roll_out(request, yes=yes)


@pipeline
def rollback(
    release: str = "",
    waive: list[str] | None = None,
    reason: str = "",
    approver: str = "",
    yes: bool = False,
    detach: bool = False,
) -> Result:
    """Roll out the release before the live one, or undo a run that died."""
    from seatrial.box.live import first_rollout_died
    from seatrial.rollout.request import RolloutRequest
    from seatrial.rollout.steps import detach_rollout
    from seatrial.scripts.stop_release import stop_release

    if first_rollout_died() and not release:
        return stop_release(yes=yes)
    request = RolloutRequest.of_rollback(release).waiving(waive or [], reason, approver)
    return detach_rollout(request, yes=yes) if detach else roll_out(request, yes=yes)


@pipeline
def ab(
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
) -> Result:
    """Measure arms of a lane in turn, decide between them, and restore what was live."""
    from seatrial.ab.request import ABRequest
    from seatrial.ab.steps import detach_ab

    request = ABRequest.of(arms, board, shape, runtime, adopt=adopt, depth=depth, rounds=rounds, max_hours=max_hours)
    request.waiving(waive or [], reason, approver)
    return detach_ab(request, yes=yes) if detach else compare_arms(request, yes=yes)


@pipeline
def tune(
    board: str = "",
    shape: str = "",
    runtime: str = "",
    adopt: bool = False,
    waive: list[str] | None = None,
    reason: str = "",
    approver: str = "",
    yes: bool = False,
    detach: bool = False,
) -> Result:
    """Search the shape's [tune] space for better settings, and decide by a fresh A/B."""
    from seatrial.tune.request import TuneRequest
    from seatrial.tune.steps import detach_tune

    request = TuneRequest.of(board, shape, runtime, adopt=adopt).waiving(waive or [], reason, approver)
    return detach_tune(request, yes=yes) if detach else tune_lane(request, yes=yes)


@pipeline
def adapt(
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
    *,
    prompt_column: str = "",
    answer_column: str = "",
    margin: float = 0.15,
    batch_size: int = 4,
    max_tokens: int = 1024,
    seed: int = 0,
    mix: str = "",
) -> Result:
    """Export a corpus, train an adapter, gate it, and serve it. The default shape is the live one.

    --lane: The lane to adapt. Default: the only chat lane.
    --out: The folder to work in. Default: in Seatrial's home.
    """
    from seatrial.adapt.request import AdaptRequest

    settings = (rank, lr, epochs, qlora, prompt_column, answer_column, margin, batch_size, max_tokens, seed, mix)
    request = AdaptRequest(corpus or [], board, shape, lane, base, out, probes, regression, *settings)
    return adapt_lane(request, waive or [], reason, approver, yes=yes)


@pipeline
def report(out: str = "", check: bool = False) -> Result:
    """Write one HTML page from the evidence, and the docs' tables of figures.

    --out: The page's file. Default: report.html in the evidence folder.
    """
    from pathlib import Path

    from seatrial.scripts.render_report import render_report

    return render_report(Path(out) if out else None, check=check)


@pipeline
def follow() -> Result:
    """Show the run in progress, or the last one, and exit as it does."""
    from seatrial.scripts.follow_run import follow_run

    return follow_run()


@pipeline
def accept(
    url: str = "",
    model: str = "",
    shape: str = "",
    waive: list[str] | None = None,
    reason: str = "",
    approver: str = "",
) -> Result:
    """Run every check on the live release, or on the server at --url."""
    from seatrial.scripts.accept_lanes import accept_lanes

    return accept_lanes(url, model, shape, waive or [], reason, approver)


@pipeline
def status() -> Result:
    """Show the live release and the health of each lane."""
    from seatrial.scripts.show_status import show_status

    return show_status()


@pipeline
def logs(lane: str = "", lines: int = 100, follow: bool = False) -> Result:
    """Show the end of each lane's log."""
    from seatrial.scripts.show_logs import show_logs

    return show_logs(lane, lines, follow=follow)


@pipeline
def down(yes: bool = False) -> Result:
    """Stop every lane, the gateway and the watcher."""
    from seatrial.scripts.stop_release import stop_release

    return stop_release(yes=yes)


@pipeline
def doctor(board: str = "", shape: str = "", arm: str = "", runtime: str = "") -> Result:
    """Check that this box can roll out a shape."""
    from seatrial.render.shapefile import choose_shape
    from seatrial.scripts.check_box import check_box

    return check_box(choose_shape(board, shape, arm), runtime)


@pipeline
def unit() -> Result:
    """Print a systemd unit that runs the watcher, and so brings the live release back after a reboot."""
    from seatrial.scripts.render_unit import render_unit

    return render_unit()


@pipeline
def schema(of: str = "shape") -> Result:
    """Print the JSON Schema of a shape, a board or a target file."""
    from seatrial.scripts.render_schema import render_schema

    return render_schema(of)


@pipeline
def wave(target: str = "", address: str = "", check: bool = False) -> Result:
    """Run the trials of the target file's queues, or resume them.

    --check: Run nothing, and exit 1 if a trial is pending.
    """
    from seatrial.scripts.run_wave import run_wave

    return run_wave(target, address, check=check)


namespace = collection(
    globals() | vars(research) | vars(fleet) | vars(keys) | vars(probes) | vars(upkeep), "research", "fleet", "keys"
)
