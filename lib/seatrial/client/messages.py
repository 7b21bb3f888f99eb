"""Parts of chat messages: tool definitions, tool calls, and the answer without its thinking."""

import json
from typing import Any


def tool(name: str, description: str, **arguments: str) -> dict[str, Any]:
    properties = {argument: {"type": "string", "description": text} for argument, text in arguments.items()}
    parameters = {"type": "object", "properties": properties, "required": list(arguments)}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


READ_FILE = tool("read_file", "Read a text file and return its contents.", path="The file's path.")


def without_thinking(text: str) -> str:
    """Remove thinking from an answer. A lane with no reasoning parser leaves it in, and any guess in it might match."""
    return text.rpartition("</think>")[2].partition("<think>")[0].strip()


def tool_calls(message: dict[str, Any]) -> list[tuple[str, Any]]:
    calls = []
    for call in message.get("tool_calls") or []:
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        try:
            calls.append((name, json.loads(arguments, parse_int=str)))
        except ValueError:
            calls.append((name, arguments))
    return calls
