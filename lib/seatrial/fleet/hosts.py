"""Hosts against their target: what each needs, and doing it."""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from seatrial.changes import differences
from seatrial.errors import BadInput, CouldNotRun
from seatrial.files import read_json, write_json
from seatrial.fleet import wheel
from seatrial.fleet.audit import audit
from seatrial.fleet.bundle import Bundle
from seatrial.fleet.remote import Remote, Seen
from seatrial.fleet.targetfile import Host, TargetFile
from seatrial.shapefile import load_as_written, load_shape

Action = Literal["keep", "add", "change", "remove", "unknown"]
AT_ONCE = 64


@dataclass(frozen=True)
class Step:
    """What a plan says of one host or pod."""

    action: Action
    reasons: list[str]
    facts: dict[str, Any] = field(default_factory=dict)  # a saved plan holds only while these do
    drift: list[str] = field(default_factory=list)

    def line(self, name: str) -> str:
        reasons = [*self.reasons, *(f"drift: {each}" for each in self.drift)]
        return f"{self.action:<8}{name}: " + f"\n{'':<10}".join(reasons)


@dataclass(frozen=True)
class Member:
    remote: Remote
    bundle: Bundle | None  # none once it has left the target
    seen: Seen

    @property
    def step(self) -> Step:
        seen, live, bundle = self.seen, self.seen.live, self.bundle
        facts = {"address": self.remote.address, "release": live and live["release"], "seatrial": seen.build}
        facts |= {"shape": bundle and bundle.hash, "runtime": self.remote.host.runtime}
        if seen.unknown or (bundle is None and seen.has_state and not seen.build):
            return Step(
                "unknown", [seen.unknown or "it has left the target, and has no Seatrial to stop it with"], facts
            )
        serving = f"{live['shape']} ({live['release']})" if live else "nothing"
        if bundle is None:
            return Step("remove", [f"it has left the target, and serves {serving}"], facts)
        reasons = [f"install Seatrial {wheel.build()}"] * (seen.build != wheel.build())
        if live is None:
            action: Action = "change" if seen.has_state and not seen.build else "add"
            return Step(action, [f"roll out {bundle.source.name}", *reasons], facts, seen.drift)
        if not bundle.is_live(live) or self.remote.host.runtime not in (None, live["runtime"]):
            ours = load_as_written(bundle.source.path, bundle.source.arm or "").written()
            keys = differences(live["written"], ours) if live["written"] and live["shape"] == bundle.source.name else []
            reasons = [f"roll out {bundle.source.name} over {serving}", *keys, *reasons]
        action = "change" if reasons or seen.drift else "keep"
        return Step(action, reasons or [serving], facts, seen.drift)


def read_members(file: TargetFile) -> list[Member]:
    """The target's hosts, the canary first. Then those that it once had, unless they are one of these by a new name."""
    fleet, bundles = file.target.fleet, dict[tuple[str, str], Bundle]()
    for name, host in fleet.hosts.items():
        if (host.shape, host.arm) not in bundles:
            try:
                bundles[host.shape, host.arm] = Bundle.of(load_shape(host.shape, host.arm, file.path.parent))
            except BadInput as error:
                raise BadInput(f"{file.path}: fleet.hosts.{name}.shape: {error}") from None
    names = sorted(fleet.hosts, key=lambda name: name != fleet.canary)
    remotes = [Remote(name, fleet.hosts[name], fleet.timeout) for name in names]
    addresses = {remote.address for remote in remotes}
    former = [remote for address, remote in _remembered(file).items() if address not in addresses]
    with ThreadPoolExecutor(AT_ONCE) as pool:
        seen = list(pool.map(Remote.look, remotes + former))
    members = [Member(r, bundles[r.host.shape, r.host.arm], s) for r, s in zip(remotes, seen, strict=False)]
    boxes: dict[str, str] = {}
    for member in members:
        if (
            twin := boxes.setdefault(member.seen.box or member.remote.address, member.remote.name)
        ) != member.remote.name:
            raise BadInput(f"{file.path}: fleet.hosts.{member.remote.name}: it is the same box as {twin}. Keep one.")
    return members + [
        Member(r, None, s) for r, s in zip(former, seen[len(remotes) :], strict=True) if s.box not in boxes
    ]


def remember(file: TargetFile, remotes: Sequence[Remote], forget: Sequence[Remote] = ()) -> None:
    """The hosts that this target has served on, so that one which leaves it can be stopped."""
    known = _remembered(file) | {each.address: each for each in remotes}
    kept = (each for each in known.values() if each not in forget)
    hosts = [{"name": each.name, "host": each.host.model_dump(exclude_defaults=True)} for each in kept]
    write_json(file.folder / "hosts.json", {"version": 1, "hosts": hosts})


def start_rollout(remote: Remote, seen: Seen, bundle: Bundle | None, fleet: str | None, waiver: list[Any]) -> str:
    """The path of its record on the host. From here the host needs nothing more of us."""
    if remote.host.ssh and seen.build != wheel.build():
        audit(fleet, remote.name, "install", build=wheel.build(), before=seen.build)
        remote.install()
    before = seen.live and seen.live["release"]
    audit(fleet, remote.name, "rollout", shape=bundle and bundle.source.name, before=before, ssh=remote.host.ssh)
    request = {"bundle": bundle and bundle.packed(), "arm": remote.host.arm, "runtime": remote.host.runtime or ""}
    return str(remote.ask({"do": "start", **request, "waiver": waiver})["record"])


def finish_rollout(
    remote: Remote, on_host: str, fleet: str | None, *, shown: bool = False
) -> tuple[dict[str, Any], Path]:
    record, copy = remote.collect(on_host, shown=shown)
    audit(fleet, remote.name, "outcome", verdict=record["verdict"], release=record["release"], record=copy.name)
    if record["verdict"] is None:
        raise CouldNotRun("Its rollout died before it ended. The next one recovers the host.")
    return record, copy


def _remembered(file: TargetFile) -> dict[str, Remote]:
    path = file.folder / "hosts.json"
    stored = read_json(path, 64)["hosts"] if path.exists() else []
    remotes = (Remote(each["name"], Host.model_validate(each["host"]), file.target.fleet.timeout) for each in stored)
    return {remote.address: remote for remote in remotes}
