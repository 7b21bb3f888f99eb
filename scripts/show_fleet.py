"""Show a fleet's hosts, pods and services against its target, and how its wave stands. It changes nothing.

python scripts/show_fleet.py --target mission.target.toml
"""

from dataclasses import dataclass, field

from seatrial.base.verdict import Verdict, worst
from seatrial.cli import command
from seatrial.fleet.change import OPEN, PlannedChange
from seatrial.fleet.hosts import read_members
from seatrial.fleet.plan import make_plan
from seatrial.fleet.pods import Pods
from seatrial.fleet.targetfile import load_target
from seatrial.waves.standing import WaveStatus, standing
from seatrial.waves.store import Store

VERDICTS: dict[str, Verdict] = {"keep": "pass", **dict.fromkeys(OPEN, "inconclusive")}
OUTCOMES = {
    "pass": "The fleet matches its target.",
    "fail": "The fleet differs from its target, or a wave's rule has failed.",
    "inconclusive": "A host, a pod, a service or a wave's rule is still undecided.",
}


@dataclass
class FleetStatus(command.Result):
    verdict: Verdict
    hosts: dict[str, PlannedChange]
    pods: dict[str, PlannedChange]
    spent_usd: float | None
    wave: WaveStatus | None
    services: dict[str, PlannedChange] = field(default_factory=dict)
    refusals: list[str] = field(default_factory=list)

    def text(self) -> str:
        lines = [step.line(name) for name, step in (self.hosts | self.pods | self.services).items()]
        lines += [f"An apply would be refused: {refusal}." for refusal in self.refusals]
        lines += [] if self.spent_usd is None else [f"Pods have cost ${self.spent_usd:.2f} so far."]
        if self.wave:
            lines += [self.wave.summary(), *map(str, self.wave.checks)]
            lines += ["{time:.19}Z  {kind}: {text}".format(**event) for event in self.wave.events]
        outcome = OUTCOMES[self.verdict] if lines else "The target has no hosts, pods, services or queues to judge."
        return "\n".join([*lines, f"{self.verdict}: {outcome}"])


def show_fleet(target: str = "") -> FleetStatus:
    file = load_target(target)
    plan = make_plan(file, read_members(file), Pods(file))
    with Store.opened(file.folder) as store:
        wave = standing(file.target, store) if file.target.queue else None
    verdicts = [VERDICTS.get(step.action, "fail") for step in plan.steps.values()]
    verdicts += [check.verdict for check in wave.checks] if wave else []
    verdict = "fail" if plan.refusals else worst(verdicts)
    return FleetStatus(verdict, plan.hosts, plan.pods, plan.spent_usd, wave, plan.services, plan.refusals)


def main(argv: list[str] | None = None) -> int:
    return command.run_with_flags(show_fleet, command.parser(__doc__, "target").parse_args(argv))


if __name__ == "__main__":
    raise SystemExit(main())
