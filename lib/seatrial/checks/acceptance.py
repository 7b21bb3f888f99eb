"""Acceptance: which checks a release gets, in what order, and running them."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from copy import copy
from dataclasses import asdict, dataclass, replace
from functools import cached_property, partial
from pathlib import Path

from seatrial.base.cluster import attached
from seatrial.base.console import Elapsed
from seatrial.base.errors import BadInput, CouldNotRun, quoted
from seatrial.base.verdict import Check, Finding
from seatrial.box.sampler import Sampler
from seatrial.checks import box_checks, lane_checks, scales_checks, six_bit_checks
from seatrial.checks.adapter_checks import checks_of_adapters
from seatrial.client.api import BadReply, Refused, ServedModel, Server, Silent
from seatrial.evidence.writer import Evidence
from seatrial.gateway.endpoints import REPLICAS
from seatrial.models.questions import read_questions
from seatrial.probes.agent_sessions import run_sessions
from seatrial.probes.needle_cell import NeedleWork, probe_cell
from seatrial.probes.target import Target, awake
from seatrial.quality.answers import score_finding
from seatrial.quality.asking import ask_questions
from seatrial.quality.record import answered_rows
from seatrial.runtimes import find_instance
from seatrial.runtimes.observed import Observed
from seatrial.spec.release import Release
from seatrial.spec.replicas import lane_name, replica_name
from seatrial.spec.shape import BOOT_TIMEOUT_S, Accept, Shape
from seatrial.spec.task_kinds import TASK_KINDS

RECORDED_WRONG_ROWS = 20

CheckFunction = Callable[[], Finding]
CheckList = dict[str, CheckFunction]  # by name, in order. Listing them asks nothing of the server


@dataclass
class Subject:
    """A model to check, and what is expected of it."""

    server: Server
    names: list[str]  # the server may know it by any of these
    task: str
    context: int | None
    accept: Accept
    needle_tokens: list[int]
    repository: str | None = None  # the model that it should serve
    may_wake: bool = False  # a lane on demand, by a request. Not while this command holds its box
    questions: str = ""  # the path of a copy of `accept.questions`, to read in its place
    replica: str = ""  # the name of the one replica that `server` leads to

    @property
    def label(self) -> str:
        """What the names of its checks start with."""
        return self.replica or self.names[0]

    @cached_property
    def served(self) -> ServedModel | None:
        models = {model.id: model for model in self.server.models()}
        found = next((models[name] for name in self.names if name in models), None)
        if found and found.is_asleep:
            found = awake(self.server, found, BOOT_TIMEOUT_S) if self.may_wake else found
        return found and replace(found, ready=found.ready and not found.is_asleep)

    @cached_property
    def target(self) -> Target:
        if self.served is None or not self.served.ready:
            raise CouldNotRun("not run, since the lane is not ready")
        if self.repository and (root := self.served.repository) and root.casefold() != self.repository.casefold():
            raise BadReply(f"the lane serves {root}, and the shape asks for {self.repository}")
        return Target(self.server, self.served, silence_s=None)

    def ask(self, check: Callable[..., Finding], *more: object) -> CheckFunction:
        return lambda: check(self.server, self.target.model, *more)


def release_checks(release: Release, before: dict[str, Observed], sampler: Sampler) -> CheckList:
    """List all checks of a release: that it is what runs, each lane's own, and that the box stayed stable."""
    slow = slow_checks(_subjects_of_release(release))
    return first_checks(release, before) | slow | stability_checks(release, before, sampler)


def first_checks(release: Release, before: dict[str, Observed]) -> CheckList:
    """List the checks that come before the long ones. With `serve_after = "quick"`, users wait only for these."""
    scales: CheckList = {
        f"{name}.kv_scales": partial(scales_checks.scales_in_use, release, name, before.get(name))
        for name in release.overlays
    }
    scales |= {
        f"{name}.kv_cache": partial(six_bit_checks.cache_in_use, release, name, before.get(name))
        for name in release.plugins
    }
    return serving_checks(release, before) | scales | checks_of_adapters(release)


def check_names(release: Release) -> list[str]:
    return list(release_checks(release, {}, Sampler(release.board)))


def stability_checks(release: Release, before: dict[str, Observed], sampler: Sampler) -> CheckList:
    """List the checks that the box stayed stable since `before`. They send no request."""
    limits = release.shape.limits
    checks: CheckList = {f"{name}.stayed_up": partial(_stayed_up, release, name, before) for name in release.services}
    if release.file_fingerprints:
        checks["files"] = partial(box_checks.files_unchanged, release)
    if not release.cluster:  # there a kill shows as a restart, and this machine's count means nothing
        checks["oom"] = partial(box_checks.no_oom_kill, sampler)
    if limits.min_available_mib is not None:
        checks["limits.memory"] = partial(box_checks.memory_limit, sampler, limits.min_available_mib)
    if limits.max_temp_c is not None:
        checks["limits.temperature"] = partial(box_checks.temperature_limit, sampler, limits.max_temp_c)
    return checks


def serving_checks(release: Release, before: dict[str, Observed]) -> CheckList:
    """List the checks that verify, in seconds, that a release serves."""
    checks: CheckList = {
        f"{name}.release": partial(box_checks.as_released, service, before.get(name))
        for name, service in release.services.items()
    }
    return checks | quick_checks(_subjects_of_release(release))


