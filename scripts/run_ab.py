"""Decide between arms of a lane by measuring them in turn, and put back what was live.

    python scripts/run_ab.py --arms q8,q4

The first arm is the incumbent. Run the same command again to resume an A/B that was cut short.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from seatrial.ab.adoption import Edit, plan_edit
from seatrial.ab.downtime import Costs, Deadline, estimate, held_back_s
from seatrial.ab.progress import Progress, load_progress
from seatrial.ab.rule import BALANCED_ROUNDS, LEAST_ROUNDS, Judgement, judge, next_round
from seatrial.ab.trial import Trial, plan_trial
from seatrial.base import paths
from seatrial.base.console import confirm, say
from seatrial.base.errors import BadInput, CouldNotRun, Rejected
from seatrial.base.signals import Signals
from seatrial.base.tables import clock, table
from seatrial.base.verdict import Check
from seatrial.base.waivers import Waiver, as_flags, read_waivers
from seatrial.box import preflight
from seatrial.box.journal import Journal
from seatrial.box.live import Box, read_box
from seatrial.box.sampler import Sampler
from seatrial.box.state import locked, operator
from seatrial.cli import command
from seatrial.evidence.reader import read_records
from seatrial.evidence.writer import Evidence, Recorded
from seatrial.history import load_records
from seatrial.render.renderer import render_release
from seatrial.render.shapefile import live_or_chosen_shape, load_shape
from seatrial.rollout.detach import Detached, detach
from seatrial.scripts.ab_judge import conclusion, gains_table
from seatrial.scripts.accept_lanes import release_probes
from seatrial.scripts.accuracy_bench import require_tool
from seatrial.scripts.boot_release import give_back
from seatrial.scripts.measure_arm import Turns
from seatrial.scripts.plan_rollout import plan_release
from seatrial.scripts.run_rollout import RESTORABLE, Request, Rollout, drive, prepare_trial


@dataclass
class Contest:
    trial: Trial
    adopt: bool = False
    waivers: list[Waiver] = field(default_factory=list)

    @classmethod
    def of(
        cls, arms: str, board: str = "", shape: str = "", runtime: str = "", *, adopt: bool = False, **limits: Any
    ) -> Contest:
        source, live_runtime = live_or_chosen_shape(read_box().live, board, shape)
        names = [name.strip() for name in arms.split(",") if name.strip()]
        return cls(plan_trial(source, names, runtime or live_runtime, **limits), adopt)

    def waiving(self, checks: Sequence[str], reason: str, approver: str = "") -> Contest:
        known = [
            name for each in self.trial.releases.values() for name in release_probes(each, {}, Sampler(each.board))
        ]
        self.waivers = read_waivers(checks, reason, approver or operator(), [RESTORABLE, *dict.fromkeys(known)])
        return self


@dataclass
class Compared(Judgement, Recorded):
    rounds: int
    arms: dict[str, dict[str, Any]]
    samples: Path
    adoption: Rollout | None = None

    def text(self) -> str:
        return "\n".join([gains_table(self), super().text(), *([self.adoption.text()] if self.adoption else [])])


def run_ab(contest: Contest, *, yes: bool = False) -> Compared:
    trial = contest.trial
    with locked(f"the A/B of {', '.join(trial.rule.arms)}"):
        box, progress, past, summary = _agree(contest, yes)
        first = trial.releases[trial.incumbent]
        with Signals() as signals, Evidence("ab", trial.source.name, first, contest.waivers) as evidence:
            turns = Turns(trial, progress, Journal(box.state, evidence, first))
            evidence.record |= {"rule": asdict(trial.rule), "work": asdict(trial.work), "lane": trial.lane}
            evidence.describe(summary)
            edit, error = None, None
            try:
                for arm, source in trial.sources.items():
                    fits = prepare_trial(trial.releases[arm], source.kept, box, turns.journal)
                    turns.require(arm, [fits.named("budget")], stop=False)
                is_over = _alternate(contest, turns, box, past, signals)
                signals.are_held = True
                outcome = _conclude(turns, is_over)
                edit = _edit_for(contest, _judge(turns))
                if edit:
                    return _adopt(contest, edit, turns, box, outcome)
            except BaseException as caught:  # whatever it was, a bug included, the box comes first
                signals.are_held, error = True, caught
                if evidence.record["finished"]:  # the adoption's own rollout has the box by now
                    raise
                outcome = f"Stopped after {progress.rounds} rounds."
                outcome += " The same command resumes." if progress.path.exists() else ""
            return _result(give_back(box, turns.journal, error, outcome), turns)


def detach_ab(contest: Contest, *, yes: bool = False) -> Detached:
    trial = contest.trial
    with locked(f"the A/B of {', '.join(trial.rule.arms)}"):
        _agree(contest, yes)
    flags = [f"--arms={','.join(trial.rule.arms)}", f"--shape={trial.source.path}", f"--depth={trial.work.depth}"]
    flags += [f"--rounds={trial.rule.rounds}", f"--max-hours={trial.max_hours}", *["--adopt"] * contest.adopt]
    return detach("run_ab", *flags, f"--runtime={trial.releases[trial.incumbent].runtime}", *as_flags(contest.waivers))


def _finished_part(record: dict[str, Any]) -> dict[str, Any] | None:
    """An A/B that was cut short still timed all that came before its last round."""
    rounds = [at for at, step in enumerate(record["steps"]) if step["name"].startswith("round ")]
    if record["verdict"] == "pass":
        return record
    return record | {"steps": record["steps"][: rounds[-1]]} if rounds else None


class Past:
    """Earlier runs on this board, for the estimate."""

    def __init__(self, trial: Trial, box: Box) -> None:
        self._trial, self._live, board = trial, box.live, trial.source.shape.board
        records = [each for each in read_records(paths.evidence())[0].values() if each["board"] == board]
        self._records = sorted(filter(None, map(_finished_part, records)), key=lambda each: each["started"])
        self._history = [row for row in load_records(paths.evidence() / "history.jsonl") if row.get("board") == board]

    def costs(self, *now: dict[str, Any]) -> Costs:
        return estimate(self._trial, self._live, [*self._records, *now], self._history)


def _agree(contest: Contest, yes: bool) -> tuple[Box, Progress, Past, str]:
    trial = contest.trial
    box = read_box(trial.releases[trial.incumbent].runtime)
    for arm, release in trial.releases.items():
        preflight.require_all(release, trial.sources[arm].kept, box)
        if contest.adopt:
            plan_edit(trial.source, arm)
    if trial.settings.max_accuracy_loss:
        require_tool(trial.settings.accuracy_args)
    progress, past = load_progress(trial), Past(trial, box)
    costs, ungated = past.costs(), sum(not each.accepted for each in progress.arms.values())

    def downtime_s(rounds: int) -> float:
        more = max(min(rounds, trial.rule.rounds) - progress.rounds, 0)
        return costs.rounds_s(more, len(trial.releases), ungated) + (costs.restore_s or 0)

    if (least_s := downtime_s(LEAST_ROUNDS)) > trial.max_hours * 3600:
        raise BadInput(
            f"By earlier runs, the {LEAST_ROUNDS} rounds that a decision needs take {clock(least_s)}, and the limit is "
            f"{clock(trial.max_hours * 3600)}. Raise --max-hours, or lower --depth."
        )
    span = f"{clock(downtime_s(BALANCED_ROUNDS))} to {clock(downtime_s(trial.rule.rounds))} by earlier runs"
    if costs.unknown:
        span = f"not known yet, since no earlier run here has timed {' or '.join(costs.unknown)}"
    lines = [
        f"A/B of {trial.source.name}, lane {trial.lane}: "
        + ", ".join(f"{arm} ({release.hash})" for arm, release in trial.releases.items()),
        str(trial),
    ]
    lines += [f"Resuming after round {progress.rounds}."] if progress.path.exists() else []
    if trial.rule.rounds < LEAST_ROUNDS:
        lines.append(f"Warning: with fewer than {LEAST_ROUNDS} rounds, no arm can be adopted.")
    summary = "\n".join([*lines, f"Downtime: {span}. It ends within {clock(trial.max_hours * 3600)}."])
    say(summary)
    if any(seen.running for seen in box.observed) and not yes:
        confirm("The live release is down, or serves an arm, for that long. Go on?")
    return box, progress, past, summary


def _alternate(contest: Contest, turns: Turns, box: Box, past: Past, signals: Signals) -> bool:
    """Run rounds until the rule ends them. Returns False if the time did instead."""
    trial, progress, evidence = contest.trial, turns.progress, turns.journal.evidence
    with Sampler(trial.source.board) as sampler, Deadline(trial.max_hours * 3600) as deadline:
        try:
            while arms := _next_arms(turns):
                costs = past.costs(evidence.record)
                ungated = sum(not progress.arms[arm].accepted for arm in arms)
                deadline.hold_back(held_back_s(costs, trial, contest.adopt))
                if turns.journal.run.touched:
                    round_s = costs.rounds_s(1, len(arms), ungated)
                    most_s = min(round_s * (trial.rule.rounds - progress.rounds), deadline.left_s)
                    evidence.note(
                        f"down for {clock(deadline.spent_s)}, and at most {clock(max(most_s, 0))} of rounds to go"
                    )
                    if round_s > deadline.left_s:
                        return False
                for arm in arms:
                    if _next_arms(turns):  # else a failed gate has settled it in mid-round
                        turns.take(arm, progress.rounds + 1)
                        deadline.hold_back(held_back_s(past.costs(evidence.record), trial, contest.adopt))
                progress.rounds += 1
                turns.save()
            return True
        except KeyboardInterrupt:
            if deadline.has_struck:
                return False
            raise
        finally:
            signals.are_held = True
            evidence.record["samples"] = asdict(sampler.samples)


def _next_arms(turns: Turns) -> list[str]:
    progress, rule = turns.progress, turns.trial.rule
    barred = [arm for arm, each in progress.arms.items() if each.fault]
    if rule.arms[0] in barred:
        return []
    arms = next_round(progress.rounds + 1, rule, _judge(turns), barred)
    # A challenger's gates compare it with the incumbent, which must then have gone before it.
    return arms if progress.arms[rule.arms[0]].accepted else sorted(arms, key=rule.arms.index)


def _judge(turns: Turns) -> Judgement:
    progress = turns.progress
    whole = [each for each in progress.samples if each.round <= progress.rounds]
    return judge(whole, turns.trial.rule, {arm: each.gate for arm, each in progress.arms.items()})


def _conclude(turns: Turns, is_over: bool) -> str:
    trial, progress, evidence, judgement = turns.trial, turns.progress, turns.journal.evidence, _judge(turns)
    turns.save()
    if is_over or judgement.winner:
        progress.path.unlink(missing_ok=True)
    if fault := progress.arms[trial.incumbent].fault:
        detail = f"{trial.incumbent} did not pass its own gates, so it is no yardstick. {fault.name}: {fault.detail}"
        evidence.add_check(Check("incumbent", fault.verdict, detail))
        raise Rejected("incumbent")
    with evidence.step("decide"):
        keys = ["kv_tokens", "min_available_mib", "max_temp_c"]
        rows = [[arm, each["gate"], *map(each.get, keys)] for arm, each in evidence.record["arms"].items()]
        evidence.note(f"{table(['arm', 'gates', *keys], rows)}\n{gains_table(judgement)}", quiet=True)
        evidence.record |= {"judgement": asdict(judgement), "rounds": progress.rounds}
        evidence.add_check(Check("decision", "pass" if judgement.winner else "inconclusive", conclusion(judgement)))
    if judgement.winner:
        return conclusion(judgement)
    return "No decision." if is_over else "The time ran out before a decision. The same command resumes."


def _edit_for(contest: Contest, judgement: Judgement) -> Edit | None:
    trial, winner = contest.trial, judgement.winner
    if not (contest.adopt and judgement.decision == "adopt" and winner):
        return None
    if load_shape(trial.source.path).hash != trial.source.hash:
        raise CouldNotRun(f"{trial.source.path} changed during the A/B, so {winner} was not written into it.")
    return plan_edit(trial.source, winner)


def _adopt(contest: Contest, edit: Edit, turns: Turns, box: Box, outcome: str) -> Compared:
    """A normal rollout of the edited shape. It starts from the arm that is up, which can save two boots."""
    trial, evidence, rollout = contest.trial, turns.journal.evidence, None
    measured = trial.releases[_judge(turns).winner or trial.incumbent]
    try:
        with evidence.step("adopt"):
            edit.write()
            source = load_shape(edit.path)
            request = Request(render_release(source, measured.runtime), "rollout", source.kept, contest.waivers)
            if any(request.release.services[name].hash != measured.services[name].hash for name in measured.lanes):
                raise CouldNotRun(f"{edit.path} could not be edited to serve what was measured. Edit it by hand.")
            evidence.note("\n".join([f"wrote {edit.path}", *edit.notes]))
            box = read_box(measured.runtime)
            plan = plan_release(request.release, box)
        compared = _result(evidence.finish(f"{outcome} A rollout of {edit.path} follows."), turns)
        compared.adoption = rollout = drive(request, box, plan)
    finally:
        if rollout is None or rollout.verdict != "pass":
            edit.undo()
            say(f"{edit.path} is as it was before.")
    compared.verdict, compared.exit_code = rollout.verdict, rollout.exit_code
    return compared


def _result(recorded: Recorded, turns: Turns) -> Compared:
    judgement, record = _judge(turns), turns.journal.evidence.record
    if "judgement" not in record:
        judgement.decision, judgement.winner = "inconclusive", None
    return Compared(
        **vars(recorded),
        **vars(judgement),
        rounds=turns.progress.rounds,
        arms=record.get("arms", {}),
        samples=recorded.transcript.with_suffix(".csv"),
    )


def main(argv: list[str] | None = None) -> int:
    parser = command.parser(__doc__, "arms", "shape", "board", "runtime", "adopt", "waive", "reason", "approver", "yes")
    for flag, kind in (("depth", int), ("rounds", int), ("max-hours", float)):
        parser.add_argument(f"--{flag}", type=command.number(kind, 0), default=0, help=command.HELP[flag])
    args = parser.parse_args(argv)

    def job() -> Compared:
        limits = {"depth": args.depth, "rounds": args.rounds, "max_hours": args.max_hours}
        contest = Contest.of(args.arms, args.board, args.shape, args.runtime, adopt=args.adopt, **limits)
        return run_ab(contest.waiving(args.waive, args.reason, args.approver), yes=args.yes)

    return command.run(job, args.json)


if __name__ == "__main__":
    sys.exit(main())
