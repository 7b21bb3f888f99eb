"""Hide a code in long, fresh prompts, and check that the model recalls it from a cold start.

    python scripts/needle_probe.py --url http://127.0.0.1:8001 --tokens 1000,8000 --depths 0.1,0.5

Each cell also times the prefill, and the decoding at that depth. --repeats times the decoding again on the warm
prefix, without paying for the prefill twice.
"""

from __future__ import annotations

import itertools
import random
import secrets
import sys
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from seatrial.base.console import Elapsed
from seatrial.base.errors import BadInput
from seatrial.base.tables import shown, table
from seatrial.base.verdict import Finding, Verdict
from seatrial.checks.lane_checks import without_thinking
from seatrial.cli import command
from seatrial.evidence.writer import Evidence, Recorded
from seatrial.gate import CleanWindow, wait_for_idle
from seatrial.probes import probing
from seatrial.probes.needles import VARIANTS, Needles, hide
from seatrial.probes.reply import Reply
from seatrial.probes.sizing import Size, fit, is_off, is_shortened
from seatrial.probes.target import Target

THINKING_TOKENS = 4096  # the longest reply of a model that thinks first, window allowing
MULTI_VALUE_TOKENS = 48
REPEAT_FAILED = "a repeat failed"
MIN_TIMED_TOKENS = 16  # a shorter reply times the first burst of speculation, not the decoding


@dataclass(frozen=True)
class Work:
    tokens: int
    depth: float = 0.5
    variant: str = "single"
    stream: bool = True
    gen_tokens: int = 64
    repeats: int = 0

    @property
    def name(self) -> str:
        return f"{self.variant}.{self.tokens}.at-{self.depth:g}"


@dataclass
class Repeat:
    warm: bool | None
    ttft_s: float | None
    decode_tps: float | None


@dataclass
class Cell:
    tokens: int
    depth: float
    variant: str
    verdict: Verdict
    detail: str
    prompt_tokens: int | None
    completion_tokens: int | None
    recalled: bool | None
    cold: bool | None
    clean: bool | None
    ttft_s: float | None
    first_answer_s: float | None
    decode_tps: float | None
    wall_s: float
    answer: str
    unclean_because: list[str]
    spec: dict[str, Any] | None
    repeats: list[Repeat] = field(default_factory=list)

    def finding(self) -> Finding:
        figures = {key: value for key, value in asdict(self).items() if key not in ("verdict", "detail")}
        return Finding(self.verdict, self.detail, figures)


@dataclass
class NeedleProbe(Recorded):
    cells: list[Cell]

    def text(self) -> str:
        columns = ["tokens", "prompt_tokens", "depth", "variant", "recalled", "cold", "clean", "ttft_s", "decode_tps"]
        rows = [
            [
                *(getattr(cell, name) for name in columns),
                " ".join(shown(r.decode_tps) for r in cell.repeats),
                cell.wall_s,
            ]
            for cell in self.cells
        ]
        return f"{table([*columns, 'repeats_tps', 'wall_s'], rows)}\n{super().text()}"


def needle_probe(
    target: Target, grid: Sequence[Work], *, wait: bool = True, config: str = "", history: Path | None = None
) -> NeedleProbe:
    for work in grid:
        target.room(work.tokens, work.gen_tokens)
        if work.variant == "multi-value" and work.gen_tokens < MULTI_VALUE_TOKENS:
            raise BadInput(f"Four codes need --gen-tokens of {MULTI_VALUE_TOKENS} or more.")
    cells = []
    with Evidence("needle", target.model.id) as evidence:
        if wait:
            wait_for_idle(target.metrics_url)
        for number, work in enumerate(grid, 1):
            with evidence.step(f"needle {number} of {len(grid)}"), Elapsed(work.name):
                cells.append(probe_cell(target, work, wait=wait))
                evidence.add_check(cells[-1].finding().named(work.name))
            probing.record(
                target, [{"workload": {"probe": "needle", **asdict(work)}, **asdict(cells[-1])}], config, history
            )
        recalled = sum(cell.recalled is True for cell in cells)
        return NeedleProbe(**vars(evidence.finish(f"Recalled {recalled} of {len(cells)}.")), cells=cells)


def probe_cell(target: Target, work: Work, *, wait: bool = False) -> Cell:
    rng, salt = random.Random(), secrets.token_hex(16)
    needles = hide(work.variant, work.depth, rng)
    size = fit(target, target.room(work.tokens, work.gen_tokens), needles.frame)
    prompt = size.prompt(needles.frame, rng)
    room = target.largest_prompt(size.tokens) or THINKING_TOKENS
    most = max(work.gen_tokens, min(THINKING_TOKENS, room)) if target.thinks else work.gen_tokens

    def ask(body: dict[str, Any]) -> tuple[Reply, CleanWindow]:
        with CleanWindow(target.metrics_url, confirm=1, wait=wait) as window:
            reply = target.client.chat(body)
            window.sent(reply.prompt_tokens, reply.completion_tokens, reply.cached_tokens)
        return reply, window

    reply, window = ask(target.request(prompt, work.gen_tokens, most, stream=work.stream, salt=salt))
    cell = _judge(target, work, needles, size, reply, window)
    for _ in range(0 if reply.error else work.repeats):
        again, window = ask(target.request(prompt, work.gen_tokens, work.gen_tokens, salt=salt, warm=True))
        cached = window.delta.get("prefix_cache_hits") if again.cached_tokens is None else again.cached_tokens
        cell.repeats.append(
            Repeat(None if cached is None else cached > size.tokens / 2, again.ttft_s, _decode_tps(again))
        )
        if window.clean is not True and cell.clean is not False:
            cell.clean, cell.unclean_because = window.clean, window.reasons
        if again.error:
            cell.verdict, cell.detail = "fail", f"{REPEAT_FAILED}: {again.error}"
            break
    return cell


