"""Fetching all that a release needs, while the live one keeps serving."""

import shutil
from collections.abc import Iterable
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path

from seatrial.base import paths
from seatrial.base.errors import BadInput, Rejected, SeatrialError
from seatrial.base.files import replacing
from seatrial.base.memory_cap import capped_memory
from seatrial.base.verdict import Check, Finding
from seatrial.box import preflight
from seatrial.box.budget_demands import model_on_box
from seatrial.box.journal import Journal
from seatrial.box.live import Box
from seatrial.checks import adapter_checks, six_bit_checks
from seatrial.checks.readiness import Readiness
from seatrial.checks.worker_checks import prepare_workers
from seatrial.cli import command
from seatrial.engines import ENGINES
from seatrial.evidence.writer import Evidence
from seatrial.models.adapter_folder import CONFIG, GATE, WEIGHTS, AdapterFolder
from seatrial.models.checkpoint import Checkpoint
from seatrial.models.overlay import verify_overlay, write_overlay
from seatrial.models.scales import read_scales
from seatrial.render.store import store_release
from seatrial.rollout.plan import Plan, plan_release
from seatrial.rollout.request import RESTORABLE
from seatrial.runtimes import RUNTIMES
from seatrial.runtimes.common import write_plugin_files
from seatrial.runtimes.kubernetes_fetch import fetch_to_volume
from seatrial.runtimes.observed import Observed
from seatrial.spec.release import Release
from seatrial.spec.shape import GATEWAY


@dataclass
class Fetched(command.Result):
    programs: dict[str, str]  # by service: its image and id, or its executable
    models: dict[str, list[str]]  # by lane: each model, with the commit that was fetched

    def text(self) -> str:
        return "\n".join(
            f"{name}: {', '.join([program, *self.models.get(name, [])])}" for name, program in self.programs.items()
        )


def fetch_release(release: Release, observed: list[Observed]) -> Fetched:
    programs = RUNTIMES[release.runtime].prepare(release)
    if release.cluster:
        return Fetched(programs, fetch_to_volume(release))
    paths.hub().mkdir(parents=True, exist_ok=True)  # or Docker would create it, owned by root
    with capped_memory() if any(seen.running for seen in observed) else nullcontext():
        lanes = {name: release.shape.lanes[name] for name in release.lanes}  # in boot order
        models = {name: ENGINES[lane.engine].fetch_model(lane, release.models[name]) for name, lane in lanes.items()}
        for name in release.overlays:
            models[name].append(prepare_overlay(release, name))
        for name in release.plugins:
            if mistake := six_bit_checks.model_mistake(release, name):
                raise BadInput(f"{release.source}: {mistake}")
        write_plugin_files(release)
        for name in release.adapters:
            models[name].append(prepare_adapter(release, name))
    return Fetched(programs, models)


def prepare_overlay(release: Release, name: str) -> str:
    """Write the overlay, once the lane's model is fetched. A valid one is left alone: a lane may be running on it."""
    lane, overlay = release.shape.lanes[name], release.overlays[name]
    scales, folder = read_scales(Path(overlay.scales)), Path(overlay.folder)
    try:
        verify_overlay(folder, scales)
    except BadInput:
        try:
            model = model_on_box(lane, release.models[name]) or Path(lane.model)
            write_overlay(Checkpoint(lane.model_id, model), scales, folder)
        except BadInput as error:
            raise BadInput(f"{release.source}: lanes.{name}.kv_scales: {error}") from None
    return f"overlay {folder.name}"


def prepare_adapter(release: Release, name: str) -> str:
    """Copy and convert the adapter, once the lane's model is fetched. Later training cannot change the copy."""
    adapter, copy = release.adapters[name], Path(release.adapters[name].folder)
    source = _folder_with_adapter(Path(release.shape.lanes[name].adapter), adapter.hash)
    if source and source != copy:
        for file in (GATE,) if _folder_with_adapter(copy, adapter.hash) else (CONFIG, WEIGHTS, GATE):
            if (source / file).exists():
                with replacing(copy / file) as draft:
                    shutil.copyfile(source / file, draft)
    if not _folder_with_adapter(copy, adapter.hash):
        raise BadInput(f"{release.source}: lanes.{name}.adapter: it no longer holds adapter {adapter.hash}.")
    ENGINES[release.shape.lanes[name].engine].convert_adapter(copy, release.models[name])
    return f"adapter {adapter.hash}"


def _folder_with_adapter(folder: Path, wanted: str) -> Path | None:
    with suppress(BadInput):
        return folder if AdapterFolder.read(folder).hash == wanted else None
    return None


def preflight_and_fetch(
    release: Release, copied_files: dict[str, bytes], box: Box, plan: Plan, journal: Journal
) -> None:
    evidence = journal.evidence
    with evidence.step("preflight"):
        evidence.add_versions(RUNTIMES[release.runtime].versions(release))
        preflight.require_ports(release, box.observed)
        journal.keep_reserve()
        if not (box.live and box.live.hash == release.hash and not box.live.has_routes_file):
            store_release(release, copied_files)  # else the takeover does, once the new gateway has booted
        readiness = Readiness.of(release, plan.argv, is_rollback=evidence.run.kind == "rollback", may_install=True)
        _require_ready(readiness, evidence)
    with evidence.step("fetch"):
        if readiness.pending:  # the programs come first, so that what they show is known before the models' download
            RUNTIMES[release.runtime].prepare(release)
            _require_ready(readiness, evidence)
        fetched = fetch_release(release, box.observed)
        evidence.note(fetched.text())
        for name, program in fetched.programs.items():
            evidence.add_facts(name, program=program, models=fetched.models.get(name))
        for name in [name for name in plan.argv if release.services[name].workers]:
            _require_all(prepare_workers(release, name), evidence)
        is_serving = any(seen.healthy and seen.name != GATEWAY for seen in box.observed) and not journal.run.touched
        if box.live and is_serving and plan.stops_something and box.live.hash != release.hash:
            try:
                preflight.require_files(box.live, {})
                fetch_release(box.live, box.observed)
            except SeatrialError as error:
                detail = f"the live release could not be restored: {error}\nTo go on without that, waive {RESTORABLE}."
                evidence.require(Check(RESTORABLE, "fail", detail))


def _require_ready(readiness: Readiness, evidence: Evidence) -> None:
    """Record the checks that can run now. All are reported before any stops the run, so that one run shows each fix."""
    due = list(readiness.pending)
    checks = readiness.run()
    for name in due:
        if name in readiness.not_judged and name not in readiness.pending:
            evidence.add_not_judged(name, readiness.not_judged[name])
    _require_all(checks, evidence)


def _require_all(checks: Iterable[Check], evidence: Evidence) -> None:
    recorded = [evidence.add_check(check) for check in checks]
    if failed := [check.name for check in recorded if check.verdict != "pass" and not check.waived]:
        raise Rejected(", ".join(failed))


def prepare_trial(release: Release, copied_files: dict[str, bytes], box: Box, journal: Journal) -> Finding:
    """Fetch and budget a release that will be booted but not go live. Return whether it fits."""
    plan = plan_release(release, box)
    if plan.verdict == "fail" and not any(waiver.covers("budget") for waiver in journal.evidence.run.waivers):
        return plan.finding()
    preflight_and_fetch(release, copied_files, box, plan, journal)
    for check in map(journal.evidence.with_waivers, adapter_checks.refusals(release)):
        if not check.waived:
            raise BadInput(f"{release.title}: {check.name}: {check.detail}.")
    plan = plan_release(release, box)
    return plan.finding() if plan.starts_a_lane else Finding("pass", "it runs already")
