"""Hosts against their target: what each needs, and doing it."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from seatrial.base import wheel
from seatrial.base.errors import BadInput, CouldNotRun, suggest
from seatrial.base.files import content_hash
from seatrial.box.differences import differences
from seatrial.fleet.audit import audit
from seatrial.fleet.bundle import Bundle
from seatrial.fleet.change import Action, PlannedChange
from seatrial.fleet.ledger_files import read_ledger, write_ledger
from seatrial.fleet.remote import HostStatus, Remote
from seatrial.fleet.targetfile import Host, TargetFile
from seatrial.render.placement import cluster_of
from seatrial.render.shapefile import load_shape
from seatrial.render.validation import load_as_written

AT_ONCE = 64  # hosts that are asked for their status


@dataclass(frozen=True)
class Member:
    remote: Remote
    bundle: Bundle | None  # none once it has left the target
    seen: HostStatus
    deployed_hashes: Sequence[str] = ()  # of one that has left: the bundles and releases that this target served on it

    @property
    def serves_ours(self) -> bool:
        """Whether the host serves nothing but what this target rolled out on it."""
        live = self.seen.live
        return live is None or bool({live["release"], *Path(live["source"]).parts} & set(self.deployed_hashes))

    @property
    def step(self) -> PlannedChange:
        seen, live, bundle = self.seen, self.seen.live, self.bundle
        facts = {"settings": content_hash(self.remote.host.model_dump()), "release": live and live["release"]}
        facts |= {"shape": bundle and bundle.hash, "seatrial": seen.build}
        if seen.unknown or (bundle is None and seen.has_state and not seen.build):
            remedy = [f"if it is gone for good, apply with --forget {self.remote.name}"] if bundle is None else []
            return PlannedChange("unknown", [seen.unknown or "it has no Seatrial to stop it with", *remedy], facts)
        serving = f"{live['shape']} ({live['release']})" if live else "nothing"
        serving += f", with {', '.join(live['waived'])} waived" if live and live.get("waived") else ""
        if bundle is None:
            fate = "" if self.serves_ours else ". That is not this target's, so it is left running"
            return PlannedChange("remove", [f"it has left the target, and serves {serving}{fate}"], facts)
        reasons = [f"install Seatrial {wheel.build()}"] if seen.build != wheel.build() else []
        if live is None:
            action: Action = "change" if seen.has_state and not seen.build else "add"
            return PlannedChange(action, [f"roll out {bundle.source.name}", *reasons], facts, seen.drift)
        if not bundle.is_live(live) or self.remote.host.runtime not in (None, live["runtime"]):
            ours = load_as_written(bundle.source.path, bundle.source.arm or "").written()
            keys = differences(live["written"], ours) if live["written"] and live["shape"] == bundle.source.name else []
            reasons = [f"roll out {bundle.source.name} over {serving}", *keys, *reasons]
        elif bundle.has_newer_experiments(live):
            reasons.append("send the files that its arms, [ab] and [tune] name")
        action = "change" if reasons or seen.drift else "keep"
        return PlannedChange(action, reasons or [serving], facts, seen.drift)


class KnownHost(BaseModel):
    model_config = ConfigDict(populate_by_name=True, serialize_by_alias=True)

    name: str
    host: Host
    box: str | None
    deployed_hashes: list[str] = Field(alias="marks")

    def remote(self, file: TargetFile) -> Remote:
        return Remote(self.name, self.host, file.target.fleet.timeout)


class KnownHosts(BaseModel):
    model_config = ConfigDict(serialize_by_alias=True)

    version: Literal[1] = 1
    hosts: list[KnownHost] = Field(default_factory=list)


def read_members(file: TargetFile) -> list[Member]:
    """Ask the target's hosts for their status, the canary first, and then the hosts that have left the target."""
    fleet, bundles = file.target.fleet, dict[tuple[str, str], Bundle]()
    for name, host in fleet.hosts.items():
        try:
            if (host.shape, host.arm) not in bundles:
                bundles[host.shape, host.arm] = Bundle.of(load_shape(host.shape, host.arm, file.path.parent))
            cluster_of(bundles[host.shape, host.arm].source, host.runtime)  # it refuses what the host would
        except BadInput as error:
            raise BadInput(f"{file.path}: fleet.hosts.{name}.shape: {error}") from None
    names = sorted(fleet.hosts, key=lambda name: name != fleet.canary)
    remotes = [Remote(name, fleet.hosts[name], fleet.timeout) for name in names]
    addresses = {remote.address for remote in remotes}
    former = [host for host in _known_hosts(file) if host.remote(file).address not in addresses]
    with ThreadPoolExecutor(AT_ONCE) as pool:
        seen = iter(list(pool.map(Remote.look, remotes + [host.remote(file) for host in former])))
    members = [Member(remote, bundles[remote.host.shape, remote.host.arm], next(seen)) for remote in remotes]
    boxes: dict[str | None, str] = {}
    for member in members:
        name = member.remote.name
        if (twin := boxes.setdefault(member.seen.box or member.remote.address, name)) != name:
            raise BadInput(f"{file.path}: fleet.hosts.{name}: it is the same box as {twin}. Keep one.")
    left = [(Member(host.remote(file), None, next(seen), host.deployed_hashes), host.box) for host in former]
    return members + [member for member, box in left if (member.seen.box or box) not in boxes]


def remember(file: TargetFile, members: Sequence[Member]) -> None:
    """Store the hosts that this target serves on, so that one which leaves it can be stopped."""
    known = _known_hosts(file)
    for member in members:
        remote, bundle, live = member.remote, member.bundle, member.seen.live
        if bundle:
            same = [
                host for host in known if host.box == member.seen.box or host.remote(file).address == remote.address
            ]
            deployed_hashes = {bundle.hash, *(digest for host in same for digest in host.deployed_hashes)}
            deployed_hashes |= {live["release"]} if live and bundle.is_live(live) else set()
            known = [host for host in known if host not in same]
            known.append(
                KnownHost(
                    name=remote.name, host=remote.host, box=member.seen.box, deployed_hashes=sorted(deployed_hashes)
                )
            )
    _store(file, known)


def forget(file: TargetFile, names: Sequence[str]) -> None:
    """Remove hosts that have left the target from the stored list."""
    kept = {Remote(name, host).address for name, host in file.target.fleet.hosts.items()}
    remembered = _known_hosts(file)
    left = [host for host in remembered if host.remote(file).address not in kept]
    if wrong := set(names) - (known := {host.name for host in left}):
        raise BadInput(f"--forget: {min(wrong)!r} is not a host that has left the target. {suggest(min(wrong), known)}")
    _store(file, [host for host in remembered if not (host in left and host.name in names)])


def start_rollout(remote: Remote, seen: HostStatus, bundle: Bundle | None, fleet: str | None, waiver: list[Any]) -> str:
    """Start a rollout on the host, and return the path of its record there. The host then goes on alone."""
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
    """Wait for a host's rollout to end. Return its record, and the path of the record's copy here."""
    record, copy = remote.collect(on_host, shown=shown)
    audit(fleet, remote.name, "outcome", verdict=record["verdict"], release=record["release"], record=copy.name)
    if record["verdict"] is None:
        raise CouldNotRun("Its rollout died before it ended. The next one recovers the host.")
    return record, copy


def _known_hosts(file: TargetFile) -> list[KnownHost]:
    return read_ledger(KnownHosts, file.folder / "hosts.json", "Hosts that have left the target may still serve.").hosts


def _store(file: TargetFile, hosts: list[KnownHost]) -> None:
    write_ledger(KnownHosts(hosts=hosts), file.folder / "hosts.json")
