"""Checks of the box around the lanes: that what runs is the release, and that it stayed stable."""

from seatrial.base.verdict import Finding, passes_if
from seatrial.box.changes import changed_files, drift
from seatrial.box.sampler import Sampler, oom_kills
from seatrial.runtimes.observed import Observed
from seatrial.spec.release import Release, Service


def as_released(service: Service, seen: Observed | None) -> Finding:
    if differences := drift(service, seen):
        return Finding("fail", "; ".join(differences))
    return Finding("pass", f"what runs is {service.hash}", {"hash": service.hash})


def files_unchanged(release: Release) -> Finding:
    changed = changed_files(release)
    return Finding(passes_if(not changed), "; ".join(changed) or "its local models and files are as they were")


def stayed_up(before: Observed | None, after: Observed | None) -> Finding:
    if before is None or after is None or not after.running:
        return Finding("fail", "it is not running")
    if after.dead_worker:
        return Finding("fail", f"its node on {after.dead_worker} is not running")
    if (before.pid, before.pod, before.restarts) != (after.pid, after.pod, after.restarts):
        return Finding("fail", "it restarted during the checks", {"restarts": after.restarts})
    if not after.healthy:
        return Finding("fail", "it is no longer healthy")
    if unknown := next((node for node in after.workers if node.state == "unreachable"), None):
        return Finding("inconclusive", f"its node on {unknown}")
    return Finding("pass", "no restart, and still healthy", {"restarts": after.restarts})


def no_oom_kill(sampler: Sampler) -> Finding:
    before, after = sampler.oom_kills_before, oom_kills()
    if before is None or after is None:
        return Finding("inconclusive", "this kernel does not count OOM kills")
    return Finding(passes_if(after == before), f"{after - before} OOM kills during the run", {"kills": after - before})


def memory_limit(sampler: Sampler, least_mib: float) -> Finding:
    sampler.sample()
    lowest = sampler.samples.min_available_mib or 0
    detail = f"{lowest} MiB available at the lowest point, and the minimum is {least_mib:g}"
    return Finding(passes_if(lowest >= least_mib), detail, {"min_available_mib": lowest, "limit": least_mib})


def temperature_limit(sampler: Sampler, most_c: float) -> Finding:
    sampler.sample()
    highest = sampler.samples.max_temp_c
    if highest is None:
        return Finding("inconclusive", "no sensor gave a temperature. Remove limits.max_temp_c, or waive this")
    detail = f"{highest:g} C at the hottest, and the limit is {most_c:g}"
    return Finding(passes_if(highest <= most_c), detail, {"max_temp_c": highest, "limit": most_c})
