"""Roll out a shape on another box over ssh, as a fleet does, and bring its evidence back.

python scripts/roll_out_host.py --host ops@bench --shape orin-associate
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from seatrial.base.console import confirm, say
from seatrial.base.errors import BadInput, CouldNotRun
from seatrial.base.verdict import Check
from seatrial.box.lock import operator
from seatrial.cli import command
from seatrial.evidence.writer import Recorded
from seatrial.fleet import hosts
from seatrial.fleet.bundle import Bundle
from seatrial.fleet.remote import Remote
from seatrial.fleet.targetfile import Host
from seatrial.render.renderer import runtime_named
from seatrial.render.shapefile import choose_shape


@dataclass
class Started(command.Result):
    host: str
    record: str

    def text(self) -> str:
        return f"Running on {self.host}, where its record is {self.record}."


def roll_out_host(
    host: str,
    board: str = "",
    shape: str = "",
    arm: str = "",
    runtime: str = "",
    waive: Sequence[str] = (),
    reason: str = "",
    approver: str = "",
    *,
    yes: bool = False,
    detach: bool = False,
) -> Recorded | Started:
    """Roll out on a host over ssh. With no board and no shape, the host uses the default for its own board."""
    if not re.fullmatch(r"[^\s-]\S*", host):
        raise BadInput("--host: write it as ssh takes it, such as ops@bench or ssh://ops@bench:2222.")
    bundle = Bundle.of(choose_shape(board, shape, arm)) if board or shape else None
    entry = Host(shape=shape or "default", arm=arm, ssh=host, runtime=runtime_named(runtime) if runtime else None)
    remote = Remote(re.sub(r"[^\w-]+", "-", host.rpartition("@")[2]), entry)
    if (seen := remote.look()).unknown:
        raise CouldNotRun(f"{host}: {seen.unknown}")
    if bundle:
        say(hosts.Member(remote, bundle, seen).step.line(host))
    if seen.has_state and not yes:
        confirm(f"This may stop live services on {host}. Continue?")
    on_host = hosts.start_rollout(remote, seen, bundle, None, [list(waive), reason, approver or operator()])
    if detach:
        return Started(host, on_host)
    record, copy = hosts.finish_rollout(remote, on_host, None, shown=True)
    checks, outcome = [Check(**check) for check in record["checks"]], f"On {host}: {record['outcome']}"
    return Recorded(record["verdict"], outcome, record["exit_code"], checks, copy.with_suffix(".txt"), copy)


def main(argv: list[str] | None = None) -> int:
    flags = ("host", "board", "shape", "arm", "runtime", "waive", "reason", "approver", "yes", "detach")
    return command.run_with_flags(roll_out_host, command.parser(__doc__, *flags).parse_args(argv))


if __name__ == "__main__":
    raise SystemExit(main())
