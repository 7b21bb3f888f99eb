"""Agent sessions: twelve exact tool calls that grow the context, then recall of three planted facts."""

import asyncio
import json
import random
import secrets
import time
from dataclasses import asdict, dataclass
from typing import Any

from seatrial.base.errors import BadInput, quoted
from seatrial.base.verdict import Finding
from seatrial.client.messages import READ_FILE, tool, tool_calls
from seatrial.gate import CleanWindow
from seatrial.probes import prose, stream
from seatrial.probes.reply import read_reply
from seatrial.probes.sizing import SENTENCE_TOKENS
from seatrial.probes.target import Target

TURNS = 12
FACTS = {1: "harbour", 5: "orchard", 9: "mill"}  # by the turn whose file holds each
FINISH = tool(
    "finish",
    "Report the three numbers, once no file is left.",
    **{name: f"The {name} number." for name in FACTS.values()},
)
TURN_TOKENS = 150  # a call and its framing
REPLY_TOKENS = 4096


@dataclass
class Session:
    turns: int = 0  # that were answered exactly, `finish` included
    error: str | None = None
    prompt_tokens: int | None = None  # of the last turn
    wall_s: float = 0


@dataclass
class Agentic:
    sessions: list[Session]
    file_tokens: int
    agentic_wall_s: float
    clean: bool | None

    def finding(self) -> Finding:
        if failed := [session for session in self.sessions if session.error]:
            detail = f"{len(failed)} of {len(self.sessions)} sessions failed, one in turn {failed[0].turns + 1}"
            return Finding("fail", f"{detail}: {failed[0].error}", asdict(self))
        reached = max(session.prompt_tokens or 0 for session in self.sessions)
        detail = f"{len(self.sessions)} at once finished in {self.agentic_wall_s:.1f} s, reaching {reached} tokens"
        return Finding("pass", detail, asdict(self))


def run_sessions(target: Target, sessions: int, file_tokens: int = 1000) -> Agentic:
    context = target.model.context or 2**31
    reply_tokens = min(REPLY_TOKENS, context // 8)
    # A fifth is held back, since the files are sized by a rule of thumb.
    turn_room = int((context - reply_tokens - 500) * 0.8) // TURNS - TURN_TOKENS
    file_tokens = min(file_tokens, turn_room)
    if file_tokens < 0:
        remedy = "Serve a longer one, or in a shape set accept.agentic_sessions = 0."
        raise BadInput(f"{TURNS} turns do not fit a context of {context}. {remedy}")

    async def together() -> list[Session]:
        sizes = (file_tokens, turn_room, reply_tokens)
        return await asyncio.gather(*(_session(target, window, *sizes) for _ in range(sessions)))

    with CleanWindow(target.metrics_url, in_flight=sessions, wait=False) as window:
        results = stream.run(together())
    return Agentic(results, file_tokens, max(result.wall_s for result in results), window.clean)


async def _session(target: Target, window: CleanWindow, file_tokens: int, turn_room: int, reply_tokens: int) -> Session:
    rng, salt, session, began = random.Random(), secrets.token_hex(16), Session(), time.monotonic()
    paths = [f"notes/part-{number}.txt" for number in rng.sample(range(1000, 10_000), TURNS)]
    facts = {name: str(rng.randrange(10_000, 100_000)) for name in FACTS.values()}
    task = (
        "Read a chain of files with read_file, one at a time. Each ends by naming the next. Some state the "
        f"{', '.join(facts)} numbers. After the last file, call finish with those numbers. Start with {paths[0]}"
    )
    messages: list[dict[str, Any]] = [{"role": "user", "content": task}]
    for turn, expected in enumerate([*(("read_file", {"path": path}) for path in paths), ("finish", facts)]):
        body = target.request("", 0, reply_tokens, salt=salt, warm=True)
        body |= {"messages": messages, "tools": [READ_FILE, FINISH], "tool_choice": "auto"}
        reply = read_reply((await target.client.exchange(stream.encode(body)))[0])
        window.sent(reply.prompt_tokens, reply.completion_tokens, reply.cached_tokens)
        session.prompt_tokens, session.wall_s = reply.prompt_tokens, round(time.monotonic() - began, 3)
        calls = [] if reply.error else tool_calls({"tool_calls": reply.tool_calls})
        if (error := reply.error or target.mismatch(reply)) or calls != [expected]:
            session.error = error or f"expected {json.dumps(expected)}, got {quoted(calls or reply.text, 200)}"
            break
        session.turns += 1
        if turn < TURNS:
            # Agents send the reasoning back, and templates keep it between tool calls. So it takes the file's room.
            reasoning = {reply.reasoning_key: reply.reasoning} if reply.reasoning else {}
            room = max(turn_room - (reply.completion_tokens or 0), 0) if reasoning else turn_room
            sentences = prose.sentences(min(file_tokens, room) // SENTENCE_TOKENS, rng)
            if name := FACTS.get(turn):
                sentences.insert(len(sentences) // 2, f"\nThe {name} number is {facts[name]}.\n")
            ending = f"The next file is {paths[turn + 1]}" if turn + 1 < TURNS else "This is the last file."
            messages += [
                {"role": "assistant", "content": reply.text, "tool_calls": reply.tool_calls, **reasoning},
                {
                    "role": "tool",
                    "tool_call_id": reply.tool_calls[0]["id"],
                    "content": f"{''.join(sentences)}\n{ending}",
                },
            ]
    return session
