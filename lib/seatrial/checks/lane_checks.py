"""The quick checks of one lane. Each makes the model do real work: /health proves only that it loaded."""

import random
import re
import secrets
import time
from typing import Any

from seatrial.base.errors import quoted
from seatrial.base.verdict import Finding, passes_if
from seatrial.checks.ranking import ANSWERS, cosine, judge_ranking, ranking_questions
from seatrial.client import pooling
from seatrial.client.api import TOKENS_PER_TIMEOUT, BadReply, ServedModel, Server
from seatrial.client.messages import READ_FILE, tool_calls
from seatrial.client.thinking import without_thinking
from seatrial.probes.junk import junk_in
from seatrial.probes.reply import Reply, read_completion
from seatrial.spec.shape import KnownAnswer

ANSWER_TOKENS = 4096  # room for a model that thinks first
PACE_TOKENS = 4
SLOWDOWN = 3  # how much slower than its first tokens a whole reply may come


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
    detail = f"{quoted(known.prompt, 80)} got {quoted(reply, 120)}, expecting {quoted(known.expect, 80)}"
    if junk := junk_in(reply, f"{known.prompt} {known.expect}"):
        return Finding("fail", f"{detail}, but {junk}", figures)
    if message["finish_reason"] == "length" and (not reply or states(reply, known.expect)):
        # When a template opens the thinking, nothing tells cut-off guesses from an answer.
        return Finding("inconclusive", f"{detail}, but the reply never ended. Ask for a short answer", figures)
    return Finding(passes_if(states(reply, known.expect)), detail, figures)


def decode(server: Server, model: ServedModel) -> Finding:
    reply = answer_text(chat(server, model, [{"role": "user", "content": "Say hello."}]))
    junk = junk_in(reply) if any(map(str.isalnum, reply)) else "it has no words"
    detail = f"replied {quoted(reply, 120)}" + (f", but {junk}" if junk else "")
    return Finding(passes_if(not junk), detail, {"reply": reply[:500]})


def tool_call(server: Server, model: ServedModel) -> Finding:
    path = f"logs/boot-{secrets.randbelow(90000) + 10000}.txt"
    messages = [{"role": "user", "content": f"Use your tool to read the file {path}"}]
    message = chat(server, model, messages, tools=[READ_FILE], tool_choice="auto")
    calls = tool_calls(message)
    got = f"got {quoted(calls, 200)}" if calls else f"got no tool call, but {quoted(answer_text(message), 100)}"
    if junk := junk_in(answer_text(message)):
        got += f", and beside the call {junk}" if calls else ""
    passed = calls == [("read_file", {"path": path})] and not junk
    return Finding(passes_if(passed), f"asked for read_file({path!r}), {got}", {"calls": calls})


def embedding(server: Server, model: ServedModel) -> Finding:
    rng = random.Random()
    questions, texts = ranking_questions(rng), rng.sample([*ANSWERS, *ANSWERS.values()], 2 * len(ANSWERS))
    vectors = dict(zip(texts, pooling.embed(server, model, texts), strict=True))
    scores = [[cosine(vectors[question.query], vectors[text]) for text in question.texts] for question in questions]
    return judge_ranking(questions, scores, dimensions=len(vectors[texts[0]]))


def reranking(server: Server, model: ServedModel) -> Finding:
    questions = ranking_questions(random.Random())
    scores = [pooling.rerank(server, model, question.query, question.texts) for question in questions]
    return judge_ranking(questions, scores)


def chat(server: Server, model: ServedModel, messages: list[dict[str, Any]], **extra: Any) -> dict[str, Any]:
    """Return the reply's message. A few tokens are asked for first: their pace sets how long the whole may take."""
    began = time.monotonic()
    _complete(server, model, {"messages": [{"role": "user", "content": "Count to ten."}], "max_tokens": PACE_TOKENS})
    token_s = min(SLOWDOWN * (time.monotonic() - began) / PACE_TOKENS, server.answer_timeout_s / TOKENS_PER_TIMEOUT)
    most = min(ANSWER_TOKENS, (model.context or ANSWER_TOKENS) // 4)
    reply = _complete(server, model, {"messages": messages, "max_tokens": most, **extra}, most * token_s)
    message = {"role": "assistant", "content": reply.text, "tool_calls": reply.tool_calls}
    return message | {reply.reasoning_key: reply.reasoning, "finish_reason": reply.finish_reason}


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


def _complete(server: Server, model: ServedModel, body: dict[str, Any], decode_s: float = 0) -> Reply:
    body = {"model": model.id, "temperature": 0, **server.chat_options, **body}
    reply = read_completion(server.ask("/v1/chat/completions", body, decode_s))
    if problem := reply.error or model.mismatch(reply.model):
        raise BadReply(problem)
    return reply
