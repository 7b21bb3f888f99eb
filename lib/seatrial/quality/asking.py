"""Putting the questions to a served model."""

import asyncio
from collections.abc import Sequence

from seatrial.base.console import Elapsed
from seatrial.client.api import Refused
from seatrial.models.questions import Question
from seatrial.probes import stream
from seatrial.probes.reply import Reply, read_reply
from seatrial.probes.target import Target
from seatrial.quality.answers import ScoredReply
from seatrial.quality.scoring import Scorer

REPLY_TOKENS = 4096  # room for a model that thinks first
KEPT_CHARS = 2000  # of a reply, once it is scored
TRIES = 2
FAILURES_IN_A_ROW = 5  # then the fault is the server's, and not a question's


def ask_questions(
    target: Target, questions: Sequence[Question], max_tokens: int = 0, users: int = 1
) -> list[ScoredReply]:
    """Ask each question at temperature 0, `users` at a time, and score the replies."""
    options = {"model": target.model.id, "temperature": 0, "stream": True, **target.server.chat_options}
    options["max_tokens"] = max_tokens or min(REPLY_TOKENS, (target.model.context or REPLY_TOKENS) // 4)
    scorer, waiting = Scorer(questions), iter(enumerate(questions))
    answers: dict[int, ScoredReply] = {}
    failures = 0

    async def user(progress: Elapsed) -> None:
        nonlocal failures
        for number, question in waiting:
            if failures >= FAILURES_IN_A_ROW:
                return
            own = {"messages": question.messages} | ({"tools": question.tools} if question.tools else {})
            reply = await _reply(target, stream.encode(options | own))
            failures = failures + 1 if reply.error and reply.status != 400 else 0
            if reply.error and (failures >= FAILURES_IN_A_ROW or reply.status in (401, 403)):
                raise Refused(f"{target.model.id} stopped answering: {reply.error}", reply.status or 0)
            answers[number] = _answer(scorer, question, reply)
            progress.label = f"asking {target.model.id}, {len(answers)} of {len(questions)} done"

    async def all_users(progress: Elapsed) -> None:
        await asyncio.gather(*(user(progress) for _ in range(users)))

    with Elapsed(f"asking {target.model.id}") as progress:
        stream.run(all_users(progress))
    return [answers[number] for number in range(len(questions))]


async def _reply(target: Target, payload: bytes) -> Reply:
    for _ in range(TRIES):
        reply = read_reply((await target.client.exchange(payload))[0])
        reply.error = reply.error or target.mismatch(reply)
        if not reply.error or reply.status in range(400, 500) or reply.wall_s > target.server.answer_timeout_s:
            break
    return reply


def _answer(scorer: Scorer, question: Question, reply: Reply) -> ScoredReply:
    if reply.error:
        return ScoredReply("", right=False, error=f"{question.place}: {reply.error}".removeprefix(": "))
    calls = [f"{call['function']['name']}({call['function']['arguments']})" for call in reply.tool_calls]
    text = "\n".join(filter(None, [reply.text, *calls]))
    score, is_cut = scorer.score(question, text), reply.finish_reason == "length"
    kept = text if len(text) <= KEPT_CHARS else f"{text[: KEPT_CHARS // 2]} [...] {text[-KEPT_CHARS // 2 :]}"
    return ScoredReply(kept.strip(), score.is_right, score.answer[:KEPT_CHARS], is_cut=is_cut)
