"""Show what a fleet's hosts, pods and services need in order to match the target file. It changes nothing.

python scripts/plan_fleet.py --target mission.target.toml --out plan.json
"""

from pathlib import Path

from seatrial.base.errors import BadInput
from seatrial.base.files import write_json
from seatrial.cli import command
from seatrial.fleet.hosts import read_members
from seatrial.fleet.plan import FleetPlan, make_plan
from seatrial.fleet.pods import Pods
from seatrial.fleet.targetfile import load_target


def plan_fleet(target: str = "", out: str = "", *, check: bool = False) -> FleetPlan:
    file = load_target(target)
    if out and not out.lower().endswith(".json"):
        raise BadInput(f"--out: {out} is not the name of a .json file.")
    plan = make_plan(file, read_members(file), Pods(file))
    plan.check = check
    if out:
        write_json(Path(out), plan.as_json())
    return plan


def main(argv: list[str] | None = None) -> int:
    parser = command.parser(__doc__, "target", "check")
    parser.add_argument("--out", default="", help="Save the plan in this .json file, for reconcile_fleet --plan.")
    return command.run_with_flags(plan_fleet, parser.parse_args(argv))


if __name__ == "__main__":
    raise SystemExit(main())
