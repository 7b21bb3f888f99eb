"""Reading a llama-swap config. Each model is one launch, of a lane on demand."""

import re
from pathlib import Path
from typing import Any

from seatrial.base.errors import BadInput, quoted
from seatrial.base.yamlfile import as_list, as_table, as_text, as_texts, is_true
from seatrial.init.launch import ProgramLaunch, Source
from seatrial.init.shell import split_words
from seatrial.init.variables import MAX_NESTING, Variables, placeholder
from seatrial.spec.shape import BOOT_TIMEOUT_S

LISTENS = ("0.0.0.0", 8080)  # its default. A config does not say where it listens
LANE_PORT = "5800"  # any number will do for ${PORT}
NEVER_S = 365 * 86_400
READ = ("models", "macros", "globalTTL", "healthCheckTimeout", "hooks", "startPort")
READ_OF_MODEL = (
    "cmd",
    "env",
    "macros",
    "aliases",
    "ttl",
    "concurrencyLimit",
    "healthCheckTimeout",
    "proxy",
    "useModelName",
)
EXPLAINED = {
    **dict.fromkeys(["groups", "matrix"], "the memory budget decides which lanes are awake together"),
    "apiKeys": "the gateway has keys of its own. Set SEATRIAL_API_KEY, or run `seatrial keys.add`",
    "peers": "a lane runs on this box",
}


def read_llama_swap(config: dict[str, Any], path: Path, variables: Variables, source: Source) -> None:
    models = as_table(config["models"], "models")
    source.listens = LISTENS
    source.hold_s = _whole_number(config, "healthCheckTimeout")
    hooks = as_table(config.get("hooks"), "hooks")
    startup = as_table(hooks.get("on_startup"), "hooks.on_startup")
    preloaded = as_texts(startup.get("preload"), "hooks.on_startup.preload")
    always_on = _kept_loaded(config, list(models), preloaded)
    for name, model in models.items():
        try:
            launch = _launch(name, as_table(model, "a model"), config, path.parent, variables, source)
            launch.keys |= {} if name in always_on else _sleeping(model, config)
            source.launches.append(launch)
        except BadInput as error:
            source.leave_out(f"models.{name}", str(error))
    for name in [name for name in preloaded if name not in always_on]:
        source.leave_out("hooks.on_startup.preload", f"{name} boots on demand. Remove its on_demand to keep it loaded")
    for key in filter(config.get, EXPLAINED):
        source.leave_out(key, EXPLAINED[key])
    others = [key for key in config if key not in (*READ, *EXPLAINED)]
    others += [f"hooks.{key}" for key in hooks if key != "on_startup"]
    others += [f"hooks.on_startup.{key}" for key in startup if key != "preload"]
    source.leave_out_keys("", others)


def _launch(
    name: str, model: dict[str, Any], config: dict[str, Any], folder: Path, variables: Variables, source: Source
) -> ProgramLaunch:
    if not (command := as_text(model.get("cmd"), "cmd")):
        raise BadInput("it has no `cmd`, and a lane is a server that Seatrial starts.")
    values = as_table(config.get("macros"), "macros") | as_table(model.get("macros"), "its macros")
    macros = _Macros(values | {"PORT": LANE_PORT, "MODEL_ID": name}, variables)
    pairs = (macros.expand(entry).partition("=") for entry in as_texts(model.get("env"), "env"))
    env = {variable: value for variable, _, value in pairs}
    launch = ProgramLaunch(f"models.{name}", split_words(macros.expand(command)), env, folder)
    aliases = [
        alias.get("id") if isinstance(alias, dict) else alias for alias in as_list(model.get("aliases"), "aliases")
    ]
    launch.names = [name, *map(macros.expand, as_texts(aliases, "aliases"))]
    if (most := _whole_number(model, "concurrencyLimit") or 0) > 0:
        launch.keys["max_active"] = most, "more requests wait, where llama-swap refused them"
    timeout_s = _whole_number(model, "healthCheckTimeout") or _whole_number(config, "healthCheckTimeout") or 0
    if timeout_s > BOOT_TIMEOUT_S:
        launch.keys["boot_timeout_s"] = timeout_s, ""
    if env.get("CUDA_VISIBLE_DEVICES", "")[:1].isdigit():
        source.gpu_board = "cuda"
    if not re.fullmatch(r"(http://[\w.-]+:(\$\{\w+\}|\d+)/?)?", as_text(model.get("proxy"), "proxy")):
        source.leave_out(launch.label, "proxy: the gateway sends requests straight to the lane")
    source.leave_out_keys(launch.label, [key for key in model if key not in READ_OF_MODEL])
    return launch


def _sleeping(model: dict[str, Any], config: dict[str, Any]) -> dict[str, tuple[Any, str]]:
    ttl_s = _whole_number(model, "ttl")
    ttl_s = _whole_number(config, "globalTTL") if ttl_s is None or ttl_s < 0 else ttl_s
    idle = (ttl_s, "") if ttl_s and ttl_s > 0 else (NEVER_S, "it had no ttl, so it sleeps only to make room")
    return {"on_demand": (True, ""), "idle_s": idle}


def _kept_loaded(config: dict[str, Any], models: list[str], preloaded: list[str]) -> set[str]:
    """Return the models that stay loaded: those that no other model pushes out, if persistent or preloaded."""
    groups = [as_table(group, f"groups.{name}") for name, group in as_table(config.get("groups"), "groups").items()]
    groups = [group | {"members": as_texts(group.get("members"), "a group's members")} for group in groups]
    grouped = {name for group in groups for name in group["members"]}
    groups.append({"members": [name for name in models if name not in grouped]})
    exclusive = [group for group in groups if group["members"] and is_true(group.get("exclusive", True))]
    kept = set()
    for group in groups:
        if is_true(group.get("swap", True)) and len(group["members"]) > 1:
            continue
        if is_true(group.get("persistent")):
            kept |= set(group["members"])
        elif exclusive in ([], [group]):
            kept |= set(group["members"]) & set(preloaded)
    return kept


def _whole_number(table: dict[str, Any], key: str) -> int | None:
    if (text := as_text(table.get(key), key)) and not re.fullmatch(r"-?[0-9]{1,12}", text):
        raise BadInput(f"{key} must be a whole number, not {quoted(text, 40)}.")
    return int(text) if text else None


class _Macros:
    def __init__(self, values: dict[str, Any], variables: Variables) -> None:
        self.values, self.variables = values, variables

    def expand(self, text: str, depth: int = 0) -> str:
        def value(found: re.Match[str]) -> str:
            if found[1]:
                return self.variables.required(found[2])
            if found[2] not in self.values:
                return placeholder(found[0])
            if depth > MAX_NESTING:
                raise BadInput(f"the macro {found[2]} uses itself.")
            macro = as_text(self.values[found[2]], f"the macro {found[2]}")
            self.variables.count(macro)
            return self.expand(macro, depth + 1)

        return re.sub(r"\$\{(env\.)?([\w-]+)\}", value, re.sub(r"(?m)^[ \t]*#.*$", "", text))
