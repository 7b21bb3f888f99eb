"""The box as it is now: its state, its live release, and what really runs."""

from dataclasses import dataclass, field, replace

from seatrial.base.errors import BadInput, suggest
from seatrial.box.lock import lock_holder
from seatrial.box.state import State, boot_id, load_state
from seatrial.box.watcher import watchers_secrets
from seatrial.client.access import read_routes
from seatrial.render.store import load_release
from seatrial.runtimes import is_in_cluster, observe_all
from seatrial.runtimes.observed import Observed
from seatrial.spec.board import RuntimeName
from seatrial.spec.release import ROUTES_FLAG, Release
from seatrial.spec.shape import GATEWAY


@dataclass(frozen=True)
class Box:
    state: State
    live: Release | None
    observed: list[Observed]
    no_place: dict[str, str] = field(default_factory=dict)  # by lane: why a cluster had no room for a second instance

    @property
    def instances(self) -> dict[str, Observed]:
        """Return, for each service of the live release, the instance that users reach, or else the likeliest."""
        services = self.live.services if self.live else {}
        ours = [seen for seen in self.observed if self.live and seen.runtime == self.live.runtime]
        ours = [seen for seen in ours if seen.name in services]
        ours.sort(key=lambda seen: (seen.is_routed, seen.hash == services[seen.name].hash))
        return {seen.name: seen for seen in ours}

    def require_live(self) -> Release:
        if self.live is None:
            raise BadInput("No release is live. `seatrial rollout` makes one.")
        return self.live

    def secrets_in_use(self) -> dict[str, str]:
        """Return the values that the live release's services were running with. One that was unset is empty."""
        services = self.live.services if self.live else {}
        ours = [seen for seen in self.observed if seen.name in services and seen.hash == services[seen.name].hash]
        ours.sort(key=lambda seen: seen.is_routed)  # a candidate may differ by its secrets alone
        running = [(name, seen.env.get(name, "")) for seen in ours for name in services[seen.name].secrets]
        unset = [*self.state.unset_secrets, *(name for name, value in running if not value and not self._needs(name))]
        held = watchers_secrets(self.live) if self.live and self.live.on_demand else {}
        return dict.fromkeys(unset, "") | held | {name: value for name, value in running if value}

    def secrets_to_undo(self) -> dict[str, str]:
        """Return, as empty, the secrets that a run which died may have added to the live release."""
        return dict.fromkeys(self.state.unset_secrets if self.state.run else (), "")

    def _needs(self, secret: str) -> bool:
        return any(service.secrets.get(secret) for service in self.require_live().services.values())


def read_box(*also: RuntimeName) -> Box:
    state = load_state()
    return Box(state, load_release(state.live) if state.live else None, observe(state, *also))


def observe(state: State, *also: RuntimeName) -> list[Observed]:
    """Return the instances that exist. `also` names more runtimes to ask, as after a plain `docker compose up`."""
    marked, instances = [], observe_all(state.runtimes, if_present=also)
    routes = None if any(map(has_own_routes, instances)) else read_routes()
    routed = {lane.instance for lane in routes.users.lanes.values() if not lane.provisional} if routes else None
    for seen in instances:
        is_routed = seen.slot == 0 if routed is None or seen.name == GATEWAY else seen.instance in routed
        booted = state.booted.get(seen.instance)
        is_same = booted is not None and not seen.pod and (booted.pid, booted.boot_id) == (seen.pid, boot_id())
        held_gib, held_by_gpu = (booted.held_gib, booted.held_by_gpu) if booted and is_same else (None, [])
        is_same |= is_in_cluster(seen.runtime)  # where restarting is Kubernetes' job
        marked.append(
            replace(seen, is_as_booted=is_same, held_gib=held_gib, held_by_gpu=held_by_gpu, is_routed=is_routed)
        )
    return marked


def has_own_routes(seen: Observed) -> bool:
    """Tell whether this is a gateway with its routes in its argv: an earlier Seatrial's, or one from a plain `up`."""
    return seen.name == GATEWAY and seen.running and ROUTES_FLAG not in seen.argv


def first_rollout_died() -> bool:
    """Tell whether a run died while no release was live. Undoing that means an empty box."""
    state = load_state()
    return state.run is not None and state.live is None


def rollback_target(wanted: str = "") -> Release:
    """Return the named release, else the one that was live before a run that died, else the one before the live one."""
    state = load_state()
    if wanted:
        matches = [digest for digest in {*state.accepted, *state.maybe_accepted} if digest.startswith(wanted)]
        if len(matches) != 1:
            raise BadInput(f"--release: {wanted!r} is not one accepted release. {suggest(wanted, state.accepted)}")
        return load_release(matches[0])
    if state.run and not ((holder := lock_holder()) and holder.is_watcher):
        if target := state.run.previous or state.live:  # the second, if it began on an empty box and died as it passed
            return load_release(target)
        raise BadInput("No release was live before the run that died. `seatrial down` undoes it.")
    if state.rollback_to:
        return load_release(state.rollback_to)
    if older := [digest for digest in state.accepted if digest != state.live]:
        return load_release(older[-1])
    raise BadInput("No earlier release has passed here. `seatrial rollout` serves a shape, and `down` stops all.")
