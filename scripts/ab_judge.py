"""Decide an A/B from anyone's samples: adopt a challenger, keep the incumbent, or say how many rounds are needed.

    python scripts/ab_judge.py samples.csv --arms nvfp4,w4a16 --min-gain 0.10

The columns are arm, round, metric, value and better (higher or lower). The first arm is the incumbent.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from seatrial.ab.rule import MAX_ROUNDS, PLANNED_ROUNDS, Better, DecisionRule, Judgement, Sample, judge
from seatrial.ab.summary import conclusion, gains_table
from seatrial.base import sheets
from seatrial.base.errors import BadInput, quoted, suggest
from seatrial.base.verdict import Finding, Verdict
from seatrial.cli import command

COLUMNS = ("arm", "round", "metric", "value", "better")
DIRECTIONS: dict[str, Better] = {"higher": "higher", "lower": "lower"}
MAX_MIB = 16
MAX_SPREAD = 200  # between a metric's values. Past it, 1.401 was more likely a thousand and more
MAX_NAMES = 100  # of arms, and of metrics


@dataclass
class Judged(Judgement, command.Result):
    verdict: Verdict
    rule: DecisionRule
    notes: list[str]

    def text(self) -> str:
        return "\n".join([str(self.rule), *self.notes, gains_table(self), conclusion(self)])


def ab_judge(
    path: Path, arms: Sequence[str], min_gain: float = 0.10, deciding: Sequence[str] = (), rounds: int = PLANNED_ROUNDS
) -> Judged:
    samples, blanks = read_samples(path)
    notes = [f"Left out: rows without a value, {blanks.total()} in all."] if blanks else []
    arms = _as_written(arms, [sample.arm for sample in samples], f"{path}: --arms")
    if len(arms) < 2:
        raise BadInput("--arms needs the incumbent and at least one challenger, such as --arms nvfp4,w4a16.")
    if unasked := sorted({sample.arm for sample in samples} - set(arms)):
        notes.append(f"Left out: the arms {', '.join(unasked)}, which --arms does not name.")
    samples = [sample for sample in samples if sample.arm in arms]
    _require_one_unit(samples, path)
    metrics = list(dict.fromkeys(sample.metric for sample in samples))
    rule = DecisionRule(arms, _as_written(deciding, metrics, f"{path}: --deciding") or metrics, min_gain, rounds)
    cells = {(sample.arm, sample.round, sample.metric) for sample in samples}
    if alone := sum(
        not any((other, number, metric) in cells for other in (arms[1:] if arm == arms[0] else arms[:1]))
        for arm, number, metric in cells
    ):
        notes.append(f"Left out: {alone} figures of a round in which the other arm has none.")
    counts = Counter(sample.arm for sample in samples)
    acceptance = {  # the empty values may be its crashes, and the rest its good days
        arm: Finding(
            "inconclusive" if 3 * blanks[arm.casefold()] > counts[arm] else "pass", "many of its values are empty"
        )
        for arm in arms[1:]
    }
    judgement = judge(samples, rule, acceptance)
    verdict: Verdict = "inconclusive" if judgement.decision == "inconclusive" else "pass"
    return Judged(**vars(judgement), verdict=verdict, rule=rule, notes=notes)


def read_samples(path: Path) -> tuple[list[Sample], Counter[str]]:
    """Read the samples, and count each arm's empty values. Names match in any case, and keep their first spelling."""
    sheet = sheets.read_sheet(path, COLUMNS, MAX_MIB)
    mark = sheets.decimal_mark(path, (row["value"] for row in sheet.rows.values()), {",": "."}.get(sheet.separator))
    arms: dict[str, str] = {}
    firsts: dict[str, Sample] = {}
    samples, empty = [], Counter[str]()
    for line, row in sheet.rows.items():
        if not row["value"]:
            empty[row["arm"].casefold()] += 1
            continue
        sample = _sample(row, mark, f"{path}: line {line}")
        first = firsts.setdefault(sample.metric.casefold(), sample)
        if sample.better != first.better:
            raise BadInput(f"{path}: line {line}: better: {first.metric!r} was {first.better} above. Use one.")
        samples.append(replace(sample, arm=arms.setdefault(sample.arm.casefold(), sample.arm), metric=first.metric))
    if not samples:
        raise BadInput(f"{path}: there are no samples under its header.")
    if max(len(arms), len(firsts)) > MAX_NAMES or len({sample.round for sample in samples}) > MAX_ROUNDS:
        raise BadInput(f"{path}: past the limits of {MAX_NAMES} arms, {MAX_NAMES} metrics and {MAX_ROUNDS} rounds.")
    return samples, empty


def _sample(row: dict[str, str], mark: str, where: str) -> Sample:
    for column in ("arm", "metric"):
        if not row[column]:
            raise BadInput(f"{where}: {column}: it is empty. Fill it in on every row.")
    if not (number := re.fullmatch(r"(\d{1,9})([.,]0+)?", row["round"])):
        raise BadInput(f"{where}: round: {quoted(row['round'], 40)} is not a whole number.")
    value = sheets.read_number(row["value"], mark)
    if value is None or value < 0 or (value == 0 and row["metric"].lower() != "goodput_rps"):
        raise BadInput(f"{where}: value: {quoted(row['value'], 40)} is not a number above zero, which a ratio needs.")
    if (better := DIRECTIONS.get(row["better"].lower())) is None:
        raise BadInput(f"{where}: better: {quoted(row['better'], 40)} is not allowed. Write higher or lower.")
    return Sample(row["arm"], int(number[1]), row["metric"], value, better)


def _require_one_unit(samples: list[Sample], path: Path) -> None:
    values = defaultdict(list)
    for sample in filter(lambda sample: sample.value, samples):
        values[sample.metric].append(sample.value)
    for metric, figures in values.items():
        if max(figures) > MAX_SPREAD * min(figures):
            problem = f"{metric!r} runs from {min(figures):g} to {max(figures):g}"
            raise BadInput(f"{path}: {problem}. Use one unit, and no thousands separator.")


def _as_written(names: Sequence[str], known: list[str], where: str) -> list[str]:
    spellings = {name.casefold(): name for name in known}
    for name in names:
        if name.casefold() not in spellings:
            raise BadInput(f"{where}: there are no samples of {name!r}. {suggest(name, spellings.values())}")
    return list(dict.fromkeys(spellings[name.casefold()] for name in names))


def main(argv: list[str] | None = None) -> int:
    parser, names = command.parser(__doc__), command.listed(str)
    parser.add_argument("samples", type=Path, metavar="SAMPLES.csv")
    parser.add_argument("--arms", type=names, required=True, help=command.HELP["arms"])
    parser.add_argument("--min-gain", type=command.number(float, 0, 0.999), default=0.10, help="0.10 is 10%%.")
    parser.add_argument("--deciding", type=names, default=[], help="The metrics that decide. Default: all.")
    parser.add_argument(
        "--rounds",
        type=command.number(int, 1, MAX_ROUNDS),
        default=PLANNED_ROUNDS,
        help="The most rounds that you would have run. The intervals allow for a look after each.",
    )
    args = parser.parse_args(argv)
    return command.run(lambda: ab_judge(args.samples, args.arms, args.min_gain, args.deciding, args.rounds), args.json)


if __name__ == "__main__":
    raise SystemExit(main())
