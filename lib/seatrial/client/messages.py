"""Parts of chat messages: tool definitions and tool calls."""

import json
from typing import Any


def tool(name: str, description: str, **arguments: str) -> dict[str, Any]:
    properties = {argument: {"type": "string", "description": text} for argument, text in arguments.items()}
    parameters = {"type": "object", "properties": properties, "required": list(arguments)}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


READ_FILE = tool("read_file", "Read a text file and return its contents.", path="The file's path.")


def tool_calls(message: dict[str, Any]) -> list[tuple[str, Any]]:
    calls = []
    for call in message.get("tool_calls") or []:
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        try:
            calls.append((name, json.loads(arguments, parse_int=str)))
        except (ValueError, RecursionError):
            calls.append((name, arguments))
    return calls
