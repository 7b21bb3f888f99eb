"""Measure one round of an A/B on a server that is already up, and print it as rows for ab_judge.

    python scripts/measure_arm.py --url http://box:8000 --name w4a16 --round 2 --depth 8000 >> samples.csv

`invoke ab` does this for the arms of a shape. This is for servers that you switch by hand.
"""

from seatrial.ab.measurement import Measured, measure_arm
from seatrial.ab.trial import BETTER, Workload
from seatrial.cli import command
from seatrial.probes import probing
from seatrial.probes.needle_cell import MIN_TIMED_TOKENS
from seatrial.probes.target import Target


def main(argv: list[str] | None = None) -> int:
    parser, number = command.parser(__doc__, "url", "model"), command.number
    parser.add_argument("--name", required=True, help="The arm's name in the rows.")
    parser.add_argument("--round", type=number(int, 0), default=1)
    parser.add_argument(
        "--depth", type=number(int, 200), required=True, help="The context at which to time. The same for every arm."
    )
    parser.add_argument("--gen-tokens", type=number(int, MIN_TIMED_TOKENS), default=128)
    parser.add_argument("--concurrency", type=number(int, 1, 1000), default=2)
    parser.add_argument("--sessions", type=number(int, 0, 1000), default=0, help="Agentic sessions. They need tools.")
    args = parser.parse_args(argv)

    def job() -> Measured:
        target = Target.at(args.url or probing.live_url(), args.model)
        work = Workload.within(target.model.context, args.depth, args.gen_tokens, args.concurrency, args.sessions)
        return measure_arm(target, work, args.name, args.round, BETTER)

    return command.run(job, args.json)


if __name__ == "__main__":
    raise SystemExit(main())
