"""End the pods that are past their deadline, in every fleet of this home, even if its target file is broken or gone.

python scripts/expire_pods.py
"""

from dataclasses import dataclass

from seatrial.base.errors import BadInput, SeatrialError
from seatrial.base.verdict import Verdict
from seatrial.cli import command
from seatrial.fleet.pods import Pods
from seatrial.fleet.targetfile import TargetFile, TargetSpec, load_target, state_owners


@dataclass
class Expired(command.Result):
    verdict: Verdict
    ended: list[str]
    problems: list[str]

    def text(self) -> str:
        return "\n".join([*self.problems, f"Ended: {', '.join(self.ended) or 'none'}."])


def expire_pods() -> Expired:
    ended, problems = [], []
    for folder, path in state_owners().items():
        try:
            target = load_target(path).target
        except BadInput:
            target = TargetSpec.model_validate({"schema": 1})
        try:
            with Pods.locked(TargetFile(path, target, folder)) as pods:
                ended += pods.stop_overdue()
        except SeatrialError as error:
            problems.append(f"{path}: {error}")
    return Expired("inconclusive" if problems else "pass", ended, problems)


def main(argv: list[str] | None = None) -> int:
    return command.run(expire_pods, command.parser(__doc__).parse_args(argv).json)


if __name__ == "__main__":
    raise SystemExit(main())
