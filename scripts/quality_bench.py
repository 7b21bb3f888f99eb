"""Score a served model on your own questions, or tell whether it is worse than another.

    python scripts/quality_bench.py --questions questions.jsonl
    python scripts/quality_bench.py --questions questions.csv --model q4 --against q8

Each row has `prompt` or `messages`, `expect`, and optionally `match`: words, exact, number or regex.
"""

import argparse
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from seatrial.base.errors import BadInput
from seatrial.base.verdict import Check
from seatrial.box.live import read_box
from seatrial.cli import command
from seatrial.client.api import Server
from seatrial.evidence.writer import Evidence, Recorded
from seatrial.models.questions import Question, read_questions
from seatrial.probes.stream import DEFAULT_SILENCE_S
from seatrial.probes.target import Target, awake
from seatrial.quality.answers import DEFAULT_MARGIN, ScoredReply, ScoreTally, Share, compare, score_finding
from seatrial.quality.asking import ask_questions
from seatrial.quality.record import AnsweredRow, QualityComparison, QualityRecord, answered_rows, shortened
from seatrial.spec.release import Release
from seatrial.spec.task_kinds import is_chat

SHOWN_ROWS, SHOWN_CHARS = 20, 160


@dataclass(frozen=True)
class QualityOptions:
    url: str = ""
    model: str = ""
    against: str = ""
    against_url: str = ""
    margin: float = DEFAULT_MARGIN
    min_score: float | None = None
    max_tokens: int = 0
    concurrency: int = 1


@dataclass
class Quality(Recorded):
    model: str
    score: float
    interval: Share
    rows: list[AnsweredRow]
    against: str | None = None
    against_score: float | None = None
    difference: Share | None = None  # `score` less `against_score`
    changed: int | None = None
    better: int | None = None
    worse: int | None = None
    more_questions: int | None = None

    def text(self) -> str:
        listed = [row for row in self.rows if (row.got_worse if self.against else not row.right)]
        lines = [f"{'Worse' if self.against else 'Wrong'}:"] if listed else []
        for row in listed[:SHOWN_ROWS]:
            replies = {self.against: row.against_reply} if self.against else {}
            replies |= {self.model: row.error or row.reply}
            lines += [f"  {row.place}: {_one_line(row.prompt)}", f"      expected: {_one_line(row.expect)}"]
            lines += [f"      {name}: {_one_line(reply or '')}" for name, reply in replies.items()]
        lines += [f"  and {len(listed) - SHOWN_ROWS} more"] if len(listed) > SHOWN_ROWS else []
        lines += [f"{check.name}: {check.detail}" for check in self.checks]
        return "\n".join([*lines, f"Each reply: {self.transcript}", f"{self.verdict}: {self.outcome}"])


def quality_bench(path: Path, options: QualityOptions | None = None) -> Quality:
    options, questions = options or QualityOptions(), read_questions(path)
    targets = _targets(options)
    (name, *others), asked = targets, {}
    with Evidence("quality", "-against-".join(targets)) as evidence:
        evidence.describe(f"{len(questions)} questions of {path.name}, at temperature 0.")
        for lane, target in targets.items():
            with evidence.step("ask", lane):
                asked[lane] = _ask(target, questions, options)
                finding = score_finding(asked[lane], options.min_score if lane == name else None)
                if others and any(answer.error for answer in asked[lane]):  # the comparison says what follows from it
                    finding = replace(finding, verdict="inconclusive")
                evidence.add_check(finding.named(f"{lane}.score"))
        rows, tally = answered_rows(questions, *asked.values()), ScoreTally.of(asked[name])
        scored: dict[str, Any] = {"model": name, "score": tally.score.mean, "interval": tally.score, "rows": rows}
        evidence.describe("\n" + "\n".join(_transcript_entry(row, list(targets)) for row in rows))
        if not others:
            evidence.attach(QualityRecord(answers=rows))
            outcome = f"{name} answered {tally.right} of {tally.asked} right."
            if options.min_score is None:
                outcome += " The score is measured, not judged: give --min-score or --against."
            return Quality(**vars(evidence.finish(outcome)), **scored)
        paired = compare(asked[name], asked[others[0]], (name, others[0]), options.margin)
        comparison = QualityComparison.of((name, others[0]), paired, rows)
        evidence.attach(QualityRecord([comparison]))
        evidence.add_check(Check("difference", paired.verdict, str(paired)))
        is_under = options.min_score is not None and tally.score.mean < options.min_score
        recorded = evidence.finish(paired.sentence + (f" {name} is under --min-score." if is_under else ""))
    return Quality(
        **vars(recorded),
        **scored,
        against=others[0],
        against_score=comparison.against_score,
        **{key: getattr(paired, key) for key in ("difference", "changed", "better", "worse", "more_questions")},
    )


