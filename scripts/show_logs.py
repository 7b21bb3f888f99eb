"""Show the end of each lane's log, and the gateway's.

python scripts/show_logs.py --lane chat --follow
"""

from dataclasses import dataclass

from seatrial.base import runner
from seatrial.base.errors import BadInput, suggest
from seatrial.box.live import read_box
from seatrial.cli import command
from seatrial.runtimes import RUNTIMES


@dataclass
class Logs(command.Result):
    logs: dict[str, str]

    def text(self) -> str:
        if len(self.logs) == 1:
            return next(iter(self.logs.values())).rstrip("\n")
        return "\n".join(f"{name} | {line}" for name, log in self.logs.items() for line in log.splitlines())


def show_logs(lane: str = "", lines: int = 100, *, follow: bool = False) -> Logs:
    box = read_box()
    # What runs comes last and wins: in mid-rollout it is the new lane's log that is wanted.
    runtimes = dict.fromkeys(box.live.services, box.live.runtime) if box.live else {}
    runtimes |= {seen.name: seen.runtime for seen in box.observed}
    if not runtimes:
        raise BadInput("Nothing is running. The transcript of a failed boot holds the end of its log.")
    if lane and lane not in runtimes:
        raise BadInput(f"--lane: {lane!r} is not live. {suggest(lane, runtimes)}")
    if lines < 0:
        raise BadInput("--lines: cannot be negative.")
    if follow:
        if not lane:
            raise BadInput(f"--follow needs --lane. Choose from: {', '.join(runtimes)}.")
        runner.attach(RUNTIMES[runtimes[lane]].follow_command(lane, lines))
        return Logs({})
    return Logs({name: RUNTIMES[runtimes[name]].logs(name, lines) for name in ([lane] if lane else runtimes)})


def main(argv: list[str] | None = None) -> int:
    parser = command.parser(__doc__, "lane", "follow")
    parser.add_argument("--lines", type=int, default=100, help=command.HELP["lines"])
    return command.run_with_flags(show_logs, parser.parse_args(argv))


if __name__ == "__main__":
    raise SystemExit(main())
