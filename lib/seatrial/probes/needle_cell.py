"""One cell of a needle probe: send a long prompt cold, check that its code is recalled, and time it."""

import math
import random
import secrets
from dataclasses import asdict, dataclass, field
from typing import Any

from seatrial.base.errors import quoted
from seatrial.base.verdict import Finding, Verdict
from seatrial.client.thinking import without_thinking
from seatrial.gate import CleanWindow
from seatrial.probes.junk import is_garbled
from seatrial.probes.needles import Needles, hide
from seatrial.probes.reply import Reply
from seatrial.probes.sizing import Size, fit, is_off, is_shortened
from seatrial.probes.target import Target

THINKING_TOKENS = 4096  # the longest reply of a model that thinks first, window allowing
REWORDING_CHARS = 40
REPEAT_FAILED = "a repeat failed"
MIN_TIMED_TOKENS = 16  # a shorter reply times the first burst of speculation, not the decoding


@dataclass(frozen=True)
class NeedleWork:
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
class NeedleCell:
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
    # These have no annotation, so they are not dataclass fields and are not stored.
    has_failed_repeat = False
    shortest_forced_reply = math.inf  # in tokens

    def finding(self) -> Finding:
        figures = {key: value for key, value in asdict(self).items() if key not in ("verdict", "detail")}
        return Finding(self.verdict, self.detail, figures)


def probe_cell(target: Target, work: NeedleWork, *, wait: bool = False) -> NeedleCell:
    rng, salt = random.Random(), secrets.token_hex(16)
    needles = hide(work.variant, work.depth, rng)
    size = fit(target, target.room(work.tokens, work.gen_tokens), needles.frame)
    prompt = size.prompt(needles.frame, rng)
    room = target.largest_prompt(size.tokens) or THINKING_TOKENS
    most = max(work.gen_tokens, min(THINKING_TOKENS, room)) if target.thinks else work.gen_tokens
    forced_lengths: list[int] = []

    def ask(body: dict[str, Any]) -> tuple[Reply, CleanWindow]:
        with CleanWindow(target.metrics_url, confirm=1, wait=wait) as window:
            reply = target.client.chat(body)
            window.sent(reply.prompt_tokens, reply.completion_tokens, reply.cached_tokens)
        reply.error = reply.error or target.mismatch(reply) or _garbled(reply)
        if body.get("ignore_eos") and reply.completion_tokens is not None:
            forced_lengths.append(reply.completion_tokens)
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
            cell.verdict, cell.detail, cell.has_failed_repeat = "fail", f"{REPEAT_FAILED}: {again.error}", True
            break
        answer = without_thinking(again.text)
        # A repeat has no room for thinking, so it may be cut before it gets as far as the first reply's code.
        is_cut = target.thinks and len(answer) < _chars_to_recall(reply, needles) + REWORDING_CHARS
        if cell.recalled and not is_cut and not needles.recalled(answer):
            cell.verdict = "fail"
            cell.detail = f"{REPEAT_FAILED}: expected {', '.join(needles.codes)}, got {quoted(answer, 100)}"
    cell.shortest_forced_reply = min(forced_lengths, default=math.inf)
    return cell


def _chars_to_recall(reply: Reply, needles: Needles) -> int:
    answer = without_thinking(reply.text)
    return max(answer.find(code) + len(code) for code in needles.codes)


def _garbled(reply: Reply) -> str | None:
    text = reply.reasoning + reply.text
    return f"the reply is garbled: {quoted(text, 100)}" if is_garbled(text) else None


def _judge(
    target: Target, work: NeedleWork, needles: Needles, size: Size, reply: Reply, window: CleanWindow
) -> NeedleCell:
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
        verdict, detail = "fail", f"expected {', '.join(needles.codes)}, got {quoted(answer, 100)}"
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
        if work.stream and not _decode_tps(reply):
            detail += "; the reply was too short, or came too fast, to time"
    return NeedleCell(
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
