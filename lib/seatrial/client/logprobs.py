"""How far two models' next-token probabilities differ on fixed prompts. It shows quantization damage cheaply."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from seatrial.base import paths
from seatrial.base.console import encodable
from seatrial.base.errors import CouldNotRun
from seatrial.client.api import Server

TOP = 20  # the most that vLLM gives by default
CUTS = (0.2, 0.4, 0.6)
FLOOR = 1e-9

Top = dict[str, float]  # the likeliest next tokens, with their probabilities


@dataclass(frozen=True)
class Divergence:
    prompts: int
    top1: float  # the share of prompts on which both pick the same token
    kl: float  # the mean, in nats. A lower bound, since unlikely tokens are lumped together
    worst_kl: float

    def __str__(self) -> str:
        return (
            f"KL {self.kl:.4f} (worst {self.worst_kl:.3f}), the same token on {self.top1:.0%} of {self.prompts} prompts"
        )


def prompts() -> list[str]:
    """Return the starts of each sample paragraph. Asking for one token after each works alike on every engine."""
    text = paths.packaged("sample_text.txt").read_text("utf-8")
    paragraphs = [paragraph.split(" ") for paragraph in text.split("\n\n")]
    return [" ".join(words[: int(len(words) * cut)]).rstrip() for words in paragraphs for cut in CUTS]


def read_tops(server: Server, model: str, after: Sequence[str | list[int]] | None = None) -> list[Top]:
    tops = []
    for prompt in prompts() if after is None else after:
        body = {"model": model, "prompt": prompt, "max_tokens": 1, "temperature": 0, "logprobs": TOP}
        tops.append(_read_top(server.ask("/v1/completions", body), server))
    return tops


def compare(reference: Sequence[Top], other: Sequence[Top]) -> Divergence | None:
    """Compare two models' probabilities. Return None if over half of the prompts have no figures."""
    pairs = [(p, q) for p, q in zip(reference, other, strict=True) if p and q]
    if len(pairs) * 2 <= len(reference):
        return None
    divergences = [_kl(p, q) for p, q in pairs]
    agreed = statistics.fmean(max(p, key=p.__getitem__) == max(q, key=q.__getitem__) for p, q in pairs)
    return Divergence(len(pairs), round(agreed, 4), round(statistics.fmean(divergences), 6), round(max(divergences), 6))


def distance(p: Top, q: Top) -> float:
    """Return the total variation, from 0 to 1. Spaces around a token are ignored, since engines differ on them."""
    gaps: dict[str, float] = {}
    for top, sign in ((p, 1), (q, -1)):
        for token, share in top.items():
            gaps[token.strip()] = gaps.get(token.strip(), 0) + sign * share
    return (sum(map(abs, gaps.values())) + abs(sum(gaps.values()))) / 2


def _read_top(reply: Any, server: Server) -> Top:
    top: Top = {}
    try:
        given = reply["choices"][0].get("logprobs") or {}
        if given.get("content"):  # llama.cpp answers in the form of a chat
            pairs = [(entry["token"], entry["logprob"]) for entry in given["content"][0]["top_logprobs"]]
        else:
            pairs = list((given.get("top_logprobs") or [{}])[0].items())
        for token, logprob in pairs:  # parts of characters may all print alike
            top[encodable(token)] = top.get(encodable(token), 0) + math.exp(logprob)
        if all(map(math.isfinite, top.values())):
            return top
    except (LookupError, TypeError, AttributeError, ArithmeticError):
        pass
    raise CouldNotRun(f"{server.root} does not give log-probabilities in the OpenAI form.")


def _kl(p: Top, q: Top) -> float:
    # A token missing from q's list is at most as likely as the last on it. Where that says nothing, it is lumped.
    ceiling = min(min(q.values()), max(1 - sum(q.values()), FLOOR))
    cells = [(share, q.get(token, ceiling)) for token, share in p.items() if token in q or share > ceiling]
    cells.append((1 - sum(a for a, _ in cells), 1 - sum(b for _, b in cells)))
    return max(sum(a * math.log(a / max(b, FLOOR)) for a, b in cells if a > 1e-6), 0)
