"""Run tool-eval-bench on a lane or an arm, and keep its summary in accuracy.json.

    python scripts/accuracy_bench.py --url http://127.0.0.1:8001 -- --short --trials 3
    python scripts/accuracy_bench.py --arm w4a16
    python scripts/accuracy_bench.py --import data/benchmarks.sqlite

Flags after `--` go to tool-eval-bench, which must be on the PATH: `pipx install tool-eval-bench`.
"""

from __future__ import annotations

import os
import shlex
import shutil
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from seatrial.base import paths, runner
from seatrial.base.console import Elapsed, confirm, say
from seatrial.base.errors import BadInput, CheckFailed, CouldNotRun
from seatrial.base.files import utc_now
from seatrial.base.secrets import API_KEY, api_key
from seatrial.base.signals import Signals
from seatrial.base.tables import table
from seatrial.box import preflight
from seatrial.box.boot import bring_up
from seatrial.box.journal import Journal
from seatrial.box.live import read_box
from seatrial.box.state import locked
from seatrial.cli import command
from seatrial.evidence.provenance import Scrubber
from seatrial.evidence.writer import Evidence, Recorded
from seatrial.probes import probing
from seatrial.probes.accuracy import Suite, keep_newest, load_results, read_database
from seatrial.probes.target import Target
from seatrial.render.renderer import render_release
from seatrial.render.shapefile import live_or_chosen_shape
from seatrial.scripts.boot_release import give_back
from seatrial.scripts.plan_rollout import plan_release
from seatrial.scripts.run_rollout import prepare_trial

TOOL = "tool-eval-bench"
OURS = ("--base-url", "--model", "--api-key", "--provider")


@dataclass
class Accuracy(Recorded):
    suites: list[dict[str, Any]]

    def text(self) -> str:
        rows = [
            [each["model"], each["suite"], name, score]
            for each in self.suites
            for name, score in {**each["categories"], "all": each["score"]}.items()
        ]
        return "\n".join([table(["model", "suite", "category", "score"], rows), super().text()]).lstrip()


def accuracy_bench(target: Target, args: Sequence[str] = (), config: str = "") -> Accuracy:
    require_tool(args)
    with Evidence("accuracy", target.model.id) as evidence:
        suites = run_tool(target, args, probing.configuration(target, config), evidence)
        return _result(evidence.finish(_judge(suites, evidence)), suites)


def accuracy_of_arm(arm: str, shape: str = "", args: Sequence[str] = (), *, yes: bool = False) -> Accuracy:
    """Boots the arm in place of the live release, and puts that back."""
    require_tool(args)
    with locked(f"the accuracy of arm {arm}"):
        source, runtime = live_or_chosen_shape(read_box().live, "", shape, arm)
        release, lane = render_release(source, runtime), source.shape.arms[arm].lane
        box = read_box(release.runtime)
        preflight.require_all(release, source.kept, box)
        plan = plan_release(release, box, is_driver=True)
        say(plan.summary())
        if plan.stops_something and not yes:
            confirm("This stops live services until the run ends. Go on?")
        with Signals() as signals, Evidence("accuracy", release.name, release) as evidence:
            journal, suites, outcome, error = Journal(box.state, evidence, release), [], "", None
            try:
                if (budget := prepare_trial(release, source.kept, box, journal)).verdict == "fail":
                    raise CheckFailed(budget.detail)
                bring_up(release, journal)
                suites = run_tool(Target.at(release.url, lane), args, release.configuration(lane), evidence)
                outcome, signals.are_held = _judge(suites, evidence), True
            except BaseException as caught:
                error, signals.are_held = caught, True
            return _result(give_back(box, journal, error, outcome), suites)


def import_database(path: Path, config: str = "") -> Accuracy:
    suites = [each.model_copy(update={"config": config or None}) for each in read_database(path)]
    if not suites:
        raise BadInput(f"{path}: it holds no finished run with scores.")
    if len({each.key for each in suites}) < len(suites):
        raise BadInput(f"{path}: it holds runs of several configurations, which one --config cannot name. Drop it.")
    suites = _keep(suites)
    with Evidence("accuracy", "import") as evidence:
        return _result(evidence.finish(_judge(suites, evidence)), suites)


def require_tool(args: Sequence[str]) -> str:
    for arg in args:
        name = arg.partition("=")[0]
        if len(name) > 2 and any(flag.startswith(name) for flag in OURS):  # the tool takes any prefix of a flag
            raise BadInput(f"{name} is Seatrial's to give {TOOL}. Use --url, --model and {API_KEY}.")
    load_results(paths.evidence() / "accuracy.json")  # if it is damaged, that is found now and not in an hour
    if not (tool := shutil.which(TOOL, path=os.pathsep.join([*os.get_exec_path(), str(Path(sys.executable).parent)]))):
        raise CouldNotRun(f"{TOOL} is not on the PATH. Install it with `pipx install {TOOL}`.")
    return tool


def run_tool(target: Target, args: Sequence[str], filed_under: Mapping[str, Any], evidence: Evidence) -> list[Suite]:
    # Always with a URL: without one, the tool tries ports and takes the first server that answers.
    argv = [
        require_tool(args),
        *args,
        "--no-live",
        "--base-url",
        f"{target.server.root}/v1",
        "--model",
        target.model.id,
    ]
    (paths.home() / "accuracy").mkdir(parents=True, exist_ok=True)
    folder = Path(tempfile.mkdtemp(prefix=f"{utc_now()[:10]}-", dir=paths.home() / "accuracy"))
    with evidence.step(f"accuracy of {filed_under['config'] or target.model.id}"), Elapsed(TOOL):
        evidence.add_versions({TOOL: runner.run([argv[0], "--version"]).split()[-1]})
        evidence.note(f"$ {shlex.join([TOOL, *argv[1:]])}\nIts reports go to {folder}.")
        runner.run(argv, env={"TOOL_EVAL_API_KEY": api_key() or ""}, timeout_s=None, progress=True, cwd=folder)
    database = folder / "data" / "benchmarks.sqlite"
    if not (database.exists() and (suites := read_database(database))):
        raise CouldNotRun(f"{TOOL} finished no run with scores. Check its flags.")
    names = {key: filed_under[key] for key in ("board", "model", "config", "config_hash")}
    return _keep([each.model_copy(update=names) for each in suites])


def _keep(suites: list[Suite]) -> list[Suite]:
    suites = [Suite(**Scrubber().data(each.model_dump())) for each in suites]
    keep_newest(paths.evidence() / "accuracy.json", suites)
    return suites


def _judge(suites: list[Suite], evidence: Evidence) -> str:
    for suite in suites:
        evidence.add_check(suite.finding().named(suite.suite))
    return "The scores are in accuracy.json. A pass says that they were measured, not that they are good."


def _result(recorded: Recorded, suites: list[Suite]) -> Accuracy:
    return Accuracy(**vars(recorded), suites=[each.model_dump() for each in suites])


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
    sys.exit(main())
