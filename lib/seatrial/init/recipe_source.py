"""Reading a recipe of sparkrun (version 2) or of spark-vllm-docker (version 1). Each starts one server."""

import re
import shlex
from pathlib import Path
from typing import Any

from seatrial.base.errors import BadInput, quoted
from seatrial.base.yamlfile import as_json, as_table, as_text, as_texts, is_true
from seatrial.init.launch import Container, ProgramLaunch, Source
from seatrial.init.variables import MAX_NESTING, Variables, placeholder

READ = ("model", "model_revision", "runtime", "container", "command", "defaults", "env", "min_nodes", "cluster_only")
DESCRIBES = ("recipe_version", "sparkrun_version", "name", "description", "metadata", "max_nodes", "solo_only")
HOOKS = ("pre_exec", "post_exec", "post_commands")
# By the start of `runtime`: the command of a recipe that has none, and the defaults that are not named after a flag.
COMMANDS = {
    "vllm": ("vllm serve", {f"{kind}_parallel": f"{kind}_parallel_size" for kind in ("tensor", "pipeline", "data")}),
    "llama": ("llama-server --hf-repo", {"max_model_len": "ctx_size", "served_model_name": "alias"}),
}
FIELD = r"\{(\w+)\}"


def read_recipe(recipe: dict[str, Any], path: Path, variables: Variables, source: Source) -> tuple[ProgramLaunch, str]:
    """Return the recipe's launch, and the shell text that it runs in its container."""
    source.gpu_board = "spark"
    given = {key: value for key, value in as_table(recipe.get("defaults"), "defaults").items() if value is not None}
    defaults = {key: value if isinstance(value, str) else as_json(value) for key, value in given.items()}
    fields = _Fields({"model": as_text(recipe.get("model"), "model") or placeholder("{model}"), **defaults}, variables)
    template = as_text(recipe.get("command"), "command")
    script = fields.fill(template) if template else _default_command(recipe, fields)
    container = Container(as_text(recipe.get("container"), "container"), is_on_host_network=True, wants_gpu=True)
    env = {
        name: variables.expand(as_text(value, f"env.{name}"))
        for name, value in as_table(recipe.get("env"), "env").items()
    }
    launch = ProgramLaunch("", [], env, path.parent, container)
    if revision := as_text(recipe.get("model_revision"), "model_revision"):
        launch.keys["revision"] = revision, ""
    if "served_model_name" in defaults:
        launch.names = fields.fill("{served_model_name}").split()
    if unused := [f"defaults.{key}" for key in defaults if key not in fields.used]:
        source.leave_out(", ".join(unused), "the recipe's command does not use that")
    if not re.fullmatch(r"[0-9]{0,6}", nodes := as_text(recipe.get("min_nodes"), "min_nodes")):
        raise BadInput(f"min_nodes is {quoted(nodes, 40)}, and must be a whole number.")
    launch.nodes = max(int(nodes or 1), 2 if is_true(recipe.get("cluster_only")) else 1)
    _note_the_rest(recipe, source)
    return launch, script


def _note_the_rest(recipe: dict[str, Any], source: Source) -> None:
    for mod in as_texts(recipe.get("mods"), "mods"):
        source.leave_out("mods", f"{mod} is not run. If the model needs it, build it into the lane's image")
    for hook in filter(recipe.get, HOOKS):
        source.leave_out(hook, "its shell commands are not run")
    known = (*READ, *DESCRIBES, *HOOKS, "mods")
    source.leave_out_keys("", [key for key, value in recipe.items() if value and key not in known])


def _default_command(recipe: dict[str, Any], fields: "_Fields") -> str:
    runtime = as_text(recipe.get("runtime"), "runtime").lower() or next(iter(COMMANDS))
    if (known := next((start for start in COMMANDS if runtime.startswith(start)), None)) is None:
        raise BadInput(f"its runtime is {quoted(runtime, 40)}, and a lane runs vLLM or llama.cpp.")
    program, renamed = COMMANDS[known]
    words = [fields.fill("{model}")]
    for key in [key for key in fields.values if key != "model"]:
        flag, value = "--" + renamed.get(key, key).replace("_", "-"), fields.value(key)
        words += {"true": [flag], "false": []}.get(value.lower(), [flag, value])
    return f"{program} {shlex.join(words)}"


class _Fields:
    """The values that `{name}` stands for. One may use another."""

    def __init__(self, values: dict[str, str], variables: Variables) -> None:
        self.values, self.variables, self.used = values, variables, set[str]()

    def fill(self, template: str, depth: int = 0) -> str:
        def replacement(found: re.Match[str]) -> str:
            if found[0] in ("{{", "}}"):
                return found[0][0]
            if found[1] in self.values:
                return self.value(found[1], depth + 1)
            return found[0] if template.endswith("$", 0, found.start()) else placeholder(found[0])

        # JSON's own braces are plain or doubled, and plain ones may end with two.
        are_doubled = re.search(r"""\{\{\s*\\?["']|\$\{\{""", template)
        return re.sub(r"\{\{|\}\}|" + FIELD if are_doubled else FIELD, replacement, template)

    def value(self, name: str, depth: int = 0) -> str:
        if depth > MAX_NESTING:
            raise BadInput(f"defaults.{name} uses itself.")
        self.used.add(name)
        self.variables.count(self.values[name])
        return self.fill(self.values[name], depth)
