"""An engine with scripted timing and faults. It takes either real engine's argv and speaks that one's dialect.

The script is JSON, in the variable FAKE or posted to /script. A token is a word.
"""

import contextlib
import itertools
import json
import math
import os
import random
import re
import signal
import socket
import sys
import time
import weakref
import zlib
from collections import Counter
from pathlib import Path

SCRIPT = {
    "boot_s": 0,
    "devices": "Available devices:\n  CUDA0: a stand-in",  # its answer to --list-devices
    "probed": None,  # what the plug-in that it finds says to a probe
    "log": None,  # a line to log in boot
    "plugin_log": None,  # one to log in boot only if it has loaded a plug-in and read its scales
    "log_env": None,  # a variable to log in boot
    "die_in_boot": None,  # a line to log before exiting
    "die_once": None,  # a file: die in boot unless it exists, and create it
    "die_if": None,  # a file: die in boot while it exists
    "worker_dies": None,  # the rank of a node that dies in boot
    "needs": {},  # variables: die in boot unless they have these values
    "fill": None,  # a file to write in boot until its disk is full
    "die_on_decode": False,
    "die_when_timed": False,  # on a reply of 24 tokens, which acceptance never asks for
    "context": None,  # to report another than argv's
    "ttft_s": 0,
    "token_s": 0,
    "tokens_a_chunk": 1,  # after the first, as under speculative decoding
    "thinking": 0,  # tokens of reasoning before the answer
    "answer": None,  # to reply this, whatever is asked
    "replies": {},  # by a text: the reply to a prompt that has it. The first that fits is taken
    "slots": None,  # requests at once. It refuses any more
    "shares_prefixes": False,  # it caches the words that a prompt shares with an earlier one
    "keeps_bodies": False,
    "preamble": "",  # to start each reply with, such as thinking that no parser took out
    "greeting": "Hello there.",  # the reply to what it does not know
    "finish": "stop",
    "tools": True,
    "cached": 0,  # prompt tokens to take from the cache, even when told not to
    "cached_in_usage": True,
    "dropped": 0,  # tokens to cut from a long prompt
    "likeliest": 0.7,  # the probability of the first of two next tokens
    "metrics": True,
    "tokenizer": True,
    "junk_above": None,  # tokens of prompt, above which every word of the reply is !!!!
    "forgets_above": None,  # tokens of prompt, above which it gives a wrong code
    "forgets_when_warm": False,  # it gives a wrong code for a prompt that it has seen
    "filler": "more",  # the word that it goes on with, when a reply's length is forced
    "stops_after": None,  # tokens, even when told to go on
    "hangs": False,  # it passes /health, and never answers a chat. SIGUSR1 sets this
    "model": None,  # to name in replies, instead of its own name
    "scores": "words",  # what it embeds and ranks by: words, random, position, length or huge
    "fault": None,  # cut, error, no_done, no_usage, http_500, stale, flat
}
DEFAULTS = dict(SCRIPT)
TEMPLATE_TOKENS = 7
COMMON_WORDS = ("the", "and", "how", "what", "does", "are", "for", "any", "many", "its", "from", "when", "than")


def flag(*names, default=None):
    return next((sys.argv[sys.argv.index(name) + 1] for name in names if name in sys.argv), default)


VLLM = "--served-model-name" in sys.argv
NAME = flag("--served-model-name", "--alias", default="fake")
CONTEXT = int(flag("--max-model-len", "--ctx-size", default=4096))
# By name: the folder of an adapter. Its config has a script, which as in vLLM applies only to requests that name it.
ADAPTERS = dict(word.split("=", 1) for word in sys.argv if "--lora-modules" in sys.argv and "=/" in word)
adapter_scripts = {}
THOUGHT_KEY = "reasoning" if VLLM else "reasoning_content"
counts = Counter()
received, bodies, earlier_prompts = [], [], []
working = {}  # by request: when it began
prefilled = set()
STARTED = time.time()
used_connections = weakref.WeakSet()


def steps_since(began):
    """It takes a step every 10 ms, in a prefill too."""
    return 0 if began is None else 1 + int((time.monotonic() - began) * 100)


def scripted(key, body):
    return (SCRIPT | adapter_scripts.get(body.get("model"), {}))[key]


def name_for(body):
    return SCRIPT["model"] or (body["model"] if body.get("model") in ADAPTERS else NAME)


def prompt_of(body):
    return " ".join(str(message.get("content") or "") for message in body["messages"])


