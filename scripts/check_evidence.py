"""Check that the evidence is whole, and list which shapes it validates.

    python scripts/check_evidence.py --require cpu-small

A shape is validated only while a passing record with its exact hash exists, so editing it withdraws that.
"""

from collections.abc import Sequence
from pathlib import Path

from seatrial.base import paths
from seatrial.base.errors import BadInput
from seatrial.cli import command
from seatrial.evidence.reader import read_records
from seatrial.evidence.validation import Audit, audit


def check_evidence(folder: Path | None = None, require: Sequence[str] = ()) -> Audit:
    if folder and not folder.is_dir():
        raise BadInput(f"{folder}: not a folder.")
    folder = folder or paths.evidence()
    return audit(folder, *read_records(folder), require)


def main(argv: list[str] | None = None) -> int:
    parser = command.parser(__doc__)
    parser.add_argument("folder", nargs="?", type=Path, help="Default: the evidence folder.")
    parser.add_argument("--require", action="append", default=[], metavar="SHAPE", help="Fail unless it is validated.")
    return command.run_with_flags(check_evidence, parser.parse_args(argv))


if __name__ == "__main__":
    raise SystemExit(main())
