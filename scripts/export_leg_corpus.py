"""Turn leg packs or chat data into training and held-out rows: filtered, redacted, and split by source.

    python scripts/export_leg_corpus.py batch.json more.jsonl answers.csv --out data
    python scripts/export_leg_corpus.py this-week.jsonl --out data --grow
    python scripts/export_leg_corpus.py intents.parquet --out data --prompt-column text --answer-column category

It prints counts, and none of the text.
"""

from pathlib import Path

from seatrial.adapt.export import ExportOptions, export_leg_corpus
from seatrial.cli import command


def main(argv: list[str] | None = None) -> int:
    parser, share = command.parser(__doc__, "prompt-column", "answer-column", "mix"), command.number(float, 0, 1)
    parser.add_argument(
        "files", nargs="+", type=Path, metavar="INPUT", help="JSON, JSON Lines, CSV, Parquet or a folder."
    )
    parser.add_argument("--out", type=Path, required=True, metavar="DIR")
    command.option(parser, ExportOptions, "min_crs", share, "The minimum confidence of a pack.")
    command.option(parser, ExportOptions, "heldout_share", share, "The share of new sources to hold out.")
    command.option(parser, ExportOptions, "max_chars", command.number(int, 100), "A longer pack is split.")
    command.option(
        parser, ExportOptions, "source_key", str, "The field of a chat row that names its source, or '' for none."
    )
    parser.add_argument("--grow", action="store_true", help="Add to the export in --out, moving none of its rows.")
    args = parser.parse_args(argv)
    return command.run(lambda: export_leg_corpus(args.files, args.out, command.options(ExportOptions, args)), args.json)


if __name__ == "__main__":
    raise SystemExit(main())