def is_above(limit, prompt):
    return SCRIPT[limit] is not None and len(prompt.split()) > SCRIPT[limit]


def reply_to(body):
    prompt = prompt_of(body)
    if SCRIPT["answer"] is not None:
        return SCRIPT["answer"]
    if known := next((reply for text, reply in SCRIPT["replies"].items() if text in prompt), None):
        return known
    asked = re.search(r"secret codes?( for the \w+)?\?", prompt[-200:])
    if asked and (codes := re.findall(rf"secret code{asked[1] or ''} is (\d+)", prompt)):
        is_warm = SCRIPT["forgets_when_warm"] and (hash(prompt), body.get("cache_salt")) in prefilled
        return "1234" if is_warm or is_above("forgets_above", prompt) else " ".join(codes)
    return "Paris." if "France" in prompt else "42" if "17" in prompt else scripted("greeting", body)


def tool_call_for(body):
    """What a perfect agent would call. With "tools": N, it errs in turn N; with "forgetful", in `finish`."""
    if not (SCRIPT["tools"] and body.get("tools")):
        return None
    if paths := re.findall(r"\S+\.txt", body["messages"][-1]["content"]):
        errs = SCRIPT["tools"] is not True and SCRIPT["tools"] == len(body["messages"]) // 2 + 1
        name, arguments = "read_file", {"path": f"./{paths[-1]}" if errs else paths[-1]}
    else:
        facts = re.findall(r"The (\w+) number is (\d+)", prompt_of(body))
        name, arguments = "finish", {fact: 1 if SCRIPT["tools"] == "forgetful" else int(n) for fact, n in facts}
    return [{"id": "call_1", "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}]


async def chat(request):
    body = await request.json()
    received.append({"headers": dict(request.headers), "bytes": request.content_length, "model": body.get("model")})
    counts[f"template_kwargs {json.dumps(body.get('chat_template_kwargs'))}"] += 1
    counts["replayed_thoughts"] += sum(THOUGHT_KEY in message for message in body["messages"])
    if SCRIPT["fault"] == "stale" and request.transport in used_connections:
        request.transport.close()
        return web.Response()
    used_connections.add(request.transport)
    if SCRIPT["die_on_decode"] or (SCRIPT["die_when_timed"] and body.get("max_tokens") == 24):
        print("RuntimeError: CUDA error: no kernel image is available", flush=True)
        os._exit(1)
    bodies.extend([body] if SCRIPT["keeps_bodies"] else [])
    if SCRIPT["slots"] and counts["running"] >= SCRIPT["slots"]:
        return web.json_response({"error": {"message": "no slot is free"}}, status=503)
    counts["running"] += 1
    try:
        await asyncio.sleep(3600 if SCRIPT["hangs"] else 0)
        working[id(request)] = time.monotonic()
        return await generate(request, body)
    except asyncio.CancelledError:
        counts["cancelled"] += 1
        raise
    finally:
        counts["running"] -= 1
        counts["steps"] += steps_since(working.pop(id(request), None))


def plan_reply(body):
    """The reply's words, each with the field that it goes in, and the counts that the engine would report."""
    prompt, most = prompt_of(body), body.get("max_tokens", 4096)
    words = [(THOUGHT_KEY, "hmm")] * SCRIPT["thinking"]
    words += [("content", word) for word in f"{SCRIPT['preamble']} {reply_to(body)}".split()]
    least = most if body.get("ignore_eos") else body.get("min_tokens", 0)
    words += [("content", SCRIPT["filler"])] * (least - len(words))
    if is_above("junk_above", prompt):
        words = [(field, "!!!!") for field, _ in words]
    words = words[: SCRIPT["stops_after"]]
    tokens = len(prompt.split()) + TEMPLATE_TOKENS
    tokens -= SCRIPT["dropped"] if tokens > 2 * SCRIPT["dropped"] else 0
    key = (hash(prompt), body.get("cache_salt"))
    cached = tokens - 1 if key in prefilled and body.get("cache_prompt", True) else SCRIPT["cached"]
    prefilled.add(key)
    if SCRIPT["shares_prefixes"]:
        own = [body.get("cache_salt") or "", *prompt.split()]
        shared = max((len(os.path.commonprefix([own, other])) - 1 for other in earlier_prompts), default=0)  # noqa: RUF071
        cached = max(shared, 0) if body.get("cache_prompt", True) else 0
        earlier_prompts.append(own)
    usage = {"prompt_tokens": tokens, "completion_tokens": len(words[:most])}
    finish = "length" if len(words) >= most else SCRIPT["finish"]
    return words[:most], finish, usage, cached


def count(usage, cached):
    counts.update(requests=1, generated=usage["completion_tokens"], hits=cached)
    counts["prompt"] += usage["prompt_tokens"] - (0 if VLLM else cached)
    counts["drafts"] += (usage["completion_tokens"] - 1) // SCRIPT["tokens_a_chunk"] * (SCRIPT["tokens_a_chunk"] > 1)
    if SCRIPT["fault"] == "no_usage":
        return {}
    if not SCRIPT["cached_in_usage"]:
        return {"usage": usage}
    details = {"prompt_tokens_details": {"cached_tokens": cached}}
    return {"usage": usage | details} if VLLM else {"usage": usage, "timings": {"cache_n": cached}}


async def generate(request, body):
    began = time.monotonic()
    words, finish, usage, cached = plan_reply(body)
    token_s = scripted("token_s", body)
    if sum(usage.values()) > CONTEXT or (SCRIPT["fault"] == "http_500" and body.get("stream")):
        return web.json_response({"error": {"message": "too long, or broken"}}, status=500)
    if not body.get("stream"):
        await asyncio.sleep(SCRIPT["ttft_s"] + (len(words) - 1) * token_s)
        message = {field: " ".join(word for each, word in words if each == field) for field, _ in words}
        choice = {"message": message | {"tool_calls": tool_call_for(body)}, "finish_reason": finish}
        return web.json_response({"model": name_for(body), "choices": [choice], **count(usage, cached)})
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    await response.prepare(request)

    async def send(delta, finish=None):
        event = {"model": name_for(body), "choices": [{"index": 0, "delta": delta, "finish_reason": finish}]}
        await response.write(f"data: {json.dumps(event)}\n\n".encode())

    await send({"role": "assistant", "content": "" if VLLM else None})
    await response.write(b"" if VLLM else b":\n\n")
    ends = [*range(1, len(words), SCRIPT["tokens_a_chunk"]), len(words)]
    for start, end in itertools.pairwise([0, *ends]):
        await asyncio.sleep(began + SCRIPT["ttft_s"] + (end - 1) * token_s - time.monotonic())
        await send({words[start][0]: "".join(f"{word} " for _, word in words[start:end])})
        if SCRIPT["fault"] == "cut":
            request.transport.close()
            return response
        if SCRIPT["fault"] == "error":
            await response.write(b'data: {"error": {"message": "EngineCore died"}}\n\ndata: [DONE]\n\n')
            return response
    for call in tool_call_for(body) or []:
        arguments = call["function"].pop("arguments")
        await send({"tool_calls": [{"index": 0, **call}]})
        for piece in (arguments[:7], arguments[7:]):
            await send({"tool_calls": [{"index": 0, "function": {"arguments": piece}}]})
    await send({}, finish)
    await response.write(f"data: {json.dumps({'choices': [], **count(usage, cached)})}\n\n".encode())
    await response.write(b"" if SCRIPT["fault"] == "no_done" else b"data: [DONE]\n\n")
    return response


async def completions(request):
    body = await request.json()
    bodies.extend([body] if SCRIPT["keeps_bodies"] else [])
    await asyncio.sleep(SCRIPT["ttft_s"])
    top = {" the": math.log(scripted("likeliest", body)), " a": math.log(1 - scripted("likeliest", body))}
    listed = [{"token": token, "logprob": logprob} for token, logprob in top.items()]
    logprobs = {"top_logprobs": [top]} if VLLM else {"content": [{"top_logprobs": listed}]}
    return web.json_response({"choices": [{"text": " the", "logprobs": logprobs}]})


async def models(request):
    context = SCRIPT["context"] or CONTEXT
    entry = (
        {"owned_by": "vllm", "max_model_len": context} if VLLM else {"owned_by": "llamacpp", "meta": {"n_ctx": context}}
    )
    return web.json_response({"data": [{"id": NAME, **entry}]})


def embed(text, position):
    """By default, a bag of the first three letters of each word that carries meaning."""
    if SCRIPT["fault"] == "flat":
        return [1.0, 1.0]
    stems = {word[:3] for word in re.findall(r"[a-z]{3,}", text.lower()) if word not in COMMON_WORDS}
    buckets = {zlib.crc32(stem.encode()) % 2048 for stem in stems}
    return {
        "words": [float(bucket in buckets) for bucket in range(2048)],
        "random": [random.gauss(0, 1) for _ in range(32)],
        "position": [1.0, float(position)],
        "length": [50.0, float(len(text))],
        "huge": [10**400, 1],
    }[SCRIPT["scores"]]


async def embeddings(request):
    rows = [{"index": at, "embedding": embed(text, at)} for at, text in enumerate((await request.json())["input"])]
    return web.json_response({"model": SCRIPT["model"] or NAME, "data": rows})


async def rerank(request):
    body = await request.json()
    query = embed(body["query"], 1)
    results = [
        {"index": at, "relevance_score": sum(x * y for x, y in zip(query, embed(text, at), strict=True))}
        for at, text in enumerate(body["documents"])
    ]
    results.sort(key=lambda row: -row["relevance_score"])
    return web.json_response({"model": SCRIPT["model"] or NAME, "results": results})


async def tokenize(request):
    if not SCRIPT["tokenizer"]:
        raise web.HTTPNotFound
    size = len((await request.json()).get("prompt" if VLLM else "content", "").split())
    return web.Response(text=f'{{"lane": "{NAME}", "tokens": [{",".join(["12345"] * size)}]}}')


async def metrics(request):
    if not SCRIPT["metrics"]:
        raise web.HTTPNotFound
    lines = [f'lane{{name="{NAME}"}} 1']
    steps = sum(map(steps_since, working.values()))
    if not VLLM:
        lines += [f"llamacpp:n_decode_total {counts['steps'] + steps:g}"]
        values = {"requests_processing": "running", "requests_deferred": "waiting"}
        values |= {"prompt_tokens_total": "prompt", "tokens_predicted_total": "generated"}
        lines += [f"llamacpp:{name} {counts[key]:g}" for name, key in values.items()]
        return web.Response(text="\n".join(lines), headers={"Process-Start-Time-Unix": str(STARTED)})
    values = {"num_requests_running": "running", "num_requests_waiting": "waiting", "prompt_tokens_total": "prompt"}
    values |= {"generation_tokens_total": "generated", "request_success_total": "requests"}
    values |= {"prefix_cache_hits_total": "hits", "spec_decode_num_drafts_total": "drafts"}
    lines += [f'vllm:{name}{{engine="0"}} {counts[key]}' for name, key in values.items()]
    drafts = counts["drafts"]
    accepted = SCRIPT["tokens_a_chunk"] - 1  # of five drafted, each time
    lines += [
        f'vllm:kv_cache_usage_perc{{engine="0"}} {steps / 100_000}',
        f"vllm:prompt_tokens_created {STARTED}",
        f"vllm:spec_decode_num_draft_tokens_total {drafts * 5}",
        f"vllm:spec_decode_num_accepted_tokens_total {drafts * accepted}",
        *(
            f'vllm:spec_decode_num_accepted_tokens_per_pos_total{{position="{at}"}} {drafts * (at < accepted)}'
            for at in range(5)
        ),
    ]
    return web.Response(text="\n".join(lines))


async def script(request):
    global STARTED
    changes = await request.json()
    if changes.pop("reset", False):
        SCRIPT.update(DEFAULTS)
        bodies.clear()
        received.clear()
        earlier_prompts.clear()
    if changes.pop("restart", False):  # but keep the counters, as if other clients had brought them back up
        STARTED = time.time()
    counts.update(changes.pop("counts", {}))
    SCRIPT.update(changes)
    return web.json_response({})


async def seen(request):
    facts = {"argv": sys.argv[1:], "env": dict(os.environ), "counts": counts, "received": received, "bodies": bodies}
    return web.json_response(facts)


async def print_lines(request):
    body = await request.json()
    for _ in range(body["times"]):
        print(body["text"])
    sys.stdout.flush()
    return web.json_response({})


async def health(request):
    return web.json_response({})


def meet_other_nodes():
    """As in vLLM, the head serves only once every rank has called it, and a worker outlives SIGTERM and its head."""
    if "--nnodes" not in sys.argv:
        return []
    master, rank = (flag("--master-addr"), int(flag("--master-port"))), flag("--node-rank")
    print(f"rank {rank} on {os.environ['GLOO_SOCKET_IFNAME']}", flush=True)
    if "--headless" not in sys.argv:
        with socket.create_server(master) as listener:
            nodes = [listener.accept()[0] for _ in range(int(flag("--nnodes")) - 1)]
        assert sorted(int(node.recv(8)) for node in nodes) == list(range(1, len(nodes) + 1))
        return nodes
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    if SCRIPT["worker_dies"] == rank:
        sys.exit("RuntimeError: NCCL error: unhandled system error")
    while True:
        with contextlib.suppress(OSError), socket.create_connection(master, 5, (os.environ["VLLM_HOST_IP"], 0)) as head:
            head.sendall(rank.encode())
            time.sleep(3600)
        time.sleep(0.05)


def plugins():
    import importlib.metadata

    importlib.import_module("aiohttp")  # as vLLM needs its own packages before it gets to its plug-ins
    return importlib.metadata.entry_points(group="vllm.general_plugins")


def main():
    global asyncio, web
    SCRIPT.update(json.loads(os.environ.get("FAKE", "{}")))
    if SCRIPT["probed"] and os.environ.get("SEATRIAL_KV_PROBE"):
        for plugin in plugins():
            scales = Path(os.environ["SEATRIAL_KV_SCALES"])
            sys.exit(print(SCRIPT["probed"], plugin.load().__name__, scales.exists() and scales.stat().st_size))
    if sys.argv[-1] == "--version":
        sys.exit(print(Path("version").read_text() if Path("version").exists() else "0.32.0"))
    if sys.argv[-1].startswith(("--help", "--list-devices")):  # it lists no flags, so they are not judged
        sys.exit(print(SCRIPT["devices"] if sys.argv[-1] == "--list-devices" else "A scripted engine."))
    import asyncio  # only now, since these two take far longer than any answer above

    from aiohttp import web

    if SCRIPT["die_once"] and not Path(SCRIPT["die_once"]).exists():
        Path(SCRIPT["die_once"]).touch()
        sys.exit("RuntimeError: a first boot that fails")
    if SCRIPT["die_if"] and Path(SCRIPT["die_if"]).exists():
        sys.exit("RuntimeError: the GPU has fallen off the bus")
    if any(os.environ.get(name) != value for name, value in SCRIPT["needs"].items()):
        sys.exit("RuntimeError: 401 Unauthorized")
    if SCRIPT["fill"]:
        with contextlib.suppress(OSError), Path(SCRIPT["fill"]).open("wb", buffering=0) as file:
            while True:
                file.write(bytes(4096))
    if SCRIPT["die_in_boot"]:
        print(SCRIPT["die_in_boot"], "shutting down", sep="\n", flush=True)
        sys.exit(1)
    if SCRIPT["log"]:
        print(SCRIPT["log"], flush=True)
    for plugin in plugins() if SCRIPT["plugin_log"] else ():
        if plugin.load() and json.loads(Path(os.environ["SEATRIAL_KV_SCALES"]).read_text()):
            print(SCRIPT["plugin_log"], flush=True)
    for name, folder in ADAPTERS.items():
        adapter_scripts[name] = json.loads(Path(folder, "adapter_config.json").read_text()).get("script", {})
    if SCRIPT["log_env"]:
        print(f"{SCRIPT['log_env']}={os.environ[SCRIPT['log_env']]}", flush=True)
    if VLLM and Path(sys.argv[1]).is_dir():  # as vLLM would, it needs each file of a local checkpoint
        print(
            "read", sum(len(path.read_bytes()) for path in Path(sys.argv[1]).iterdir() if not path.is_dir()), flush=True
        )
    signal.signal(signal.SIGUSR1, lambda *_: SCRIPT.update(hangs=True))
    nodes = meet_other_nodes()
    time.sleep(SCRIPT["boot_s"])
    app = web.Application(client_max_size=2**27)
    app.add_routes(
        [
            web.get("/health", health),
            web.get("/v1/models", models),
            web.get("/metrics", metrics),
            web.get("/seen", seen),
            web.post("/script", script),
            web.post("/print", print_lines),
            web.post("/tokenize", tokenize),
            web.post("/v1/chat/completions", chat),
            web.post("/v1/completions", completions),
            web.post("/v1/embeddings", embeddings),
            web.post("/v1/rerank", rerank),
        ]
    )
    address = {"host": flag("--host", default="127.0.0.1"), "port": int(flag("--port"))}
    address = {"path": flag("--uds")} if flag("--uds") else address
    web.run_app(app, **address, handler_cancellation=True, shutdown_timeout=0.1, backlog=4096, print=None)
    for node in nodes:
        node.close()


if __name__ == "__main__":
    main()