def quick_checks(subjects: Iterable[Subject]) -> CheckList:
    checks: CheckList = {}
    for subject in subjects:
        own: CheckList = {"health": partial(_health, subject)}
        if subject.context:
            own["context"] = subject.ask(lane_checks.context, subject.context)
        if (kind := TASK_KINDS.get(subject.task)) is None:  # a newer gateway's
            own[subject.task] = partial(Finding, "inconclusive", "this Seatrial has no check for that task")
        elif kind.is_chat and subject.accept.known_answers:
            for number, known in enumerate(subject.accept.known_answers, 1):
                own[f"known_answer.{number}"] = subject.ask(lane_checks.known_answer, known)
        else:
            own[kind.check if kind.is_chat else subject.task] = subject.ask(getattr(lane_checks, kind.check))
        checks |= {f"{subject.label}.{name}": check_function for name, check_function in own.items()}
    return checks


def slow_checks(subjects: Iterable[Subject]) -> CheckList:
    checks: CheckList = {}
    for subject in subjects:
        lane, accept = subject.label, subject.accept
        if accept.questions:
            checks[f"{lane}.questions"] = partial(_questions, subject)
        if accept.tool_calls:
            checks[f"{lane}.tool_call"] = subject.ask(lane_checks.tool_call)
        if accept.tool_calls and accept.agentic_sessions:
            checks[f"{lane}.agentic"] = partial(_agentic, subject)
        for tokens in subject.needle_tokens:
            for name, stream in (("streamed", True), ("plain", False)):
                work = NeedleWork(tokens, stream=stream, gen_tokens=accept.reply_tokens)
                checks[f"{lane}.needle.{tokens}.{name}"] = partial(_needle, subject, work)
    return checks


def run_checks(checks: CheckList) -> Iterator[Check]:
    """Run the checks one at a time, so that a caller can stop at the first that does not pass."""
    for name, check_function in checks.items():
        try:
            with Elapsed(name):
                finding = check_function()
        except Refused as error:  # a refused key says nothing about the lane; any other error is its answer
            finding = Finding("inconclusive" if error.status in (401, 403) else "fail", str(error))
        except Silent as error:
            finding = Finding("fail", str(error))
        except (CouldNotRun, BadInput) as error:
            finding = Finding("inconclusive", str(error))
        yield finding.named(name)


def record_box(evidence: Evidence, services: dict[str, Observed], sampler: Sampler) -> None:
    for name, seen in services.items():
        program = seen.program_for_evidence
        evidence.add_facts(
            name, hash=seen.hash, argv=seen.argv, image=seen.image, started_at=seen.started_at, program=program
        )
        evidence.note(f"{name} runs on: {program}", quiet=True)
    if not attached():
        evidence.attach(sampler.samples, "samples")
        evidence.note(str(sampler.samples))


def subjects_of_shape(server: Server, shape: Shape) -> list[Subject]:
    return [
        Subject(
            Server(server.root, lane.answer_timeout_s, lane.accept.chat_options),
            [name, lane.model_id],
            lane.task,
            lane.context,
            lane.accept,
            lane.needle_tokens,
            None if lane.is_local else lane.model,
        )
        for name, lane in shape.lanes.items()
    ]


def _subjects_of_release(release: Release) -> Iterator[Subject]:
    """Yield each replica by itself, so that a sound one cannot answer for another."""
    for subject in subjects_of_shape(Server(release.url), release.shape):
        name, server = subject.names[0], subject.server
        server.root += release.path_to(name)
        names = [lane_name(name), *subject.names[1:]]
        yield replace(subject, names=names, replica=name, questions=release.questions.get(name, ""))


def each_replica(subjects: Iterable[Subject]) -> Iterator[Subject]:
    """Split the subjects that a gateway says have replicas."""
    for subject in subjects:
        count = 1
        with suppress(CouldNotRun):  # its checks say why
            count = max((model.replicas for model in subject.server.models() if model.id in subject.names), default=1)
        for number in range(1, count + 1):
            server = copy(subject.server)
            server.root += f"{REPLICAS}/{number}" if count > 1 else ""
            yield replace(subject, server=server, replica=replica_name(subject.names[0], number))


def subjects_as_served(server: Server, model: str) -> list[Subject]:
    """List a server's models to check. A gateway reports each lane's task, and any other server is assumed to chat."""
    listed = server.models()
    models = listed if not model and all(served.task for served in listed) else [server.chat_model(model)]
    needles = Accept().default_needles
    return [
        Subject(server, [served.id], served.task or "chat", None, Accept(), needles(served.task, served.context))
        for served in models
    ]


def _health(subject: Subject) -> Finding:
    return lane_checks.health(subject.served)


def _questions(subject: Subject) -> Finding:
    questions = read_questions(Path(subject.questions or subject.accept.questions))
    answers = ask_questions(subject.target, questions)
    finding = score_finding(answers, subject.accept.min_score)
    wrong = [asdict(row) for row in answered_rows(questions, answers) if not row.right][:RECORDED_WRONG_ROWS]
    detail = finding.detail
    if finding.verdict != "pass":
        place, reply, expect = (wrong[0][key] for key in ("place", "reply", "expect"))
        detail += f". The first wrong one is {place}: {quoted(reply, 80)}, expecting {quoted(expect, 80)}"
    return Finding(finding.verdict, detail, finding.figures | {"wrong": wrong})


def _agentic(subject: Subject) -> Finding:
    return run_sessions(subject.target, subject.accept.agentic_sessions).finding()


def _needle(subject: Subject, work: NeedleWork) -> Finding:
    cell = probe_cell(subject.target, work)
    if cell.verdict == "pass" and not cell.cold:  # the check is of a cold prefill, so that needs proof
        cell.verdict = "inconclusive"
    return cell.finding()


def _stayed_up(release: Release, name: str, before: dict[str, Observed]) -> Finding:
    seen = before.get(name)
    return box_checks.stayed_up(seen, seen and find_instance(release.runtime, name, seen.slot))
