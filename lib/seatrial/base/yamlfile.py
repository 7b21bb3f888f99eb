"""YAML files as plain data. A scalar stays the text that was written, so `0.70`, `on` and `22:22` are not retyped."""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, SequenceNode

from seatrial.base.errors import BadInput, quoted
from seatrial.base.files import read_text
from seatrial.base.tomlfile import MAX_DEPTH, MAX_MIB

MAX_VALUES = 100_000  # with every alias written out
MAX_CHARS = 4_000_000  # the same
FROM_A_WEB_PAGE = {
    r"(?m)^```": "a Markdown fence is not YAML. Remove it.",
    r"(?m)^[ \t]*(-|[\w.-]+:)?\u00a0": "it has a non-breaking space, which YAML takes for text. Type a space there.",
}
CORE = "tag:yaml.org,2002:"
PLAIN_TAGS = {
    CORE + tag for tag in ("map", "seq", "str", "int", "float", "bool", "null", "timestamp", "value", "merge")
}


def read_yaml(path: Path) -> Any:
    """Return tables, lists, text and None. No tag is acted on. No message quotes a value: it may be a secret."""
    text = read_text(path, MAX_MIB)
    for pattern, problem in FROM_A_WEB_PAGE.items():
        if found := re.search(pattern, text):
            line = text.count("\n", 0, found.start()) + 1
            raise BadInput(f"{path}: line {line}: {problem}")
    try:
        roots = list(YAML(typ="safe", pure=True).compose_all(text))
    except MarkedYAMLError as error:
        problem = f"{error.problem}. Indent with spaces" if "'\\t'" in error.problem else error.problem
        raise BadInput(f"{path}: line {error.problem_mark.line + 1}: not valid YAML: {problem}.") from None
    except (YAMLError, AssertionError):  # the second is for a %YAML version that it does not know
        raise BadInput(f"{path}: not valid YAML: it has a character or a directive that YAML forbids.") from None
    except RecursionError:
        raise BadInput(f"{path}: nested deeper than the limit of {MAX_DEPTH}.") from None
    reader = _NodeReader(path)
    documents = [document for root in roots if (document := reader.read(root, 0)) is not None]
    if len(documents) > 1:
        raise BadInput(f"{path}: it holds {len(documents)} YAML documents. Give a file with one.")
    return documents[0] if documents else None


def as_table(value: Any, key: str) -> dict[str, Any]:
    if not isinstance(value, dict | None):
        raise BadInput(f"{key} must be a table of `name: value` lines.")
    return value or {}


def as_list(value: Any, key: str) -> list[Any]:
    """Return a list. One text stands for a list of it alone."""
    if isinstance(value, dict):
        raise BadInput(f"{key} must be a list.")
    return [value] if isinstance(value, str) else value or []


def as_text(value: Any, key: str) -> str:
    if not isinstance(value, str | None):
        raise BadInput(f"{key} must be text. Put it in quotes.")
    return value or ""


def as_texts(value: Any, key: str) -> list[str]:
    return [as_text(item, f"each item of {key}") for item in as_list(value, key)]


def is_true(value: Any) -> bool:
    return str(value).lower() in ("true", "yes", "on", "1")


def as_json(value: Any) -> str:
    """Return a table or a list as JSON, with numbers and truth values where its texts spell them."""

    def retyped(item: Any) -> Any:
        if isinstance(item, dict):
            return {key: retyped(inner) for key, inner in item.items()}
        if isinstance(item, list):
            return [retyped(inner) for inner in item]
        with suppress(ValueError, TypeError):
            return json.loads(item.lower()) if item[:1] not in '"[{' else item
        return item

    return json.dumps(retyped(value))


class _NodeReader:
    def __init__(self, path: Path) -> None:
        self.path, self.values, self.chars = path, 0, 0

    def read(self, node: Node, depth: int) -> Any:
        self.values += 1
        self.chars += len(node.value)
        if self.values > MAX_VALUES or self.chars > MAX_CHARS:
            limit = f"{MAX_VALUES:,} values or {MAX_CHARS:,} characters"
            raise BadInput(f"{self.path}: with its aliases written out, it is past the limit of {limit}.")
        if depth > MAX_DEPTH:
            raise self._mistake(node, f"nested deeper than the limit of {MAX_DEPTH}.")
        if node.tag not in PLAIN_TAGS:
            raise self._mistake(node, f"the tag {str(node.tag).replace(CORE, '!!'):.60} is not read. Write its value.")
        if isinstance(node, MappingNode):
            return self._table(node, depth + 1)
        if isinstance(node, SequenceNode):
            return [self.read(item, depth + 1) for item in node.value]
        if "\0" in node.value:
            raise self._mistake(node, "it holds a NUL character, which no process can be given.")
        return None if node.tag == f"{CORE}null" else node.value

    def _table(self, node: MappingNode, depth: int) -> dict[str, Any]:
        own, merged = dict[str, Any](), dict[str, Any]()
        for key_node, value_node in node.value:
            key, value = self.read(key_node, depth), self.read(value_node, depth)
            if key_node.tag == f"{CORE}merge":
                for table in value if isinstance(value, list) else [value]:
                    if not isinstance(table, dict):
                        raise self._mistake(key_node, "`<<` takes a table, or a list of tables.")
                    merged = table | merged
            elif not isinstance(key, str):
                raise self._mistake(key_node, "a key must be text. Put the value in quotes.")
            elif key in own:
                raise self._mistake(key_node, f"the key {quoted(key, 60)} is given twice. Keep one.")
            else:
                own[key] = value
        return merged | own

    def _mistake(self, node: Node, problem: str) -> BadInput:
        return BadInput(f"{self.path}: line {node.start_mark.line + 1}: {problem}")
