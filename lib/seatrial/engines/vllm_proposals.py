"""The vLLM lanes that could serve a model, the best first, with the parsers of the families that Seatrial knows."""

import re
from dataclasses import dataclass

from seatrial.base.errors import BadInput
from seatrial.engines.lane_draft import LaneDraft
from seatrial.models.model_files import ModelFiles
from seatrial.spec.board import Board
from seatrial.spec.task_kinds import TASK_KINDS

CONTEXT_STEP = 1


@dataclass(frozen=True)
class Family:
    name: str
    model_type: str  # a pattern
    in_template: str  # how its chat template writes a tool call. A fine-tune may have changed that
    tool_parser: str | None
    reasoning_parser: str | None = None
    always_thinks: bool = False  # whatever its template shows


# The first that matches counts.
FAMILIES = [
    Family("gpt-oss", "gpt_oss", "", "openai", "openai_gptoss", always_thinks=True),
    Family("DeepSeek-V4", "deepseek_v4", "", "deepseek_v4", "deepseek_v4", always_thinks=True),
    Family("DeepSeek-R1", "qwen[23]|llama|deepseek_v3", "<\uff5cAssistant\uff5c><think>", None, "deepseek_r1"),
    Family("Qwen3", "qwen3.*", "<function=", "qwen3_coder", "qwen3"),
    Family("Qwen3", "qwen3.*", "<tool_call>", "hermes", "qwen3"),
    Family("Qwen2.5", "qwen2.*", "<tool_call>", "hermes", "deepseek_r1"),
    Family("Nemotron 3", "nemotron_h", "<function=", "qwen3_coder", "nemotron_v3"),
    Family("GLM-4.7", "glm.*", "{function-name}<arg_key>", "glm47", "glm45"),
    Family("GLM-4.5", "glm.*", "<arg_key>", "glm45", "glm45"),
    Family("Gemma 4", "gemma4.*", "", "gemma4", "gemma4"),
    Family("MiniMax-M2", "minimax_m2", "", "minimax_m2", "minimax_m2"),
    Family("Llama 3", "llama", "ipython", "llama3_json"),
    Family("Mistral", "mistral.*|mixtral", "[TOOL_CALLS]", "mistral"),
]


def is_preferred(files: ModelFiles, board: Board) -> bool:
    return files.is_checkpoint and board.gpu_access != "none"


def propose(files: ModelFiles, task: str, board: Board, gpus: int) -> list[LaneDraft]:
    """Return a lane for one GPU, then for more. Raise BadInput if vLLM cannot have this model."""
    if not files.is_checkpoint:
        raise BadInput("vLLM needs it as safetensors.")
    heads = (files.config.get("text_config") or files.config).get("num_attention_heads")
    counts = [count for count in (2, 4, 8) if count <= gpus and isinstance(heads, int) and heads % count == 0]
    lanes = [_lane(files, task, board) for _ in (1, *counts)]
    for lane, count in zip(lanes[1:], counts, strict=True):
        lane.set("args.tensor-parallel-size", count, "it does not fit on fewer GPUs")
    return lanes


def family_of(files: ModelFiles) -> Family | None:
    model_type = str(files.config.get("model_type"))
    known = (family for family in FAMILIES if re.fullmatch(family.model_type, model_type))
    return next((family for family in known if family.in_template in files.chat_template), None)


def _lane(files: ModelFiles, task: str, board: Board) -> LaneDraft:
    lane = LaneDraft()
    on_gpu = "it loads this checkpoint as it is, and serves many users at once on a GPU"
    lane.set("engine", "vllm", on_gpu if board.gpu_access != "none" else "Seatrial cannot convert it for llama.cpp")
    if "auto_map" in files.config:
        lane.notes.append(
            "The model comes with Python code. If vLLM asks for it, read it and set args.trust-remote-code"
        )
    if not TASK_KINDS[task].is_chat:
        return lane
    if (family := family_of(files)) is None:
        lane.notes.append(
            "Seatrial knows no parsers for this model. For tool calls, see its card for --tool-call-parser"
        )
        return lane
    if family.tool_parser:
        lane.set("args.enable-auto-tool-choice", True)
        lane.set("args.tool-call-parser", family.tool_parser, f"it writes tool calls as {family.name} does")
        lane.set("accept.tool_calls", True, "a rollout then proves that parser")
        lane.set("accept.agentic_sessions", 0, "raise it to test long agent sessions too")
    if family.reasoning_parser and (family.always_thinks or _thinks(files.chat_template)):
        lane.set(
            "args.reasoning-parser", family.reasoning_parser, "it thinks first, and this keeps that out of the answer"
        )
    return lane


def _thinks(template: str) -> bool:
    """Tell whether a reply may start with thinking. Some templates only strip it from earlier turns."""
    return "enable_thinking" in template or "<think>" in template.rpartition("add_generation_prompt")[2]
