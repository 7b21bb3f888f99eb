"""A lane's files: where they are on the box, which mounts it needs, and which are missing."""

import json
import re
from pathlib import Path, PurePosixPath
from typing import Any

from seatrial.engines import ENGINES
from seatrial.engines.common import CONTAINER_HUB
from seatrial.engines.lane_draft import LaneDraft
from seatrial.init.launch import ProgramLaunch
from seatrial.init.sizing import lane_spec
from seatrial.spec.lane_paths import PATH_STARTS
from seatrial.spec.shape import Mount

MODEL_CACHE = re.compile(r".*/(\.cache/llama\.cpp|huggingface(/hub)?)")
OWN_FOLDER = str(PurePosixPath(CONTAINER_HUB).parent)  # Seatrial mounts models under it, so no other mount can be there


def place_models(launch: ProgramLaunch, lane: LaneDraft) -> list[str]:
    """Point `model` and `mmproj` at the box's own paths. Return them as the original was given them."""
    given = []
    for key in ("model", "mmproj"):
        text = lane.keys.get(key, "")
        is_relative = key == "model" and (text.count("/") > 1 or text.endswith(".gguf") or launch.locate(text).is_dir())
        if not (text.startswith(PATH_STARTS) or is_relative):
            continue
        given.append(text)
        lane.keys[key] = str(path := launch.locate(text))
        if launch.container and not _is_mounted(launch, text):
            lane.to_supply.append(f"{key}: its path on the box. {text} was in the image or in a named volume")
        elif not path.exists():
            lane.to_supply.append(f"{key}: {path} is not on this box")
    return given


def place_other_files(launch: ProgramLaunch, lane: LaneDraft, models: list[str], *, in_container: bool) -> None:
    """Give the lane the mounts for its other files. `models` is what `place_models` returned."""
    named = [path for _, path in ENGINES[lane.keys["engine"]].named_files(lane_spec(lane))]
    if launch.container:
        mounts = _kept_mounts(launch, lane, models)
        for path in [path for path in named if not _is_mounted(launch, path)]:
            lane.to_supply.append(
                f"{path}: a flag names it, and no mount has it. Add one, unless the image has the file"
            )
    else:
        on_box = map(launch.locate, dict.fromkeys(named))
        mounts = [Mount(source=str(path), target=str(path), read_only=not path.is_dir()) for path in on_box]
    if launch.container is None or launch.container.workdir:
        workdir = launch.container and launch.container.workdir
        for path in [path for path in named if not path.startswith("/")]:
            _repoint(lane, path, str(PurePosixPath(workdir, path) if workdir else launch.locate(path)))
    needed = [launch.locate(path) for path in named if not launch.container or _is_mounted(launch, path)]
    missing = [
        path for path in dict.fromkeys([*needed, *(Path(mount.source) for mount in mounts)]) if not path.exists()
    ]
    lane.to_supply += [f"{path} is not on this box. Create it, or remove it from the lane" for path in missing]
    if any(mount.target == OWN_FOLDER for mount in mounts) and in_container:
        _repoint(lane, OWN_FOLDER, f"/mnt{OWN_FOLDER}")
        mounts = [
            m.model_copy(update={"target": f"/mnt{m.target}"}) if _is_under(m.target, OWN_FOLDER) else m for m in mounts
        ]
        lane.reasons["mounts"] = f"{OWN_FOLDER} is Seatrial's own in the container, so that mount has moved"
    if mounts and (launch.container or in_container):
        lane.set("mounts", [mount.model_dump(exclude_defaults=True) for mount in mounts])


def _kept_mounts(launch: ProgramLaunch, lane: LaneDraft, models: list[str]) -> list[Mount]:
    """Return the container's mounts, without those that only held its model, a cache of models or a wrapper."""
    assert launch.container
    settings = json.dumps([lane.keys.get(key) for key in ("args", "env", "command")])
    kept = []
    for mount in launch.container.mounts:
        if re.search(_path_pattern(mount.target), settings) or mount.target == launch.container.workdir:
            kept.append(mount)
        elif any(_is_under(model, mount.target) for model in models):
            continue
        elif MODEL_CACHE.fullmatch(mount.target):
            lane.not_carried.append(f"the volume at {mount.target}: Seatrial downloads models into its own cache")
        elif mount.target in launch.skipped_words:
            lane.not_carried.append(f"the volume at {mount.target}: it held a script that is not run")
        else:
            kept.append(mount)
    return kept


def _is_mounted(launch: ProgramLaunch, path: str) -> bool:
    container = launch.container
    if container is None:
        return False
    return any(_is_under(str(PurePosixPath(container.workdir, path)), mount.target) for mount in container.mounts)


def _is_under(path: str, folder: str) -> bool:
    return PurePosixPath(path).is_relative_to(folder)


def _path_pattern(path: str) -> str:
    return rf"""(?<![^"=, ]){re.escape(path)}(?![^"/,: ])"""


def _repoint(lane: LaneDraft, old: str, new: str) -> None:
    def moved(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: moved(inner) for key, inner in value.items()}
        if isinstance(value, list):
            return [moved(inner) for inner in value]
        return re.sub(_path_pattern(old), lambda _: new, value) if isinstance(value, str) else value

    lane.keys |= {key: moved(lane.keys[key]) for key in ("args", "env", "command") if key in lane.keys}
