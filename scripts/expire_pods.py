"""End pods that are past their deadline or have not joined Ray, in every fleet, even if its target file is gone.

python scripts/expire_pods.py
"""

from dataclasses import dataclass, field

from seatrial.base.errors import BadInput, SeatrialError
from seatrial.base.verdict import Verdict
from seatrial.cli import command
from seatrial.fleet.pods import NOT_JOINED, end_due_pods
from seatrial.fleet.targetfile import TargetFile, TargetSpec, load_target, state_owners


@dataclass
class Expired(command.Result):
    verdict: Verdict
    ended: list[str]
    problems: list[str]
    reasons: dict[str, str] = field(default_factory=dict)

    def text(self) -> str:
        reasons = [f"{name} was {why}." for name, why in self.reasons.items()]
        return "\n".join([*self.problems, *reasons, f"Ended: {', '.join(self.ended) or 'none'}."])


def expire_pods() -> Expired:
    ended, problems = dict[str, str](), []
    for folder, path in state_owners().items():
        try:
            target = load_target(path).target
        except BadInput:
            target = TargetSpec.model_validate({"schema": 1})
        try:
            expiry = end_due_pods(TargetFile(path, target, folder))
        except (SeatrialError, OSError) as error:  # the other fleets' pods must still be ended
            problems.append(f"{path}: {error}")
            continue
        ended |= expiry.ended
        problems += [f"{path}: {expiry.problem}"] if expiry.problem else []
    verdict: Verdict = "inconclusive" if problems else "fail" if NOT_JOINED in ended.values() else "pass"
    return Expired(verdict, list(ended), problems, ended)


def main(argv: list[str] | None = None) -> int:
    return command.run(expire_pods, command.parser(__doc__).parse_args(argv).json)


if __name__ == "__main__":
    raise SystemExit(main())
