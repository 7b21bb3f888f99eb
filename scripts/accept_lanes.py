"""Check the live release through its gateway, and leave evidence.

python scripts/accept_lanes.py
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from functools import partial

from seatrial import box_checks, command, lane_checks
from seatrial.api import Refused, ServedModel, Server
from seatrial.box import read_box
from seatrial.console import Elapsed
from seatrial.errors import BadInput, CouldNotRun
from seatrial.evidence import Evidence, Recorded
from seatrial.release import Release
from seatrial.runtimes import RUNTIMES
from seatrial.runtimes.observed import Observed
from seatrial.scripts.needle_probe import Work, probe_cell
from seatrial.shape import Lane, Shape
from seatrial.target import Target
from seatrial.verdict import Check, Finding

Probe = Callable[[], Finding]


def accept_lanes() -> Recorded:
    box = read_box()
    release = box.require_live()
    with Evidence("accept", release.name, release) as evidence, evidence.step("accept"):
        before = {seen.name: seen for seen in box.observed if seen.runtime == release.runtime}
        for check in release_results(release, before, evidence):
            evidence.add_check(check)
    return evidence.finish(f"Checked {release.title} at {release.url}.")


def release_results(release: Release, before: dict[str, Observed], evidence: Evidence) -> Iterator[Check]:
    """The lanes' checks, between proof that it is the release that runs and proof that it ran throughout."""
    for name, service in release.services.items():
        if seen := before.get(name):
            evidence.add_facts(name, hash=seen.hash, argv=seen.argv, image=seen.image, started_at=seen.started_at)
        yield box_checks.as_released(service, seen).named(f"{name}.release")
    yield from lane_results(Server(release.url), release.shape)
    after = RUNTIMES[release.runtime].observe()
    for name in release.services:
        yield box_checks.stayed_up(before.get(name), after.get(name)).named(f"{name}.stayed_up")


def lane_results(server: Server, shape: Shape, *, quick: bool = False) -> Iterator[Check]:
    """Each lane's quick checks come before any slow one, so that a caller can stop early."""
    try:
        served = {model.id: model for model in server.models()}
    except CouldNotRun as error:
        yield Check("models", "inconclusive", str(error))
        return
    ready = {}
    for name, lane in shape.lanes.items():
        model = served.get(name) or served.get(lane.model_id)
        yield lane_checks.health(model).named(f"{name}.health")
        if model and model.ready:
            ready[name] = model
    for probes in [_quick_probes] if quick else [_quick_probes, _slow_probes]:
        for name, model in ready.items():
            for check, probe in probes(server, model, shape.lanes[name]):
                yield _attempt(f"{name}.{check}", probe)


def _quick_probes(server: Server, model: ServedModel, lane: Lane) -> Iterator[tuple[str, Probe]]:
    yield "context", partial(lane_checks.context, model, lane.context)
    if lane.task == "embed":
        yield "embed", partial(lane_checks.embedding, server, model)
    elif lane.task == "rerank":
        yield "rerank", partial(lane_checks.reranking, server, model)
    elif not lane.accept.known_answers:
        yield "decode", partial(lane_checks.decode, server, model)
    else:
        for number, known in enumerate(lane.accept.known_answers, 1):
            yield f"known_answer.{number}", partial(lane_checks.known_answer, server, model, known)


def _slow_probes(server: Server, model: ServedModel, lane: Lane) -> Iterator[tuple[str, Probe]]:
    if lane.accept.tool_calls:
        yield "tool_call", partial(lane_checks.tool_call, server, model)
    target = Target(server, model)
    for tokens in lane.needle_tokens:
        yield f"needle.{tokens}", partial(_needle, target, Work(tokens, gen_tokens=lane.accept.reply_tokens))


def _needle(target: Target, work: Work) -> Finding:
    cell = probe_cell(target, work)
    if cell.verdict == "pass" and not cell.cold:  # the check is of a cold prefill, so that needs proof
        cell.verdict = "inconclusive"
    return cell.finding()


def _attempt(name: str, probe: Probe) -> Check:
    try:
        with Elapsed(name):
            return probe().named(name)
    except Refused as error:  # a refused key says nothing about the lane; any other error is its answer
        return Check(name, "inconclusive" if error.status in (401, 403) else "fail", str(error))
    except (CouldNotRun, BadInput) as error:
        return Check(name, "inconclusive", str(error))
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        return Check(name, "fail", f"the reply is not in the OpenAI form ({type(error).__name__}: {error})")


def main(argv: list[str] | None = None) -> int:
    return command.run(accept_lanes, command.parser(__doc__).parse_args(argv).json)


if __name__ == "__main__":
    sys.exit(main())
