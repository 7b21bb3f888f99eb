"""List the newest runs in the evidence, or show the record of one. A record that was tampered with is left out.

python scripts/show_evidence.py [--record NAME] [--kind rollout] [--limit 20]
"""

from dataclasses import dataclass, field
from typing import Any

from seatrial.base import paths
from seatrial.base.errors import BadInput, closest, quoted
from seatrial.cli import command
from seatrial.evidence.reader import order_of, read_records

SUMMARY = ("kind", "shape", "started", "verdict", "outcome")


@dataclass
class EvidenceShown(command.Result):
    runs: list[dict[str, Any]]  # newest first
    problems: list[str] = field(default_factory=list)  # of the records that were left out
    record: dict[str, Any] | None = None

    def text(self) -> str:
        lines = [f"{run['verdict'] or 'unfinished':<13}{run['record']}: {run['outcome'] or ''}" for run in self.runs]
        lines += ["  {verdict:<13}{name}: {detail}".format(**check) for check in (self.record or {}).get("checks", ())]
        return (
            "\n".join([*lines, *(f"Left out: {problem}" for problem in self.problems)]) or "There is no evidence yet."
        )


def show_evidence(record: str = "", kind: str = "", limit: int = 20) -> EvidenceShown:
    records, problems = read_records(paths.evidence())
    if record:
        name = record.removeprefix(f"{paths.evidence()}/").removesuffix(".txt").removesuffix(".json") + ".json"
        if problem := next((problem for problem in problems if problem.startswith(f"{name}: ")), None):
            raise BadInput(f"That record cannot be trusted. {problem}")
        if name not in records:
            near = closest(name, records)
            raise BadInput(f"There is no record {quoted(name, 200)}." + (f" Did you mean {near!r}?" if near else ""))
        return EvidenceShown([_summary(name, records[name])], record=records[name])
    names = sorted(records, key=lambda name: order_of(records[name]), reverse=True)
    chosen = [name for name in names if kind in ("", records[name]["kind"])][:limit]
    return EvidenceShown([_summary(name, records[name]) for name in chosen], problems)


def _summary(name: str, record: dict[str, Any]) -> dict[str, Any]:
    return {"record": name} | {key: record.get(key) for key in SUMMARY}


def main(argv: list[str] | None = None) -> int:
    parser = command.parser(__doc__, record="A record's name, from the list.", kind="List only this kind of run.")
    parser.add_argument("--limit", type=command.number(int, 1), default=20, help="How many to list. Default: 20.")
    return command.run_with_flags(show_evidence, parser.parse_args(argv))


if __name__ == "__main__":
    raise SystemExit(main())
