"""The model that a probe measures: how to ask it cold, how to force its length, and how to count its tokens."""

from __future__ import annotations

import random
import re
import secrets
import time
from collections.abc import Sequence
from dataclasses import replace
from math import inf
from typing import Any
from urllib.parse import urlencode

from seatrial.base.console import Elapsed, say
from seatrial.base.errors import BadInput, CouldNotRun
from seatrial.client.api import Refused, ServedModel, Server, send
from seatrial.client.thinking import has_thinking
from seatrial.engines import ENGINES
from seatrial.gate import CleanWindow
from seatrial.gateway.endpoints import REPLICAS
from seatrial.probes import prose
from seatrial.probes.reply import Reply
from seatrial.probes.stream import DEFAULT_SILENCE_S, Client

MAX_PROMPT_TOKENS = 16_000_000
TEMPLATE_TOKENS = 32  # of a server that cannot be told to skip its cache: every chat starts with these


class Target:
    def __init__(self, server: Server, model: ServedModel, silence_s: float | None = DEFAULT_SILENCE_S) -> None:
        """With None for `silence_s`, a request's timeout comes from its size and the server's answer timeout."""
        self.server, self.model, self._silence_s = server, model, silence_s
        by_size = silence_s is None
        self.client = Client(server.root, silence_s or DEFAULT_SILENCE_S, server.answer_timeout_s if by_size else inf)
        self.engine = ENGINES.get(model.engine or "")
        self.metrics_url = f"{server.root}/metrics?{urlencode({'model': model.id})}"
        self.thinks = False
        self._template_tokens: int | None = None  # None: the server has no tokenizer to ask
        self._is_calibrated = False

    @classmethod
    def at(cls, url: str, model: str = "", silence_s: float = DEFAULT_SILENCE_S) -> Target:
        server = Server(url)
        served = awake(server, server.chat_model(model), silence_s)
        if served.replicas > 1:
            how = f"`seatrial accept` checks each, and --url {server.root}{REPLICAS}/2 asks the second alone"
            say(f"Note: each request goes to any one of {served.id}'s {served.replicas} replicas. {how}.")
        return cls(server, served, silence_s)

    def each_replica(self) -> list[Target]:
        """Return a target for each of the lane's replicas. The gateway sends a lane's requests to any one of them."""
        if self.model.replicas <= 1:
            return [self]
        roots = [f"{self.server.root}{REPLICAS}/{number}" for number in range(1, self.model.replicas + 1)]
        servers = [Server(root, self.server.answer_timeout_s, self.server.chat_options) for root in roots]
        return [Target(server, replace(self.model, replicas=1), self._silence_s) for server in servers]

    def request(
        self, prompt: str, at_least: int, at_most: int, *, stream: bool = True, salt: str = "", warm: bool = False
    ) -> dict[str, Any]:
        """Build a cold request. With `warm`, and the `salt` of an earlier one, it may reuse that one's prefill."""
        body = {"model": self.model.id, "temperature": 0, "stream": stream, "max_tokens": at_most}
        body |= self.server.chat_options
        body |= {"ignore_eos": True} if at_least == at_most > 1 else {}
        if self.engine:
            body |= self.engine.request_options(at_least, salt or secrets.token_hex(16), warm)
        return body | {"messages": [{"role": "user", "content": prompt}]}

    def room(self, tokens: int, reply_tokens: int) -> int:
        """Return the size to aim at for a prompt of `tokens`, so that its reply fits the window too."""
        most = self.largest_prompt(reply_tokens) or tokens
        if most < 0:
            raise BadInput(f"A reply of {reply_tokens} tokens fills the window of {self.model.context}. Ask for fewer.")
        if not 0 < tokens <= MAX_PROMPT_TOKENS:
            raise BadInput(f"A prompt must have from 1 to {MAX_PROMPT_TOKENS:,} tokens, not {tokens:,}.")
        if tokens - most > max(tokens // 200, 1):
            raise BadInput(
                f"A prompt of {tokens} tokens and a reply of {reply_tokens} do not fit {self.model.id}'s "
                f"window of {self.model.context}. Ask for at most {most}."
            )
        return min(tokens, most)

    def largest_prompt(self, reply_tokens: int) -> int | None:
        # llama.cpp stops one token short of its window.
        return None if self.model.context is None else (self.model.context - reply_tokens - 1) or -1

    def calibrate(self) -> None:
        """Send one small request, to warm the engine, see whether it thinks, and measure its template."""
        if self._is_calibrated:
            return
        text = prose.topics(random.Random())
        reply = self._ask(text, 8)
        self.thinks = bool(reply.reasoning) or has_thinking(reply.text)
        if (bare := self._tokenized(text) or 0) >= len(text.split()):  # else it did not understand the request
            self._template_tokens = (reply.prompt_tokens or 0) - bare
        self._is_calibrated = True

    @property
    def has_tokenizer(self) -> bool:
        self.calibrate()
        return self._template_tokens is not None

    def count(self, prompt: str) -> int:
        """Count the prompt's tokens with its chat template: by the server's tokenizer, or else by sending it."""
        if self.has_tokenizer and (bare := self._tokenized(prompt)) is not None:
            return bare + (self._template_tokens or 0)
        return self._ask(prompt, 1).prompt_tokens or 0

    def mismatch(self, reply: Reply) -> str | None:
        """Say so if an engine's reply names another model. A proxy of unknown make may name the one behind it."""
        return self.model.mismatch(reply.model) if self.engine else None

    def was_cold(self, replies: Sequence[Reply], window: CleanWindow) -> bool | None:
        """Tell whether no prompt came from the cache, by the replies or the server's counter. None is unknown."""
        if not replies:
            return None
        allowed = 0 if self.engine else min(TEMPLATE_TOKENS, (replies[0].prompt_tokens or 0) // 10)
        hits = window.delta.get("prefix_cache_hits")
        has_hits = hits is not None and hits > allowed * len(replies)
        # In an unclean window, the hits may be another client's.
        if (has_hits and window.clean) or any((reply.cached_tokens or 0) > allowed for reply in replies):
            return False
        is_proven = all(reply.cached_tokens is not None for reply in replies) or (hits is not None and not has_hits)
        return is_proven or None

    def _ask(self, prompt: str, tokens: int) -> Reply:
        reply = self.client.chat(self.request(prompt, 1, tokens, stream=False))
        if reply.error:
            raise Refused(f"{self.model.id}: a small request failed: {reply.error}", reply.status or 0)
        if reply.prompt_tokens is None:
            raise CouldNotRun(f"{self.server.root} reports no `usage`, and token counts come from nowhere else.")
        return reply

    def _tokenized(self, text: str) -> int | None:
        keys = [engine.TOKENIZE_KEY for engine in ([self.engine] if self.engine else ENGINES.values())]
        body = {"model": self.model.id, **dict.fromkeys(keys, text)}
        try:
            answer = send("POST", f"{self.server.root}/tokenize", body, 600).content
        except Refused:
            if self._is_calibrated:
                raise
            return None
        # Counted in place: parsed, a million tokens would take 36 MiB of Python's integers.
        start = answer.find(b"[", answer.find(b'"tokens"')) if b'"tokens"' in answer else -1
        return None if start < 0 else answer.count(b",", start, answer.find(b"]", start)) + 1


def awake(server: Server, model: ServedModel, timeout_s: float) -> ServedModel:
    """Wake a lane that sleeps, so that its boot is in no measurement."""
    deadline = time.monotonic() + timeout_s
    with Elapsed(f"waking {model.id}"):
        while model.is_asleep:
            try:
                server.post("/tokenize", {"model": model.id, "prompt": "", "content": ""}, timeout_s)
            except Refused as error:
                if re.search("lane_(booting|asleep)", str(error)) and time.monotonic() < deadline:
                    time.sleep(1)
                    continue
                if error.status == 503:
                    raise
            return server.chat_model(model.id)
    return model
