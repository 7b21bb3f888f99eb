"""What is asked of a lane's workers before anything stops: that they are free, linked, alike and large enough."""

from collections.abc import Iterator
from dataclasses import asdict

from seatrial.base import wheel
from seatrial.base.console import Elapsed, say
from seatrial.base.errors import CheckFailed, NotJudged, SeatrialError
from seatrial.base.ssh import ABSENT, read_answer
from seatrial.base.verdict import Check, Finding, passes_if
from seatrial.runtimes import RUNTIMES
from seatrial.runtimes.links import choose_link
from seatrial.runtimes.node_calls import CALL_TIMEOUT_S, ask_worker, head_id, on_each
from seatrial.runtimes.node_identity import identity_differences, node_identity
from seatrial.runtimes.nodes import part_for_worker
from seatrial.spec.release import Release
from seatrial.spec.workers import WorkerSpec, node_name

SLOW = "Warning: that is a slow link, and every token waits for it. Give the fast ports addresses in one subnet."
NODE_CHECKS = (
    *("driver", "toolkit", "gpus", "power_mode", "drop_caches", "disk", "model", "gpu", "image_files", "flags"),
    "budget",
)


class WorkerChecks:
    """The checks of one lane that need no download. Without `may_install`, nothing changes on any box."""

    def __init__(self, release: Release, name: str, *, may_install: bool) -> None:
        self._service, self._may_install, self._is_ready = release.services[name], may_install, False

    def free(self) -> Finding:
        workers = self._service.workers
        with Elapsed(f"asking {self._service.name}'s workers"):
            findings = on_each(self._look, workers)
        if problem := next(filter(None, findings), None):
            return problem
        self._is_ready = True
        return Finding("pass", f"{', '.join(worker.ssh for worker in workers)}: reachable and free")

    def link(self) -> Finding:
        if not self._is_ready:
            raise NotJudged("not every worker could be asked")
        try:
            link = choose_link(self._service.workers, self._service.link)
        except SeatrialError as error:
            return Finding("fail" if isinstance(error, CheckFailed) else "inconclusive", str(error))
        return Finding(
            "pass", f"{link}. {SLOW}" if link.is_slow else str(link), asdict(link) | {"is_slow": link.is_slow}
        )

    def _look(self, worker: WorkerSpec) -> Finding | None:
        try:
            code, lines = worker.box.request({"do": "look"}, CALL_TIMEOUT_S)
            told = {} if code == ABSENT else read_answer(code, lines)
            heads = {node["head"] for node in told.get("hosted", [])} - {head_id()}
            if told.get("busy") or heads:
                why = f"runs a node for {min(heads)}" if heads else f"is locked by {told['busy']}"
                return Finding("fail", f"{worker.ssh} {why}. Wait for that to end, or run `seatrial down` there")
            if told.get("build") != wheel.build():
                if not self._may_install:
                    raise NotJudged(f"{worker.ssh} does not have this Seatrial yet. A rollout installs it")
                say(f"Installing Seatrial {wheel.build()} on {worker.ssh}.")
                worker.box.install()
        except NotJudged:
            raise
        except SeatrialError as error:
            return Finding("inconclusive", f"{worker.ssh}: {error} `ssh {worker.ssh}` must log in without a prompt")
        return None


def node_check_names(release: Release) -> list[str]:
    nodes = [
        node_name(name, rank) for name in release.lanes for rank, _ in enumerate(release.services[name].workers, 1)
    ]
    return [f"{node}.{check}" for node in nodes for check in NODE_CHECKS]


def prepare_workers(release: Release, name: str) -> Iterator[Check]:
    """Have each worker fetch its part and check its own box, and compare what it would run with the head's."""
    service = release.services[name]
    others = [other for other in release.lanes if other != name and release.services[other].workers]
    part = part_for_worker(release, service) | {"other_lanes": others}
    with Elapsed(f"fetching on {name}'s workers"):
        own = node_identity(RUNTIMES[release.runtime], release, name)
        answers = on_each(lambda worker: ask_worker(worker, "node_prepare", None, **part), service.workers)
    for rank, (worker, told) in enumerate(zip(service.workers, answers, strict=True), 1):
        findings = {key: Finding(*found) for key, found in told["findings"].items()}
        differences = identity_differences(own, told["identity"])
        for key, theirs in told["identity"].items():
            findings[key] = Finding(passes_if(key not in differences), differences.get(key, theirs))
        for key, found in findings.items():
            yield Check(f"{node_name(name, rank)}.{key}", found.verdict, f"{worker.ssh}: {found.detail}")
