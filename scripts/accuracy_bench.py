"""Run tool-eval-bench on a lane or an arm, and keep its summary in accuracy.json.

    python scripts/accuracy_bench.py --url http://127.0.0.1:8001 -- --short --trials 3
    python scripts/accuracy_bench.py --arm w4a16
    python scripts/accuracy_bench.py --import data/benchmarks.sqlite

Flags after `--` go to tool-eval-bench, which must be on the PATH: `pipx install tool-eval-bench`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from seatrial.base.errors import BadInput, CheckFailed
from seatrial.base.tables import table
from seatrial.box.live import read_box
from seatrial.cli import command
from seatrial.evidence.writer import Evidence, Recorded
from seatrial.probes import probing
from seatrial.probes.accuracy import Suite, read_database
from seatrial.probes.accuracy_tool import TOOL, require_tool, run_tool, save_suites
from seatrial.probes.target import Target
from seatrial.render.renderer import render_release
from seatrial.render.shapefile import live_or_chosen_shape
from seatrial.rollout.fetch import prepare_trial
from seatrial.rollout.plan import plan_release
from seatrial.rollout.request import RolloutRequest
from seatrial.rollout.session import BoxSession
from seatrial.rollout.staging import readmit
from seatrial.rollout.steps import show_plan


@dataclass
class Accuracy(Recorded):
    suites: list[dict[str, Any]]

    def text(self) -> str:
        rows = [
            [suite["model"], suite["suite"], name, score]
            for suite in self.suites
            for name, score in {**suite["categories"], "all": suite["score"]}.items()
        ]
        return "\n".join([table(["model", "suite", "category", "score"], rows), super().text()]).lstrip()


def accuracy_bench(target: Target, args: Sequence[str] = (), config: str = "") -> Accuracy:
    require_tool(args)
    with Evidence("accuracy", target.model.id) as evidence:
        suites = run_tool(target, args, probing.configuration(target, config), evidence)
        return _result(evidence.finish(_judge(suites, evidence)), suites)


def accuracy_of_arm(arm: str, shape: str = "", args: Sequence[str] = (), *, yes: bool = False) -> Accuracy:
    """Measure an arm's accuracy beside the live lane or in its place, and then restore the box."""
    require_tool(args)
    with BoxSession(f"the accuracy of arm {arm}", yes=yes) as session:
        source, runtime = live_or_chosen_shape(read_box().live, "", shape, arm)
        release, lane, suites = render_release(source, runtime), source.shape.arms[arm].lane, []
        session.box = read_box(release.runtime)
        if show_plan(RolloutRequest(release, "accuracy", source.copied_files), session).interrupts_users:
            session.confirm("This stops live services until the run ends. Continue?")
        session.begin("accuracy", release)
        if (budget := prepare_trial(release, source.copied_files, session.box, session.journal)).verdict == "fail":
            raise CheckFailed(budget.detail)
        awake = release.with_awake([lane])
        stage = session.stage(awake, plan_release(awake, session.box).beside)
        stage.bring_up(session.journal)
        if live := session.box.live:  # a lane that had to restart to make room
            readmit(live, stage.release, set(release.lanes) - set(release.replicas_of(lane)), session.journal)
        target, guard = Target.at(stage.release.url, lane), session.journal.router.must_reach_candidate(lane, TOOL)
        suites = run_tool(target, args, release.configuration(lane), session.evidence, guard)
        session.conclude(_judge(suites, session.evidence))
    return _result(session.recorded, suites)


def import_database(path: Path, config: str = "") -> Accuracy:
    suites = [suite.model_copy(update={"config": config or None}) for suite in read_database(path)]
    if not suites:
        raise BadInput(f"{path}: it holds no finished run with scores.")
    if len({suite.key for suite in suites}) < len(suites):
        raise BadInput(f"{path}: it holds runs of several configurations, which one --config cannot name. Drop it.")
    suites = save_suites(suites)
    with Evidence("accuracy", "import") as evidence:
        return _result(evidence.finish(_judge(suites, evidence)), suites)


def _judge(suites: list[Suite], evidence: Evidence) -> str:
    for suite in suites:
        evidence.add_check(suite.finding().named(suite.suite))
    return "The scores are in accuracy.json. A pass says that they were measured, not that they are good."


def _result(recorded: Recorded, suites: list[Suite]) -> Accuracy:
    return Accuracy(**vars(recorded), suites=[suite.model_dump() for suite in suites])


def main(argv: list[str] | None = None) -> int:
    parser = command.parser(__doc__, "url", "model", "shape", "arm", "yes")
    parser.add_argument("--config", default="", help="A name for a server that is not the live release.")
    parser.add_argument("--import", dest="database", type=Path, metavar="FILE", help="Summarize an earlier run.")
    parser.add_argument("args", nargs="*", metavar="-- FLAG", help=f"For {TOOL}.")
    args = parser.parse_args(argv)

    def job() -> Accuracy:
        if sum(map(bool, (args.database, args.arm, args.url or args.model))) > 1 or (args.shape and not args.arm):
            raise BadInput("Give one of --url (with --model), --arm (with --shape) and --import.")
        if args.database:
            return import_database(args.database, args.config)
        if args.arm:
            return accuracy_of_arm(args.arm, args.shape, args.args, yes=args.yes)
        return accuracy_bench(Target.at(args.url or probing.live_url(), args.model), args.args, args.config)

    return command.run(job, args.json)


if __name__ == "__main__":
    raise SystemExit(main())
