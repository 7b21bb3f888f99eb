"""How two shapes or two services differ, in words that name the key or the flag."""

import json
import re
from collections.abc import Iterator
from typing import Any

from seatrial.base.files import content_hash
from seatrial.base.masking import Mask, secrets_in, without_url_passwords
from seatrial.runtimes.observed import Observed
from seatrial.spec.release import ROUTES_FLAG, Release, Service
from seatrial.spec.shape import BOOT_TIMEOUT_S, GATEWAY

MAX_VALUE_CHARS = 80  # a longer value is not shown. Of a path half as long, only the parts that differ are
FLAG = re.compile(r"--?[A-Za-z]")


def service_differences(old: Service | Observed, new: Service) -> list[str]:
    """Name each flag, variable and mount that changed, such as `--batch-size 512 -> 256`."""
    before, after = _flag_values(old.argv), _flag_values(new.argv)
    changes = {flag: _flag_change(flag, before.get(flag), after.get(flag)) for flag in {**before, **after} if flag}
    if new.name == GATEWAY and (ROUTES_FLAG in before) != (ROUTES_FLAG in after):
        return ["a gateway that reloads its routes" if ROUTES_FLAG in after else "its earlier gateway"]
    found = list(changes.values())
    if isinstance(old, Service):  # an observed process shows no mounts, and more variables and words than were rendered
        found += [f"env {name} changed" for name in {**old.env, **new.env} if old.env.get(name) != new.env.get(name)]
        found += [f"secret {name} changed" for name, _ in sorted(set(old.secrets.items()) ^ set(new.secrets.items()))]
        found += sorted(f"mount {mount.target} changed" for mount in set(old.mounts) ^ set(new.mounts))
        found += [_flag_change(key, getattr(old, key), getattr(new, key)) for key in ("gpu_access", "publish_on")]
        found += [f"{key} changed" for key in ("workers", "link") if getattr(old, key) != getattr(new, key)]
        found += [
            f"{key} changed"
            for key in old.placement | new.placement
            if old.placement.get(key) != new.placement.get(key)
        ]
        found.append(_flag_change("gpus", *(",".join(map(str, service.gpus)) or None for service in (old, new))))
        found += [] if new.name == GATEWAY else [_flag_change("command", " ".join(old.command), " ".join(new.command))]
        found.append(_flag_change("model", *(_flag_values(service.arguments)[""] for service in (old, new))))
    if new.name != GATEWAY:
        found.append(_flag_change("image", old.image, new.image))
    elif isinstance(old, Service) and (old.image, old.command) != (new.image, new.command):
        found.append("its code or its base image changed")
    reasons = list(dict.fromkeys(filter(None, found)))
    if reasons or isinstance(old, Observed):
        return reasons
    return ["its flags are in another order" if old.argv != new.argv else "its model or a mounted file changed"]


def _flag_values(argv: list[str]) -> dict[str, str]:
    """Map each flag to its values. The words before the first flag are under the empty name."""
    values, flag = {"": ""}, ""
    for word in argv:
        if FLAG.match(word):
            flag, _, word = word.partition("=")
        values[flag] = f"{values.get(flag, '')} {word}".strip()
    return values


def _flag_change(flag: str, old: str | None, new: str | None) -> str | None:
    if old == new:
        return None
    if not (old or new):  # a switch
        return f"{flag} {'removed' if new is None else 'added'}"
    shown = [without_url_passwords(value or "unset") for value in (old, new)]
    if max(map(len, shown)) > MAX_VALUE_CHARS / 2 and all(value.startswith("/") for value in shown):
        shared = set(shown[0].split("/")) & set(shown[1].split("/"))
        shown = ["/".join(part for part in path.split("/") if part not in shared) for path in shown]
    is_readable = all(0 < len(value) <= MAX_VALUE_CHARS for value in shown)
    return f"{flag} {' -> '.join(shown)}" if is_readable else f"{flag} changed"


def shape_differences(old: Release, new: Release) -> list[str]:
    """Return each key whose value differs, as `KEY: OLD -> NEW`."""
    return list(differences(_comparable(old), _comparable(new)))


def _comparable(release: Release) -> dict[str, Any]:
    board = f"{release.shape.board} ({content_hash(release.board.identity(release.shape.board))})"
    written = release.shape_as_written.written()
    for lane in written["lanes"].values():  # a stored release has every key, written or not
        if lane.get("boot_timeout_s") == BOOT_TIMEOUT_S:
            del lane["boot_timeout_s"]
    boot_order = [name for name in release.lanes if name in written["lanes"]]
    return written | {"runtime": release.runtime, "boot_order": boot_order, "board": board}


def differences(before: dict[str, Any], after: dict[str, Any], prefix: str = "") -> Iterator[str]:
    for key in {**before, **after}:
        old, new = before.get(key), after.get(key)
        if prefix in ("lanes.", "arms.") and None in (old, new):
            yield f"{prefix}{key}: {'added' if old is None else 'removed'}"
        elif {type(old), type(new)} - {type(None)} == {dict}:
            yield from differences(old or {}, new or {}, f"{prefix}{key}.")
        elif _shown(old) != _shown(new):
            line = f"{prefix}{key}: {_shown(old)} -> {_shown(new)}"
            yield Mask(found for value in (old, new) for found in secrets_in({key: str(value)}))(line)


def _shown(value: Any) -> str:
    return "unset" if value is None else json.dumps(value, ensure_ascii=False)
