"""Run a shape's checks on the live release, or on any server, and leave evidence.

    python scripts/accept_lanes.py
    python scripts/accept_lanes.py --url http://box:8000 --shape mine

With --url alone, each model that the server lists gets the default checks.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property, partial

from seatrial.base.console import Elapsed
from seatrial.base.errors import BadInput, CouldNotRun, suggest
from seatrial.base.signals import Signals
from seatrial.base.verdict import Check, Finding
from seatrial.base.waivers import read_waivers
from seatrial.box.live import read_box
from seatrial.box.sampler import Sampler
from seatrial.box.state import locked, operator
from seatrial.checks import box_checks, lane_checks, scales_checks
from seatrial.checks.adapter_checks import adapter_probes
from seatrial.cli import command
from seatrial.client.api import Refused, ServedModel, Server
from seatrial.evidence.writer import Evidence, Recorded
from seatrial.probes.target import Target
from seatrial.render.shapefile import load_shape
from seatrial.runtimes import RUNTIMES
from seatrial.runtimes.observed import Observed
from seatrial.scripts.agentic_probe import run_sessions
from seatrial.scripts.needle_probe import Work, probe_cell
from seatrial.spec.release import Release
from seatrial.spec.shape import Accept, Shape

Probe = Callable[[], Finding]
Probes = dict[str, Probe]  # by name, in order. Listing them asks nothing of the server


@dataclass
class Subject:
    """A model to check, and what is expected of it."""

    server: Server
    names: list[str]  # the server may know it by any of these
    task: str
    context: int | None
    accept: Accept
    needle_tokens: list[int]

    @cached_property
    def served(self) -> ServedModel | None:
        models = {model.id: model for model in self.server.models()}
        return next((models[name] for name in self.names if name in models), None)

    @cached_property
    def target(self) -> Target:
        if self.served is None or not self.served.ready:
            raise CouldNotRun("not run, since the lane is not ready")
        return Target(self.server, self.served)

    def ask(self, check: Callable[..., Finding], *more: object) -> Probe:
        return lambda: check(self.server, self.target.model, *more)


def accept_lanes(
    url: str = "", model: str = "", shape: str = "", waive: Sequence[str] = (), reason: str = "", approver: str = ""
) -> Recorded:
    def accept(probes: Probes, release: Release | None) -> Evidence:
        waivers = read_waivers(waive, reason, approver or operator(), list(probes))
        with (
            Signals(),
            Evidence("accept", release.name if release else "url", release, waivers) as evidence,
            evidence.step("accept"),
        ):
            for check in run_probes(probes):
                evidence.add_check(check)
        return evidence

    if url:
        server = Server(url)
        subjects = _of_shape(server, load_shape(shape).shape) if shape else _as_served(server, model)
        if shape and model:
            if model not in (names := [name for each in subjects for name in each.names]):
                raise BadInput(f"--model: {shape} has no lane {model!r}. {suggest(model, names)}")
            subjects = [each for each in subjects if model in each.names]
        evidence = accept(quick_probes(subjects) | slow_probes(subjects), None)
        return evidence.finish(f"Checked {server.root}. That validates no shape.")
    if shape or model:
        raise BadInput("--shape and --model go with --url. Without it, the live release is checked as a whole.")
    with locked("accept"):
        box = read_box()
        release = box.require_live()
        before = {seen.name: seen for seen in box.observed if seen.runtime == release.runtime}
        with Sampler(release.board) as sampler:
            evidence = accept(release_probes(release, before, sampler), release)
        record_box(evidence, before, sampler)
        return evidence.finish(f"Checked {release.title} at {release.url}.")


def release_probes(release: Release, before: dict[str, Observed], sampler: Sampler) -> Probes:
    """The lanes' checks, between proof that it is the release that runs and proof that it held up."""
    subjects = _of_shape(Server(release.url), release.shape)
    scales: Probes = {
        f"{name}.kv_scales": partial(scales_checks.scales_in_use, release, name, before.get(name))
        for name in release.overlays
    }
    quick = answering_probes(release, before) | scales | adapter_probes(release)
    return quick | slow_probes(subjects) | holding_probes(release, before, sampler)


def holding_probes(release: Release, before: dict[str, Observed], sampler: Sampler) -> Probes:
    """That the box held up since `before`. They send no request."""
    limits = release.shape.limits
    probes: Probes = {f"{name}.stayed_up": partial(_stayed_up, release, name, before) for name in release.services}
    if release.stamps:
        probes["files"] = partial(box_checks.files_unchanged, release)
    probes["oom"] = partial(box_checks.no_oom_kill, sampler)
    if limits.min_available_mib is not None:
        probes["limits.memory"] = partial(box_checks.memory_limit, sampler, limits.min_available_mib)
    if limits.max_temp_c is not None:
        probes["limits.temperature"] = partial(box_checks.temperature_limit, sampler, limits.max_temp_c)
    return probes


