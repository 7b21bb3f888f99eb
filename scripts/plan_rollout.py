"""Show what a rollout would stop, start and keep. It changes nothing, and works for any board.

python scripts/plan_rollout.py --shape orin-associate
"""

from seatrial.base.errors import BadInput
from seatrial.box.attachment import look_at
from seatrial.box.live import read_box
from seatrial.box.preflight import require_files, require_key_if_exposed
from seatrial.checks import adapter_checks
from seatrial.checks.readiness import Readiness
from seatrial.cli import command
from seatrial.render.renderer import render_release
from seatrial.render.shapefile import ShapeFile, choose_shape
from seatrial.rollout.plan import Plan, plan_release
from seatrial.spec.board import is_this_machine


def plan_rollout(source: ShapeFile, runtime: str = "", *, check: bool = False) -> Plan:
    release = render_release(source, runtime)
    require_key_if_exposed(release)
    look_at(release)
    plan = plan_release(release, read_box(release.runtime))
    plan.check, plan.refusals = check, adapter_checks.refusals(release, is_fetched=False)
    as_written = render_release(source, runtime, own_copies=False)  # the box has no copies of its files yet
    is_here, has_its_files = is_this_machine(release.board), True
    try:
        require_files(release, source.copied_files)
    except BadInput as error:  # the box that it is planned for may have them
        plan.warnings += [f"a rollout here would be refused. {error}"] if is_here else []
        has_its_files = False
    readiness = Readiness.of_plan(as_written, plan.argv, is_on_the_board=is_here, has_its_files=has_its_files)
    plan.refusals += [check for check in readiness.run() if check.verdict != "pass"]
    plan.verdict = "fail" if plan.refusals else plan.verdict
    return plan


def main(argv: list[str] | None = None) -> int:
    parser = command.parser(__doc__, "shape", "board", "arm", "runtime", "check")
    args = parser.parse_args(argv)

    def job() -> Plan:
        return plan_rollout(choose_shape(args.board, args.shape, args.arm), args.runtime, check=args.check)

    return command.run(job, args.json)


if __name__ == "__main__":
    raise SystemExit(main())
