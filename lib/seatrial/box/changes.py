"""What must stop and start to get from the box as it is to a release, and why."""

from __future__ import annotations

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from seatrial.base.files import content_hash
from seatrial.base.secrets import secret
from seatrial.box.budget import evictions
from seatrial.box.budget_inputs import read_demands, read_pool
from seatrial.render.shapefile import stamp
from seatrial.runtimes.observed import Observed
from seatrial.spec.release import Release, Service

Action = Literal["keep", "start", "restart", "stop"]


@dataclass(frozen=True)
class Change:
    service: str
    action: Action
    reasons: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        return f"{self.action:<8}{self.service}" + (f": {'; '.join(self.reasons)}" if self.reasons else "")


def plan_changes(release: Release, observed: list[Observed]) -> list[Change]:
    """Those that only stop come first, then the release's services in boot order."""
    ours = {s.name: s for s in observed if s.runtime == release.runtime and s.name in release.services}
    changes = [Change(seen.name, "stop") for seen in observed if ours.get(seen.name) is not seen]
    for name, service in release.services.items():
        if name not in ours:
            changes.append(Change(name, "start"))
        elif reasons := [*drift(service, ours[name]), *_changed_secrets(service, ours[name])]:
            changes.append(Change(name, "restart", reasons))
        elif not ours[name].healthy:
            changes.append(Change(name, "restart", ["it is not healthy"]))
        else:
            changes.append(Change(name, "keep"))
    kept = {change.service for change in changes if change.action == "keep"} & set(release.lanes)
    if not kept or kept == set(release.lanes):
        return changes
    evicted = evictions(read_demands(release), kept, read_pool(release, observed))
    in_the_way = ["it is unchanged, but a lane before it needs the memory to start"]
    return [
        Change(c.service, "restart", in_the_way) if c.action == "keep" and c.service in evicted else c for c in changes
    ]


def drift(service: Service, seen: Observed | None) -> list[str]:
    """How what runs differs from the service. A label can outlive a hand edit, so the rest is compared too."""
    if seen is None:
        return ["it is not running"]
    if not seen.running:
        return ["it has exited" + ("" if seen.exit_code is None else f" with code {seen.exit_code}")]
    if seen.hash != service.hash:
        return [f"its hash is {seen.hash or 'unknown'}, and the release's is {service.hash}"]
    differences = []
    if seen.image != service.image:
        differences.append(f"its image is {seen.image}, and the release's is {service.image}")
    # On the box, an interpreter or a wrapper may stand before the arguments.
    expected = service.argv if seen.runtime == "compose" else service.arguments
    if (seen.argv if seen.runtime == "compose" else seen.argv[-len(expected) :]) != expected:
        differences.append("its argv is not the release's")
    differences += [f"its {key} is not the release's" for key, v in service.env.items() if seen.env.get(key) != v]
    if not differences and not seen.is_as_booted:
        differences.append("it is not the process that Seatrial saw become healthy: it has restarted since")
    return differences


def changed_files(release: Release) -> list[str]:
    """Local models and large mounted files, of which a release keeps no copy."""
    changed = [path for path, was in release.stamps.items() if stamp(Path(path)) != was]
    return [f"{path} has changed since release {release.hash} was made" for path in changed]


def shape_differences(old: Release, new: Release) -> list[str]:
    """Each key whose value differs, as `KEY: OLD -> NEW`."""
    return list(differences(_comparable(old), _comparable(new)))


def _changed_secrets(service: Service, seen: Observed) -> list[str]:
    return [f"{name} has changed" for name in service.secrets if seen.env.get(name, "") != secret(name)]


def _comparable(release: Release) -> dict[str, Any]:
    board = f"{release.shape.board} ({content_hash(release.board.model_dump(exclude_defaults=True))})"
    return release.shape.written() | {"runtime": release.runtime, "boot_order": release.lanes, "board": board}


def differences(before: dict[str, Any], after: dict[str, Any], prefix: str = "") -> Iterator[str]:
    for key in {**before, **after}:
        old, new = before.get(key), after.get(key)
        if prefix in ("lanes.", "arms.") and None in (old, new):
            yield f"{prefix}{key}: {'added' if old is None else 'removed'}"
        elif {type(old), type(new)} - {type(None)} == {dict}:
            yield from differences(old or {}, new or {}, f"{prefix}{key}.")
        elif _shown(old) != _shown(new):
            yield f"{prefix}{key}: {_shown(old)} -> {_shown(new)}"


def _shown(value: Any) -> str:
    return "unset" if value is None else json.dumps(value, ensure_ascii=False)
