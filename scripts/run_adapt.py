"""Export a corpus, train an adapter on it, gate it, and serve it in a lane. The steps are in tasks.py.

    python scripts/run_adapt.py --corpus examples/ships-log.jsonl --board cpu

A stage whose inputs and outputs have not changed is skipped. It needs the `train` extra.
"""

from collections.abc import Sequence

from seatrial import tasks
from seatrial.adapt.request import Adapted, AdaptRequest
from seatrial.cli import command


def run_adapt(
    job: AdaptRequest, waive: Sequence[str] = (), reason: str = "", approver: str = "", *, yes: bool = False
) -> Adapted:
    return tasks.adapt_lane(job, waive, reason, approver, yes=yes)


def main(argv: list[str] | None = None) -> int:
    shared = ("corpus", "board", "shape", "base", "probes", "regression", "qlora", "waive", "reason", "approver", "yes")
    parser = command.parser(__doc__, *shared, "prompt-column", "answer-column", "mix")
    parser.add_argument("--lane", default="", help="Default: the only chat lane.")
    parser.add_argument("--out", default="", help="The folder to work in. Default: in Seatrial's home.")
    for name in ("rank", "lr", "epochs", "margin", "batch_size", "max_tokens", "seed"):
        kind = type(getattr(AdaptRequest, name))
        command.option(parser, AdaptRequest, name, kind, command.HELP[name.replace("_", "-")])
    return command.run_with_flags(tasks.adapt.job, parser.parse_args(argv))


if __name__ == "__main__":
    raise SystemExit(main())
