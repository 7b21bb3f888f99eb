"""An engine with scripted timing and faults. It takes either real engine's argv and speaks that one's dialect.

The script is JSON, in the variable FAKE or posted to /script. A token is a word.
"""

import asyncio
import json
import os
import re
import sys
import time
import weakref
from collections import Counter
from pathlib import Path

from aiohttp import web

SCRIPT = {
    "boot_s": 0,
    "die_in_boot": None,  # a line to log before exiting
    "die_once": None,  # a file: die in boot unless it exists, and create it
    "die_on_decode": False,
    "context": None,  # to report another than argv's
    "ttft_s": 0,
    "token_s": 0,
    "answer": None,  # to reply this, whatever is asked
    "finish": "stop",
    "tools": True,
    "fault": None,
}
TEMPLATE_TOKENS = 7


def flag(*names, default=None):
    return next((sys.argv[sys.argv.index(name) + 1] for name in names if name in sys.argv), default)


VLLM = "--served-model-name" in sys.argv
NAME = flag("--served-model-name", "--alias", default="fake")
CONTEXT = int(flag("--max-model-len", "--ctx-size", default=4096))
counts = Counter()
received = []
used_connections = weakref.WeakSet()


def prompt_of(body):
    return " ".join(str(message.get("content") or "") for message in body["messages"])


def reply_to(body):
    prompt = prompt_of(body)
    if SCRIPT["answer"] is not None:
        return SCRIPT["answer"]
    if codes := re.findall(r"secret code[a-z ]* is (\d+)", prompt):
        return " ".join(codes)
    return "Paris." if "France" in prompt else "42" if "17" in prompt else "Hello there."


def tool_call_for(body):
    if SCRIPT["tools"] and body.get("tools"):
        path = re.search(r"\S+\.txt", prompt_of(body))[0]
        function = {"name": "read_file", "arguments": json.dumps({"path": path})}
        return [{"id": "call_1", "type": "function", "function": function}]
    return None


async def chat(request):
    body = await request.json()
    received.append({"headers": dict(request.headers), "bytes": request.content_length, "model": body.get("model")})
    if SCRIPT["fault"] == "stale" and request.transport in used_connections:
        request.transport.close()
        return web.Response()
    used_connections.add(request.transport)
    if SCRIPT["die_on_decode"]:
        print("RuntimeError: CUDA error: no kernel image is available", flush=True)
        os._exit(1)
    counts["running"] += 1
    try:
        return await generate(request, body)
    except asyncio.CancelledError:
        counts["cancelled"] += 1
        raise
    finally:
        counts["running"] -= 1


async def generate(request, body):
    began, words = time.monotonic(), reply_to(body).split()
    usage = {"prompt_tokens": len(prompt_of(body).split()) + TEMPLATE_TOKENS, "completion_tokens": len(words)}
    if not body.get("stream"):
        await asyncio.sleep(SCRIPT["ttft_s"])
        message = {"role": "assistant", "content": " ".join(words), "tool_calls": tool_call_for(body)}
        return web.json_response({"choices": [{"message": message, "finish_reason": SCRIPT["finish"]}], "usage": usage})
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    await response.prepare(request)

    async def send(event):
        await response.write(f"data: {json.dumps(event)}\n\n".encode())

    for index, word in enumerate(words):
        await asyncio.sleep(began + SCRIPT["ttft_s"] + index * SCRIPT["token_s"] - time.monotonic())
        await send({"choices": [{"index": 0, "delta": {"content": f"{word} "}}]})
        if SCRIPT["fault"] == "cut":
            request.transport.close()
            return response
    await send({"choices": [{"index": 0, "delta": {}, "finish_reason": "stop"}]})
    await response.write(b"data: [DONE]\n\n")
    return response


async def models(request):
    context = SCRIPT["context"] or CONTEXT
    entry = (
        {"owned_by": "vllm", "max_model_len": context} if VLLM else {"owned_by": "llamacpp", "meta": {"n_ctx": context}}
    )
    return web.json_response({"data": [{"id": NAME, **entry}]})


async def embeddings(request):
    texts = (await request.json())["input"]
    vectors = [[1.0, 0.0 if SCRIPT["fault"] == "flat" else float("Berlin" in text)] for text in texts]
    return web.json_response({"data": [{"index": i, "embedding": vector} for i, vector in enumerate(vectors)]})


async def rerank(request):
    documents = (await request.json())["documents"]
    scores = [0.5 if SCRIPT["fault"] == "flat" else float("Berlin" in text) for text in documents]
    results = [{"index": index, "relevance_score": score} for index, score in enumerate(scores)]
    return web.json_response({"results": sorted(results, key=lambda row: -row["relevance_score"])})


async def tokenize(request):
    return web.json_response({"lane": NAME})


async def metrics(request):
    return web.Response(text=f'lane{{name="{NAME}"}} 1\n')


async def script(request):
    SCRIPT.update(await request.json())
    return web.json_response({})


async def seen(request):
    facts = {"argv": sys.argv[1:], "env": dict(os.environ), "counts": counts, "received": received}
    return web.json_response(facts)


async def health(request):
    return web.json_response({})


def main():
    SCRIPT.update(json.loads(os.environ.get("FAKE", "{}")))
    if SCRIPT["die_once"] and not Path(SCRIPT["die_once"]).exists():
        Path(SCRIPT["die_once"]).touch()
        sys.exit("RuntimeError: a first boot that fails")
    if SCRIPT["die_in_boot"]:
        print(SCRIPT["die_in_boot"], "shutting down", sep="\n", flush=True)
        sys.exit(1)
    time.sleep(SCRIPT["boot_s"])
    app = web.Application(client_max_size=2**27)
    app.add_routes(
        [
            web.get("/health", health),
            web.get("/v1/models", models),
            web.get("/metrics", metrics),
            web.get("/seen", seen),
            web.post("/script", script),
            web.post("/tokenize", tokenize),
            web.post("/v1/chat/completions", chat),
            web.post("/v1/embeddings", embeddings),
            web.post("/v1/rerank", rerank),
        ]
    )
    host, port = flag("--host", default="127.0.0.1"), int(flag("--port"))
    web.run_app(app, host=host, port=port, handler_cancellation=True, shutdown_timeout=0.1, backlog=4096, print=None)


if __name__ == "__main__":
    main()