def answering_probes(release: Release, before: dict[str, Observed]) -> Probes:
    """Enough to prove that a release serves, in seconds."""
    probes: Probes = {
        f"{name}.release": partial(box_checks.as_released, service, before.get(name))
        for name, service in release.services.items()
    }
    return probes | quick_probes(_of_shape(Server(release.url), release.shape))


def quick_probes(subjects: Iterable[Subject]) -> Probes:
    probes: Probes = {}
    for subject in subjects:
        own: Probes = {"health": partial(_health, subject)}
        if subject.context:
            own["context"] = subject.ask(lane_checks.context, subject.context)
        if subject.task != "chat":
            own[subject.task] = subject.ask(lane_checks.embedding if subject.task == "embed" else lane_checks.reranking)
        elif not subject.accept.known_answers:
            own["decode"] = subject.ask(lane_checks.decode)
        else:
            for number, known in enumerate(subject.accept.known_answers, 1):
                own[f"known_answer.{number}"] = subject.ask(lane_checks.known_answer, known)
        probes |= {f"{subject.names[0]}.{name}": probe for name, probe in own.items()}
    return probes


def slow_probes(subjects: Iterable[Subject]) -> Probes:
    probes: Probes = {}
    for subject in subjects:
        lane, accept = subject.names[0], subject.accept
        if accept.tool_calls:
            probes[f"{lane}.tool_call"] = subject.ask(lane_checks.tool_call)
        if accept.tool_calls and accept.agentic_sessions:
            probes[f"{lane}.agentic"] = partial(_agentic, subject)
        for tokens in subject.needle_tokens:
            for name, stream in (("streamed", True), ("plain", False)):
                work = Work(tokens, stream=stream, gen_tokens=accept.reply_tokens)
                probes[f"{lane}.needle.{tokens}.{name}"] = partial(_needle, subject, work)
    return probes


def run_probes(probes: Probes) -> Iterator[Check]:
    """One at a time, so that a caller can stop at the first that does not pass."""
    for name, probe in probes.items():
        try:
            with Elapsed(name):
                finding = probe()
        except Refused as error:  # a refused key says nothing about the lane; any other error is its answer
            finding = Finding("inconclusive" if error.status in (401, 403) else "fail", str(error))
        except (CouldNotRun, BadInput) as error:
            finding = Finding("inconclusive", str(error))
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            finding = Finding("fail", f"the reply is not in the OpenAI form ({type(error).__name__}: {error})")
        yield finding.named(name)


def record_box(evidence: Evidence, services: dict[str, Observed], sampler: Sampler) -> None:
    for name, seen in services.items():
        evidence.add_facts(name, hash=seen.hash, argv=seen.argv, image=seen.image, started_at=seen.started_at)
    evidence.record["samples"] = asdict(sampler.samples)
    evidence.note(str(sampler.samples))


def _of_shape(server: Server, shape: Shape) -> list[Subject]:
    return [
        Subject(server, [name, lane.model_id], lane.task, lane.context, lane.accept, lane.needle_tokens)
        for name, lane in shape.lanes.items()
    ]


def _as_served(server: Server, model: str) -> list[Subject]:
    """A gateway tells each lane's task. Any other server is taken to chat."""
    listed = server.models()
    models = listed if not model and all(each.task for each in listed) else [server.chat_model(model)]
    return [
        Subject(
            server, [each.id], each.task or "chat", None, Accept(), Accept().default_needles(each.task, each.context)
        )
        for each in models
    ]


def _health(subject: Subject) -> Finding:
    return lane_checks.health(subject.served)


def _agentic(subject: Subject) -> Finding:
    return run_sessions(subject.target, subject.accept.agentic_sessions).finding()


def _needle(subject: Subject, work: Work) -> Finding:
    cell = probe_cell(subject.target, work)
    if cell.verdict == "pass" and not cell.cold:  # the check is of a cold prefill, so that needs proof
        cell.verdict = "inconclusive"
    return cell.finding()


def _stayed_up(release: Release, name: str, before: dict[str, Observed]) -> Finding:
    return box_checks.stayed_up(before.get(name), RUNTIMES[release.runtime].observe(name).get(name))


def main(argv: list[str] | None = None) -> int:
    args = command.parser(__doc__, "url", "model", "shape", "waive", "reason", "approver").parse_args(argv)
    flags = {name: value for name, value in vars(args).items() if name != "json"}
    return command.run(lambda: accept_lanes(**flags), args.json)


if __name__ == "__main__":
    sys.exit(main())
