"""What must stop and start to get from the box as it is to a release, and why."""

from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from seatrial.base.files import file_fingerprint
from seatrial.base.secrets import secret
from seatrial.box.budget import evictions
from seatrial.box.budget_demands import read_demands
from seatrial.box.budget_inputs import read_pools
from seatrial.box.differences import service_differences
from seatrial.runtimes import RUNTIMES
from seatrial.runtimes.observed import Observed
from seatrial.spec.release import Release, Service
from seatrial.spec.shape import GATEWAY

Action = Literal["keep", "start", "restart", "stop"]
OTHER_RELEASE = "it is from another release"
IN_THE_WAY = "it is unchanged, but an earlier lane needs its memory to start"


@dataclass(frozen=True)
class Change:
    service: str
    action: Action
    reasons: list[str] = field(default_factory=list)
    strategy: Literal["beside", "replace", "rolling"] | None = None  # for a lane that restarts or stops
    why_replaced: str | None = None

    def __str__(self) -> str:
        return f"{self.action:<8}{self.service}" + (f": {'; '.join(self.reasons)}" if self.reasons else "")


def best_instances(release: Release, observed: list[Observed], *, is_restore: bool = False) -> dict[str, Observed]:
    """Return one instance for each service that has any: first one that can be kept, then one that users reach."""

    def rank(seen: Observed) -> tuple[bool, bool]:
        return not _reasons(release, seen, None, is_restore), seen.is_routed

    ours = defaultdict[str, list[Observed]](list)
    for seen in observed:
        if seen.runtime == release.runtime and seen.name in release.services:
            ours[seen.name].append(seen)
    return {name: found[0] if len(found) == 1 else max(found, key=rank) for name, found in ours.items()}


def kept_instances(
    release: Release, observed: list[Observed], changes: list[Change], *, is_restore: bool = False
) -> dict[str, Observed]:
    best = best_instances(release, observed, is_restore=is_restore)
    return {change.service: best[change.service] for change in changes if change.action == "keep"}


def plan_changes(
    release: Release, observed: list[Observed], live: Release | None = None, *, is_restore: bool = False
) -> list[Change]:
    """Return what each service needs: first those that only stop, then the release's services in boot order.

    A restore keeps a service whose program was replaced on disk, since the one that runs is the one that was accepted.
    """
    ours = best_instances(release, observed, is_restore=is_restore)
    changes = [
        Change(seen.name, "stop", ["only its second instance"] if seen.name in ours else [])
        for seen in observed
        if ours.get(seen.name) is not seen
    ]
    for name in release.services:
        if name not in ours:
            changes.append(Change(name, "start"))
        else:
            reasons = _reasons(release, ours[name], live, is_restore)
            changes.append(Change(name, "restart" if reasons else "keep", reasons))
    kept = {change.service for change in changes if change.action == "keep"} & set(release.lanes)
    if not kept or kept == set(release.lanes):
        return changes
    pools = read_pools(release, observed)
    evicted = evictions(read_demands(release, pools), kept, *pools)
    return [
        Change(c.service, "restart", [IN_THE_WAY]) if c.action == "keep" and c.service in evicted else c
        for c in changes
    ]


def drift(service: Service, seen: Observed | None) -> list[str]:
    """Say how what runs differs from the service."""
    if seen is None:
        return ["it is not running"]
    if not seen.running:
        return ["it has exited" + ("" if seen.exit_code is None else f" with code {seen.exit_code}")]
    if seen.dead_worker:
        return [f"its node on {seen.dead_worker} is not running"]
    if seen.hash != service.hash:
        changes = ", ".join(service_differences(seen, RUNTIMES[seen.runtime].in_slot(service, seen.slot)))
        return [OTHER_RELEASE + (f", and to match this one it needs {changes}" if changes else "")]
    differences = []
    if seen.image != service.image:
        differences.append(f"its image is {seen.image}, and the release's is {service.image}")
    if not RUNTIMES[seen.runtime].has_argv(service, seen):
        differences.append("its argv is not the release's")
    differences += [f"its {key} is not the release's" for key, v in service.env.items() if seen.env.get(key) != v]
    if not differences and not seen.is_as_booted and service.name != GATEWAY:  # it has no place in the boot order
        differences.append("it has restarted since its boot, or the driver died in that boot")
    return differences


def changed_files(release: Release) -> list[str]:
    """Report the local models and large mounted files that have changed. A release keeps no copy of those."""
    changed = [path for path, was in release.file_fingerprints.items() if file_fingerprint(Path(path)) != was]
    return [f"{path} has changed since release {release.hash} was made" for path in changed]


def _reasons(release: Release, seen: Observed, live: Release | None, is_restore: bool) -> list[str]:
    """Say why an instance cannot be kept for the release. Return nothing if it can."""
    runtime = RUNTIMES[release.runtime]
    service, before = release.services[seen.name], live.services.get(seen.name) if live else None
    if reasons := _restart_reasons(service, seen, before):
        return reasons
    if not is_restore and (replaced := runtime.program_change(service, seen)):
        return [replaced]
    return [] if seen.healthy else ["it is not healthy"]


def _restart_reasons(service: Service, seen: Observed, before: Service | None) -> list[str]:
    """Say why what runs must restart. `before` is the live release's version of the service, if it has one."""
    if seen.running and seen.hash != service.hash:
        if before and before.hash == seen.hash:
            reasons = service_differences(before, service)
        else:
            reasons = service_differences(seen, RUNTIMES[seen.runtime].in_slot(service, seen.slot)) or [OTHER_RELEASE]
    else:
        reasons = drift(service, seen)
    changed = [name for name in service.secrets if seen.env.get(name, "") != secret(name)]
    return reasons + [f"{name} has changed" for name in changed if f"secret {name} changed" not in reasons]
