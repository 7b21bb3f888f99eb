"""Take the box to a release and verify it, or restore the release that was live. The steps are in tasks.py.

python scripts/run_rollout.py --board cpu
python scripts/run_rollout.py --rollback [--release HASH]
"""

from seatrial import tasks
from seatrial.box.live import Box
from seatrial.cli import command
from seatrial.render.store import load_release
from seatrial.rollout.plan import Plan
from seatrial.rollout.request import Rollout, RolloutRequest
from seatrial.rollout.session import BoxSession


def run_rollout(request: RolloutRequest, *, yes: bool = False) -> Rollout:
    return tasks.roll_out(request, yes=yes)


def roll_out_locked(request: RolloutRequest, box: Box, plan: Plan | None = None) -> Rollout:
    """Roll out for another program that holds the lock and has confirmed. `plan` is unused: it is made again."""
    session = BoxSession(request.kind, yes=True, takes_over=lambda: None)
    session.box = box
    return tasks.roll_out(request, session=session)


def main(argv: list[str] | None = None) -> int:
    of_shape, shared = ("board", "shape", "arm", "runtime", "host"), ("waive", "reason", "approver", "yes", "detach")
    parser = command.parser(__doc__, *of_shape, "release", *shared)
    parser.add_argument("--rollback", action="store_true", help="Roll out an older release instead of a shape.")
    parser.add_argument("--stored", help="Roll out this stored release. --detach starts its driver with this.")
    args = parser.parse_args(argv)
    is_rollback = args.rollback or args.release
    if args.host and (is_rollback or args.stored):
        parser.error("--host rolls out a shape. To roll back, run that on the host")

    def job() -> command.Result:
        if args.stored:
            request = RolloutRequest(load_release(args.stored))
            return run_rollout(request.waiving(args.waive, args.reason, args.approver), yes=args.yes)
        task, flags = (tasks.rollback, ["release"]) if is_rollback else (tasks.rollout, list(of_shape))
        return task.job(**{flag: getattr(args, flag) for flag in (*flags, *shared)})

    return command.run(job, args.json)


if __name__ == "__main__":
    raise SystemExit(main())