def _targets(options: QualityOptions) -> dict[str, Target]:
    """Return the model to score, and then any to compare it with, by the names to show."""
    server, other = Server(options.url or _live().url), None
    if options.against or options.against_url:
        other_server = Server(options.against_url) if options.against_url else server
        other = _target(other_server, options.against, is_live=not (options.url or options.against_url))
    name = options.model
    if other and not (name or options.against_url):
        rest = [model.id for model in server.models() if is_chat(model.task) and model.id != other.model.id]
        name = rest[0] if len(rest) == 1 else ""
    target = _target(server, name, is_live=not options.url)
    if other is None:
        return {target.model.id: target}
    if target.server.root == other.server.root and other.model.id in (target.model.id, *target.model.aliases):
        raise BadInput(
            f"--against: {other.model.id} is the model that is scored. Name another lane, or give --against-url. "
            "To compare two arms of one lane, set `questions` in [ab]."
        )
    return {
        target.model.id: target,
        other.model.id + ("-reference" if other.model.id == target.model.id else ""): other,
    }


def _target(server: Server, name: str, *, is_live: bool) -> Target:
    model = server.chat_model(name)
    if not is_chat(model.task):
        raise BadInput(f"{model.id} does not chat: its task is {model.task}. Name a chat lane.")
    if lane := _live().shape.lanes.get(model.id) if is_live else None:  # ask as its acceptance does
        server = Server(server.root, lane.answer_timeout_s, lane.accept.chat_options)
    return Target(server, model)


def _ask(target: Target, questions: Sequence[Question], options: QualityOptions) -> list[ScoredReply]:
    """Wake the lane only now: two lanes on demand may not fit together."""
    target.model = awake(target.server, target.server.chat_model(target.model.id), DEFAULT_SILENCE_S)
    return ask_questions(target, questions, options.max_tokens, options.concurrency)


def _live() -> Release:
    return read_box().require_live()


def _transcript_entry(row: AnsweredRow, names: list[str]) -> str:
    replies = zip(names, [(row.right, row.reply), (row.against_right, row.against_reply)], strict=False)
    lines = [f"    {'right' if right else 'WRONG'}  {name}: {reply!r}" for name, (right, reply) in replies]
    return "\n".join([f"{row.place}: {row.prompt!r}, expecting {row.expect!r}", *lines, *filter(None, [row.error])])


def _one_line(text: str) -> str:
    return shortened(" ".join(text.split()), SHOWN_CHARS)


def make_parser() -> argparse.ArgumentParser:
    parser, number = command.parser(__doc__, "url", "model"), command.number
    parser.add_argument("--questions", type=Path, required=True, metavar="FILE", help="JSON Lines or CSV.")
    parser.add_argument("--against", default="", metavar="LANE", help="Compare with this lane, question by question.")
    parser.add_argument("--against-url", default="", help="The server of that lane, if it is another one.")
    margin_help = "The loss that is still no worse. 0.05 is 5 points."
    command.option(parser, QualityOptions, "margin", number(float, 0.001, 0.999), margin_help)
    parser.add_argument("--min-score", type=number(float, 0, 1), help="Fail under this share of right answers.")
    tokens_help = "The longest reply. Default: a quarter of the context, up to 4,096."
    parser.add_argument("--max-tokens", type=number(int, 1), default=0, help=tokens_help)
    command.option(parser, QualityOptions, "concurrency", number(int, 1, 1000), "Questions at once.")
    return parser


def main(argv: list[str] | None = None) -> int:
    args = make_parser().parse_args(argv)
    return command.run(lambda: quality_bench(args.questions, command.options(QualityOptions, args)), args.json)


if __name__ == "__main__":
    raise SystemExit(main())
