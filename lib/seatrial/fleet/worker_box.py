"""A worker box's answers to its head. Each request brings all that it needs, so a box may be wiped between two."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from seatrial.base.errors import CouldNotRun
from seatrial.base.secrets import pinned
from seatrial.base.verdict import Finding
from seatrial.box import preflight
from seatrial.box.budget_inputs import memory_by_pool, rise_since
from seatrial.box.budget_plan import BudgetPlan, plan_budget
from seatrial.box.hosted_nodes import (
    HostedNode,
    cancel_boot,
    cancelled_boots,
    changing_nodes,
    hosted_nodes,
    nodes_home,
    save_hosted_nodes,
    stop_hosted,
)
from seatrial.box.live import read_box
from seatrial.box.lock import locked
from seatrial.box.page_cache import drop_caches
from seatrial.box.state import boot_id
from seatrial.checks.readiness import Readiness
from seatrial.render.store import record_release
from seatrial.rollout.fetch import fetch_release
from seatrial.runtimes import RUNTIMES, find_instance
from seatrial.runtimes.links import connect_to_head, describe_network
from seatrial.runtimes.node_calls import process_mark
from seatrial.runtimes.node_identity import identity_differences, node_identity
from seatrial.runtimes.portable import unpack_release
from seatrial.spec.board import RuntimeName
from seatrial.spec.release import Release


def prepare_node(head: str, packed: dict[str, Any], secrets: dict[str, str], other_lanes: list[str]) -> dict[str, Any]:
    """Check the box as a rollout does, fetch the lane, and say what its node would run. Nothing stops."""
    own, leaving = read_box(), [node for node in hosted_nodes() if node.lane not in other_lanes]
    with nodes_home(), pinned(secrets):
        release = unpack_release(packed)
        name, runtime = release.lanes[0], RUNTIMES[release.runtime]
        preflight.require_board(release)
        preflight.require_files(release, {})
        runtime.versions(release)
        readiness = Readiness.of(release, [name])
        checks, identity = readiness.run(), {}
        if all(check.verdict == "pass" for check in checks if check.name == "disk"):
            fetch_release(release, [*own.observed, *runtime.instances()])
            checks += readiness.run()
            identity = node_identity(runtime, release, name)
        fits = (budget := _budget(release, leaving)).finding()
        if own.live and fits.verdict == "pass" and not budget.is_sure_to_fit:
            fits = Finding("fail", f"it serves {own.live.title}, and may have no room beside it. {fits.detail}")
        checks.append(fits.named("budget"))
    findings = {check.name.removeprefix(f"{name}."): (check.verdict, check.detail) for check in checks}
    return {"findings": findings, "identity": identity}


def start_node(
    head: str, boot: str, packed: dict[str, Any], secrets: dict[str, str], identity: dict[str, str]
) -> dict[str, Any]:
    with changing_nodes(), locked(f"a node for {head}"):
        if boot in cancelled_boots():
            raise CouldNotRun("Its head has called this start off.")
        if other := next((node for node in hosted_nodes() if node.head != head), None):
            raise CouldNotRun(f"It runs {other}.")
        with nodes_home(), pinned(secrets):
            release = unpack_release(packed)
            name, runtime = release.lanes[0], RUNTIMES[release.runtime]
            for difference in identity_differences(identity, node_identity(runtime, release, name)).values():
                raise CouldNotRun(f"{difference}.")
        for earlier in [node for node in hosted_nodes() if node.lane == name]:
            stop_hosted(earlier)
        if release.board.unified_memory:
            drop_caches()
        holds_gib = lane.holds_gib if (lane := plan_budget(release, []).lanes.get(name)) else None
        memory = memory_by_pool(release.board)
        node = HostedNode(
            head=head, lane=name, boot=boot, runtime=release.runtime, holds_gib=holds_gib, memory_before=memory
        )
        save_hosted_nodes([*hosted_nodes(), node])
        with nodes_home(), pinned(secrets):
            record_release(release)
            runtime.start(release, release.services[name])
            seen = find_instance(release.runtime, name, 0)
    with suppress(OSError):
        if seen and seen.running:
            return {"pid": seen.pid, "mark": process_mark(Path(f"/proc/{seen.pid}/stat").read_text(), boot_id())}
    return {"pid": None, "mark": None}


def stop_node(lane: str, boot: str) -> dict[str, Any]:
    with changing_nodes():
        cancel_boot(boot)
        for node in [node for node in hosted_nodes() if node.boot == boot]:
            stop_hosted(node)
    return {"stopped": lane}


def node_logs(lane: str, runtime: RuntimeName, lines: int) -> dict[str, Any]:
    with nodes_home():
        return {"log": RUNTIMES[runtime].logs(lane, lines), "follow": RUNTIMES[runtime].follow_command(lane, lines)}


def _budget(release: Release, leaving: list[HostedNode]) -> BudgetPlan:
    """The nodes that stop first give their memory back. On a GPU, that is the rise since each started."""
    observed = []
    for node in leaving:
        held_gib, held_by_gpu = rise_since(node.memory_before, release.board)
        held_gib = held_gib and min(held_gib, node.holds_gib or held_gib)
        instances = RUNTIMES[node.runtime].instances(node.lane)
        observed += [replace(seen, held_gib=held_gib, held_by_gpu=held_by_gpu) for seen in instances]
    return plan_budget(release, observed)


NODE_JOBS: dict[str, Callable[..., dict[str, Any]]] = {
    "node_network": describe_network,
    "node_connect": connect_to_head,
    "node_prepare": prepare_node,
    "node_start": start_node,
    "node_stop": stop_node,
    "node_logs": node_logs,
}
