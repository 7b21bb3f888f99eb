"""Reading a Compose file. Each service is one launch."""

import graphlib
import os
from pathlib import Path
from typing import Any

from seatrial.base.errors import BadInput
from seatrial.base.yamlfile import as_table, as_texts
from seatrial.init.containers import read_container
from seatrial.init.env_files import read_env_file
from seatrial.init.launch import ProgramLaunch, Source
from seatrial.init.variables import Variables

SAYS_NOTHING = ("services", "name", "version")
READ_HERE = ("profiles", "depends_on")
MERGE_IT = "Give the output of `docker compose config` instead"


def compose_variables(folder: Path) -> Variables:
    """Return what Compose would expand: the environment, and under it the .env beside the file."""
    in_file = read_env_file(folder / ".env", Variables(os.environ)) if (folder / ".env").is_file() else {}
    return Variables(in_file | dict(os.environ))


def read_compose(document: dict[str, Any], path: Path, variables: Variables, source: Source) -> None:
    services = as_table(document["services"], "services")
    source.is_in_boot_order = any(isinstance(entry, dict) and "depends_on" in entry for entry in services.values())
    for name in _start_order(services) if source.is_in_boot_order else services:
        try:
            source.launches.append(_launch(f"services.{name}", services[name], path.parent, variables, source))
        except BadInput as error:
            source.leave_out(f"services.{name}", str(error))
    if "include" in document:
        source.leave_out("include", f"other files are not read. {MERGE_IT}")
    others = [key for key in document if key not in (*SAYS_NOTHING, "include") and not key.startswith("x-")]
    source.leave_out_keys("", others)
    for override in sorted(path.parent.glob(f"{path.stem}.override.y*ml")):
        source.leave_out(override.name, f"Compose lays it over this file, and it was not read. {MERGE_IT}")


def _launch(label: str, written: Any, folder: Path, variables: Variables, source: Source) -> ProgramLaunch:
    service = as_table(_expanded(written, variables), "a service")
    if "extends" in service:
        raise BadInput(f"it extends another service. {MERGE_IT}.")
    own = {key: value for key, value in service.items() if key not in READ_HERE and not key.startswith("x-")}
    launch = read_container(label, own, folder, variables, source)
    if profiles := as_texts(service.get("profiles"), "profiles"):
        launch.keys["on_demand"] = True, f"it started only with the profile {profiles[0]}"
    return launch


def _expanded(value: Any, variables: Variables) -> Any:
    if isinstance(value, dict):
        return {key: _expanded(inner, variables) for key, inner in value.items()}
    if isinstance(value, list):
        return [_expanded(inner, variables) for inner in value]
    return value and variables.expand(value)


def _start_order(services: dict[str, Any]) -> list[str]:
    order: graphlib.TopologicalSorter[str] = graphlib.TopologicalSorter(dict.fromkeys(services, ()))
    for name, service in services.items():
        needed = service.get("depends_on") if isinstance(service, dict) else None
        names = list(needed) if isinstance(needed, dict) else as_texts(needed, f"services.{name}.depends_on")
        order.add(name, *(other for other in names if other in services))
    try:
        return list(order.static_order())
    except graphlib.CycleError as error:
        raise BadInput(f"depends_on goes in a circle: {' -> '.join(error.args[1])}.") from None
