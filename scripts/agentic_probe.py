"""Run concurrent agent sessions: twelve exact tool calls that grow the context, then recall of three planted facts.

    python scripts/agentic_probe.py --url http://127.0.0.1:8001 --sessions 2

Each file names the next one, so a session can only go on by reading every result.
"""

from dataclasses import asdict, dataclass
from pathlib import Path

from seatrial.base.console import Elapsed
from seatrial.cli import command
from seatrial.evidence.writer import Evidence, Recorded
from seatrial.gate import wait_for_idle
from seatrial.probes import probing
from seatrial.probes.agent_sessions import Agentic, run_sessions
from seatrial.probes.target import Target


@dataclass
class AgenticProbe(Agentic, Recorded):
    pass


def agentic_probe(
    target: Target, sessions: int, file_tokens: int, *, wait: bool = True, config: str = "", history: Path | None = None
) -> AgenticProbe:
    with Evidence("agentic", target.model.id) as evidence:
        if wait:
            wait_for_idle(target.metrics_url)
        with evidence.step("sessions"), Elapsed("sessions"):
            result = run_sessions(target, sessions, file_tokens)
            evidence.add_check(result.finding().named("agentic"))
        workload = {"probe": "agentic", "sessions": sessions, "file_tokens": result.file_tokens}
        probing.record(target, [{"workload": workload, **asdict(result)}], config, history)
        return AgenticProbe(**vars(evidence.finish(f"Ran {target.model.id} at {target.server.root}.")), **vars(result))


def main(argv: list[str] | None = None) -> int:
    parser = probing.parser(__doc__)
    parser.add_argument("--sessions", type=command.number(int, 1, 1000), default=2, help="How many run at once.")
    parser.add_argument(
        "--file-tokens",
        type=command.number(int, 0, 10**6),
        default=1000,
        help="Each file's rough size. Less if needed to fit.",
    )
    args = parser.parse_args(argv)
    options = {"wait": not args.no_wait, "config": args.config, "history": args.history}
    return command.run(
        lambda: agentic_probe(probing.connect(args), args.sessions, args.file_tokens, **options), args.json
    )


if __name__ == "__main__":
    raise SystemExit(main())
