"""A server that costs almost nothing and keeps exact time: the role chunk at once, the first token after 200 ms, then
one every 10 ms. It is a bare protocol, since a web framework's own delay would blur the truth that it stands for."""

import asyncio
import json
import random
import resource
import sys
import time

import httptools
import uvloop

from seatrial.models.questions import text_in
from seatrial.probes.prose import sentences

TTFT_S, TOKEN_S = 0.2, 0.01
BOOK = "".join(sentences(20_000, random.Random(0))).encode()
MODELS = json.dumps({"data": [{"id": "m", "owned_by": "vllm", "max_model_len": 65536}]}).encode()


def chunk(data):
    event = b"data: %s\n\n" % (data if isinstance(data, bytes) else json.dumps(data).encode())
    return b"%x\r\n%s\r\n" % (len(event), event)


def delta(fields, finish=None):
    choice = {"index": 0, "delta": fields, "logprobs": None, "finish_reason": finish}
    return chunk(
        {"id": "chatcmpl-1", "object": "chat.completion.chunk", "created": 1, "model": "m", "choices": [choice]}
    )


ROLE, TOKEN, FINISH = delta({"role": "assistant", "content": ""}), delta({"content": " word"}), delta({}, "length")


class Paced(asyncio.Protocol):
    def connection_made(self, transport):
        self.transport, self.parser, self.body = transport, httptools.HttpRequestParser(self), b""

    def data_received(self, data):
        self.parser.feed_data(data)

    def on_url(self, url):
        self.path = url.partition(b"?")[0]

    def on_body(self, body):
        self.body += body

    def on_message_complete(self):
        began, body, self.body = time.monotonic(), json.loads(self.body or "{}"), b""
        if self.path == b"/tokenize" and "--no-tokenizer" in sys.argv:
            return self.transport.write(b"HTTP/1.1 404 Not Found\r\nContent-Length: 0\r\n\r\n")
        if self.path == b"/tokenize":
            return self.whole(json.dumps({"tokens": [1] * len(body["prompt"].split())}).encode())
        if self.path != b"/v1/chat/completions":
            return self.whole({b"/v1/models": MODELS, b"/book": BOOK}.get(self.path, b"{}"))
        tokens = body.get("max_tokens") or body.get("max_completion_tokens", 16)
        usage = {"prompt_tokens": len(text_in(body["messages"]).split()), "completion_tokens": tokens}
        if not body.get("stream"):
            choice = {"message": {"content": "word"}, "finish_reason": "length"}
            return self.whole(json.dumps({"choices": [choice], "usage": usage}).encode())
        head = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n"
        self.closes = not self.parser.should_keep_alive()
        self.transport.write(head + b"Connection: close\r\n" * self.closes + b"\r\n" + ROLE)
        return self.schedule(began + TTFT_S, tokens, usage)

    def whole(self, body):
        self.transport.write(b"HTTP/1.1 200 OK\r\nContent-Type: application/json\r\n")
        self.transport.write(b"Content-Length: %d\r\n\r\n%s" % (len(body), body))

    def schedule(self, due, left, usage):
        asyncio.get_running_loop().call_later(due - time.monotonic(), self.emit, due, left - 1, usage)

    def emit(self, due, left, usage):
        if self.transport.is_closing():
            return
        if left:
            self.transport.write(TOKEN)
            self.schedule(due + TOKEN_S, left, usage)
        else:
            self.transport.write(
                TOKEN + FINISH + chunk({"choices": [], "usage": usage}) + chunk(b"[DONE]") + b"0\r\n\r\n"
            )
            if self.closes:
                self.transport.close()


async def serve(port):
    server = await asyncio.get_running_loop().create_server(Paced, "127.0.0.1", port, backlog=4096)
    await server.serve_forever()


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    uvloop.run(serve(int(sys.argv[-1])))
