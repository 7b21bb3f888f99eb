"""The paths that the gateway relays, and the headers that it does not."""

import re

GENERATION = ["/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages", "/infill"]
COUNT_TOKENS = "/v1/messages/count_tokens"
WITHOUT_THE_MODEL = (COUNT_TOKENS, "/tokenize", "/detokenize", "/apply-template")  # a hung engine still answers these
ENDPOINTS = {
    "chat": [*GENERATION, *WITHOUT_THE_MODEL],
    "embed": ["/v1/embeddings", "/pooling"],
    "rerank": ["/v1/rerank", "/v2/rerank", "/rerank", "/v1/score", "/score", "/classify"],
}
TASK_OF = {path: task for task, paths in ENDPOINTS.items() for path in paths}
MODELS = "/v1/models"
REPLICAS = "/replicas"  # /replicas/2/PATH is PATH, answered by the second replica of its lane
SOCKET_URL = "unix:"  # starts the URL of a lane that listens on a Unix socket
ACTIVITY = "/gateway/activity"  # for a driver, which sends its token
TRAFFIC = "/gateway/traffic"  # for the watcher and `top`

# These describe one connection, or hold the gateway's own key.
NOT_RELAYED = {
    *("connection", "keep-alive", "proxy-authorization", "te", "trailer", "transfer-encoding", "upgrade"),
    *("http2-settings", "host", "expect", "content-length", "content-encoding", "accept-encoding"),
    *("authorization", "x-api-key"),
}


def with_version(path: str) -> str:
    """Add the `/v1` that a client left out. llama.cpp has some of the bare paths too, but not in OpenAI's form."""
    versioned = f"/v1{path}"
    is_known = versioned in TASK_OF or f"{versioned}/".startswith(f"{MODELS}/")
    return versioned if is_known and path not in TASK_OF else path


def split_replica(path: str) -> tuple[int, str]:
    """Return the number of the replica that the path asks for, or 0, and the rest of the path."""
    found = re.fullmatch(rf"{REPLICAS}/([1-9][0-9]?)(/.*)", path) if path.startswith(REPLICAS) else None
    return (int(found[1]), found[2]) if found else (0, path)
