"""The quick checks of one lane. Each makes the model do real work: /health proves only that it loaded."""

import math
import re
import secrets
import time
from typing import Any

from seatrial.base.verdict import Finding, passes_if
from seatrial.client.api import ServedModel, Server
from seatrial.client.messages import READ_FILE, tool_calls, without_thinking
from seatrial.spec.shape import KnownAnswer

ANSWER_TOKENS = 4096  # room for a model that thinks first

QUERY = "How many people live in Berlin?"
RELATED = "Berlin has a population of about 3.7 million registered inhabitants."
UNRELATED = "Knead the dough for ten minutes, then leave it to rise under a damp cloth."


def health(model: ServedModel | None) -> Finding:
    ready = model is not None and model.ready
    return Finding(passes_if(ready), "ready" if ready else "not listed" if model is None else "not ready")


def context(server: Server, model: ServedModel, expected: int) -> Finding:
    figures = {"context": model.context, "expected": expected}
    if model.context is None:
        return Finding("inconclusive", "the lane does not report its context", figures)
    detail = f"the lane serves {model.context} tokens, and the shape asks for {expected}"
    return Finding(passes_if(model.context == expected), detail, figures)


def known_answer(server: Server, model: ServedModel, known: KnownAnswer) -> Finding:
    began = time.monotonic()
    message = chat(server, model, [{"role": "user", "content": known.prompt}])
    reply = answer_text(message)
    figures = {**known.model_dump(), "reply": reply[:500], "wall_s": round(time.monotonic() - began, 3)}
    detail = f"{known.prompt!r:.80} got {reply!r:.120}, expecting {known.expect!r:.80}"
    if message["finish_reason"] == "length" and (not reply or states(reply, known.expect)):
        # When a template opens the thinking, nothing tells cut-off guesses from an answer.
        return Finding("inconclusive", f"{detail}, but the reply never ended. Ask for a short answer", figures)
    return Finding(passes_if(states(reply, known.expect)), detail, figures)


def decode(server: Server, model: ServedModel) -> Finding:
    reply = answer_text(chat(server, model, [{"role": "user", "content": "Say hello."}]))
    return Finding(passes_if(bool(reply)), f"replied {reply!r:.120}", {"reply": reply[:500]})


def tool_call(server: Server, model: ServedModel) -> Finding:
    path = f"logs/boot-{secrets.randbelow(90000) + 10000}.txt"
    messages = [{"role": "user", "content": f"Use your tool to read the file {path}"}]
    message = chat(server, model, messages, tools=[READ_FILE], tool_choice="auto")
    calls = tool_calls(message)
    got = f"got {calls!r:.200}" if calls else f"got no tool call, but {answer_text(message)!r:.100}"
    passed = calls == [("read_file", {"path": path})]
    return Finding(passes_if(passed), f"asked for read_file({path!r}), {got}", {"calls": calls})


def embedding(server: Server, model: ServedModel) -> Finding:
    data = server.post("/v1/embeddings", {"model": model.id, "input": [QUERY, UNRELATED, RELATED]})["data"]
    query, unrelated, related = (row["embedding"] for row in sorted(data, key=lambda row: row["index"]))
    return _ranking(_cosine(query, related), _cosine(query, unrelated), dimensions=len(query))


def reranking(server: Server, model: ServedModel) -> Finding:
    # The related text goes second, so that a lane that keeps the order it was given cannot pass.
    body = {"model": model.id, "query": QUERY, "documents": [UNRELATED, RELATED]}
    scores = {row["index"]: row["relevance_score"] for row in server.post("/v1/rerank", body)["results"]}
    return _ranking(scores[1], scores[0])


def chat(server: Server, model: ServedModel, messages: list[dict[str, Any]], **extra: Any) -> dict[str, Any]:
    most = min(ANSWER_TOKENS, (model.context or ANSWER_TOKENS) // 4)
    body = {"model": model.id, "messages": messages, "temperature": 0, "max_tokens": most, **extra}
    choice = server.post("/v1/chat/completions", body)["choices"][0]
    return {**choice["message"], "finish_reason": choice.get("finish_reason")}


def answer_text(message: dict[str, Any]) -> str:
    return without_thinking(message.get("content") or "")


def states(reply: str, expect: str) -> bool:
    """Tell whether the reply holds the text as a whole: 42 is not in 142, 42.5 or -42, nor Paris in Parisian."""
    expect = expect.strip()
    before = r"(?<![A-Za-z0-9])" if expect[0].isascii() and expect[0].isalnum() else ""
    after = r"(?![A-Za-z0-9])" if expect[-1].isascii() and expect[-1].isalnum() else ""
    before += r"(?<!\d[.,])(?<![\s=(][-\u2212.])" if expect[0].isdigit() else ""
    after += r"(?![.,]\d)" if expect[-1].isdigit() else ""
    words = r"\s+".join(map(re.escape, expect.split()))
    return re.search(before + words + after, f" {reply}", re.IGNORECASE) is not None


def _cosine(a: list[float], b: list[float]) -> float:
    lengths = math.hypot(*a) * math.hypot(*b)
    return sum(x * y for x, y in zip(a, b, strict=True)) / lengths if lengths else math.nan


def _ranking(related: float, unrelated: float, **figures: int) -> Finding:
    detail = f"the related text scores {related:.3f}, the unrelated one {unrelated:.3f}"
    if not math.isfinite(related - unrelated):
        return Finding("fail", detail, figures)
    # The margin keeps rounding noise between two equal scores from deciding.
    passed = related - unrelated > 1e-3
    return Finding(passes_if(passed), detail, {"related": related, "unrelated": unrelated, **figures})
