"""Show the end of each lane's log, and the gateway's.

python scripts/show_logs.py --lane chat --follow

A lane's second replica is chat.R2, and the node on its first worker is chat.N1.
"""

import shlex
from contextlib import closing, suppress
from dataclasses import dataclass

from seatrial.base import runner
from seatrial.base.console import plain, say
from seatrial.base.errors import BadInput, NeedsPerson, suggest
from seatrial.base.masking import Mask, secrets_in
from seatrial.base.secrets import known_values, secret
from seatrial.base.signals import Signals
from seatrial.box.live import Box, read_box
from seatrial.cli import command
from seatrial.client.access import read_routes
from seatrial.render.store import load_release
from seatrial.runtimes import RUNTIMES
from seatrial.runtimes.node_calls import ask_worker
from seatrial.runtimes.nodes import started_nodes, worker_logs
from seatrial.runtimes.observed import newest_of_each
from seatrial.spec.release import split_instance_name
from seatrial.spec.replicas import lane_name, replica_name, split_replica_name
from seatrial.spec.workers import node_name, split_node_name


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
    newest, routes = newest_of_each(box.observed), read_routes()
    runtimes |= {name: seen.runtime for name, seen in newest.items()}
    # A process that has died is not observed, and its route says which log is its own.
    slots = dict(split_instance_name(route.instance) for route in routes.users.lanes.values()) if routes else {}
    slots |= {name: seen.slot for name, seen in newest.items()}
    lane, rank = split_node_name(lane)
    lane, slot = split_instance_name(lane)
    is_whole_lane, lane = lane == lane_name(lane) and not slot, replica_name(*split_replica_name(lane))
    slots |= {lane: slot} if slot else {}
    if not runtimes:
        raise BadInput("Nothing is running. The transcript of a failed boot holds the end of its log.")
    if lane and lane not in runtimes:
        raise BadInput(f"--lane: {lane!r} is not live. {suggest(lane, runtimes)}")
    if lines < 0:
        raise BadInput("--lines: cannot be negative.")
    nodes = next(iter(started_nodes(lane)), None) if rank else None
    if rank and not (nodes and rank <= len(nodes.workers)):
        raise BadInput(f"--lane: {lane} has no running worker number {rank}.")
    mask = _mask(box)
    if follow:
        if not lane:
            raise BadInput(f"--follow needs --lane. Choose from: {', '.join(runtimes)}.")
        argv = RUNTIMES[runtimes[lane]].follow_command(lane, lines, slots.get(lane))
        if nodes:
            worker = nodes.workers[rank - 1]
            argv = ask_worker(worker, "node_logs", lane=lane, runtime=nodes.runtime, lines=lines)["follow"]
            argv = worker.box.command(f"exec {shlex.join(argv)}")
        followed = runner.lines(argv, merge_stderr=True)
        with Signals(), closing(followed), suppress(BrokenPipeError):  # so that SIGTERM ends the command too
            for line in followed:
                print(mask(plain(line)), end="", flush=True)
        return Logs({})
    if rank:
        return Logs({node_name(lane, rank): mask(worker_logs(lane, lines)[rank])})
    logs = {}
    for name in [name for name in runtimes if lane in ("", name) or (is_whole_lane and lane == lane_name(name))]:
        logs[name] = RUNTIMES[runtimes[name]].logs(name, lines, slots.get(name))
        logs |= {node_name(name, rank): log for rank, log in worker_logs(name, lines).items()}
    return Logs({name: mask(log) for name, log in logs.items()})


def _mask(box: Box) -> Mask:
    """Hide the secrets at hand, and those that the services were started with: this shell may not have them."""
    services = box.live.services.values() if box.live else ()
    listed = {name for service in services for name in service.secrets}
    if box.state.run:
        with suppress(NeedsPerson):  # a run that has only begun has not stored its release
            listed |= {name for lane in load_release(box.state.run.release).services.values() for name in lane.secrets}
    mask = Mask([*known_values(), *map(secret, listed)])
    for env in (*(seen.env for seen in box.observed), *(service.env for service in services)):
        mask.hide([*secrets_in(env), *(env.get(name, "") for name in listed)])
    needed = {name for service in services for name, is_required in service.secrets.items() if is_required}
    if unknown := sorted(
        name for name in needed if not (secret(name) or any(seen.env.get(name) for seen in box.observed))
    ):
        say(f"Warning: {', '.join(unknown)} cannot be masked: it is not set here, and no lane that has it is running.")
    return mask


def main(argv: list[str] | None = None) -> int:
    parser = command.parser(__doc__, "lane", "follow")
    parser.add_argument("--lines", type=int, default=100, help=command.HELP["lines"])
    return command.run_with_flags(show_logs, parser.parse_args(argv))


if __name__ == "__main__":
    raise SystemExit(main())