def _judge(target: Target, work: Work, needles: Needles, size: Size, reply: Reply, window: CleanWindow) -> Cell:
    answer = without_thinking(reply.text)
    still_thinking = not answer and reply.finish_reason == "length" and bool(reply.reasoning or reply.text.strip())
    recalled = None if reply.error or still_thinking else needles.recalled(answer)
    cold = None if reply.error else target.was_cold([reply], window)
    verdict: Verdict
    if reply.error:
        verdict, detail = "inconclusive" if reply.status in (401, 403) else "fail", reply.error
    elif reply.prompt_tokens is None:
        verdict, detail = "inconclusive", "the reply has no usage, so the prompt's size is unproven"
    elif is_shortened(size, reply.prompt_tokens, target):
        verdict, detail = "fail", f"the server shortened the prompt from {size.tokens} to {reply.prompt_tokens} tokens"
    elif still_thinking:
        verdict, detail = "inconclusive", f"the model was still thinking after {reply.completion_tokens} tokens"
    elif not recalled:
        verdict, detail = "fail", f"expected {', '.join(needles.codes)}, got {answer!r:.100}"
    elif cold is False or (cold is None and window.delta.get("prefix_cache_hits")):
        verdict, detail = (
            "inconclusive",
            f"the server {'may have taken' if cold is None else 'took'} part of the prompt from its cache",
        )
    elif is_off(reply.prompt_tokens, work.tokens):
        verdict, detail = "inconclusive", f"the prompt came to {reply.prompt_tokens} tokens, not {work.tokens}"
    else:
        how = "cold" if cold else "not proven cold"
        verdict, detail = "pass", f"recalled from {reply.prompt_tokens} tokens, {how}, in {reply.wall_s:.1f} s"
        detail += "; the reply was too short or too bunched to time" if work.stream and not _decode_tps(reply) else ""
    return Cell(
        tokens=work.tokens,
        depth=work.depth,
        variant=work.variant,
        verdict=verdict,
        detail=detail,
        prompt_tokens=reply.prompt_tokens,
        completion_tokens=reply.completion_tokens,
        recalled=recalled,
        cold=cold,
        clean=window.clean,
        ttft_s=reply.ttft_s,
        first_answer_s=reply.first_answer_s,
        decode_tps=_decode_tps(reply),
        wall_s=reply.wall_s,
        answer=answer[:200],
        unclean_because=window.reasons,
        spec=window.spec,
    )


def _decode_tps(reply: Reply) -> float | None:
    return 1 / reply.tpot_s if reply.tpot_s and (reply.completion_tokens or 0) >= MIN_TIMED_TOKENS else None


def lengths(target: Target, asked: Sequence[int | str] | None, gen_tokens: int) -> list[int]:
    """`max` is the longest prompt that fits. With nothing asked: 1000, then four times as much each, up to that."""
    most = target.largest_prompt(gen_tokens)
    if most is None and (asked is None or "max" in asked):
        raise BadInput(f"{target.model.id} does not report its window. Give --tokens as numbers.")
    if asked is None:
        asked = [*itertools.takewhile(lambda size: size < (most or 0), (1000 * 4**i for i in itertools.count())), "max"]
    return [(most or 0) if size == "max" else int(size) for size in asked]


def main(argv: list[str] | None = None) -> int:
    parser, number, listed = probing.parser(__doc__), command.number, command.listed
    size = number(int, 1)
    parser.add_argument(
        "--tokens",
        type=listed(lambda text: text if text == "max" else size(text)),
        help="Prompt lengths, or `max`. Default: from 1000 up to the window.",
    )
    parser.add_argument("--depths", type=listed(number(float, 0, 1)), default=[0.5], help="0 is the start, 1 the end.")
    parser.add_argument("--variant", choices=VARIANTS, default="single")
    parser.add_argument(
        "--gen-tokens", type=number(int, MIN_TIMED_TOKENS), default=64, help="The reply's forced length."
    )
    parser.add_argument("--repeats", type=number(int, 0, 100), default=0, help="More decodes, on the warm prefix.")
    parser.add_argument("--no-stream", action="store_true")
    args = parser.parse_args(argv)

    def job() -> NeedleProbe:
        target = probing.connect(args)
        cells = probing.grid(lengths(target, args.tokens, args.gen_tokens), args.depths)
        grid = [Work(*cell, args.variant, not args.no_stream, args.gen_tokens, args.repeats) for cell in cells]
        return needle_probe(target, grid, wait=not args.no_wait, config=args.config, history=args.history)

    return command.run(job, args.json)


if __name__ == "__main__":
    sys.exit(main())
