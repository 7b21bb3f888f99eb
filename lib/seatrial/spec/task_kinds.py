"""The one table of what a lane can be for. A new kind is a new row here, and its check in checks/lane_checks.py."""

from dataclasses import dataclass, field
from typing import Any, Literal

Task = Literal["chat", "embed", "rerank"]
ANSWER_TIMEOUT_S = 120  # for a short request of any kind. An engine may compile kernels during its first


@dataclass(frozen=True)
class TaskKind:
    check: str  # the function of lane_checks that verifies such a lane
    is_chat: bool = False  # it takes known answers, needles, adapters and A/Bs
    is_pooled: bool = False  # each input is processed whole, in one batch
    flags: dict[str, dict[str, Any]] = field(default_factory=dict)  # by engine


TASK_KINDS: dict[str, TaskKind] = {
    "chat": TaskKind("decode", is_chat=True),
    "embed": TaskKind(
        "embedding", is_pooled=True, flags={"llamacpp": {"embeddings": True}, "vllm": {"runner": "pooling"}}
    ),
    "rerank": TaskKind(
        "reranking", is_pooled=True, flags={"llamacpp": {"reranking": True}, "vllm": {"runner": "pooling"}}
    ),
}


def is_chat(task: str | None) -> bool:
    """Tell whether a served model chats. A server that reports no task is assumed to."""
    return task is None or (task in TASK_KINDS and TASK_KINDS[task].is_chat)
