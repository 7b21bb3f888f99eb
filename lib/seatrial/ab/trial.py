"""What an A/B compares, on what work and by what rule: all that is fixed before anything is measured."""

from __future__ import annotations

import csv
import io
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, astuple, dataclass, fields, replace
from typing import Any

from seatrial.ab.rule import Better, DecisionRule, Sample
from seatrial.base import paths
from seatrial.base.cluster import require_box
from seatrial.base.errors import BadInput, suggest
from seatrial.base.files import content_hash
from seatrial.models.questions import Question, read_questions
from seatrial.probes.load_figures import LatencyTarget
from seatrial.probes.replay_file import ReplayFile, read_replay
from seatrial.quality.answers import least_questions
from seatrial.render.renderer import render_release
from seatrial.render.shapefile import ShapeFile, load_shape
from seatrial.runtimes import default_runtime, is_in_cluster
from seatrial.spec.experiments import AB, MAX_AB_HOURS, MAX_AB_ROUNDS
from seatrial.spec.release import Release

BETTER: dict[str, Better] = {
    "decode_tps": "higher",
    "ttft_s": "lower",
    "output_tps": "higher",
    "agentic_wall_s": "lower",
    "goodput_rps": "higher",
}
REPEATS = 3  # decodes on the warm prefix
LOAD_REQUESTS = 2  # for each user
LEAST_GOODPUT_REQUESTS = 16  # fewer would give too coarse a share
MAX_REPLAYED = 200  # of `traffic`, in each round
LOAD_PROMPT_TOKENS = 512
DEFAULT_DEPTH = 8000
LEAST_DEPTH = 200


@dataclass(frozen=True)
class Workload:
    depth: int
    prompt_tokens: int  # under load
    gen_tokens: int
    concurrency: int
    sessions: int  # agentic ones
    slo: LatencyTarget | None = None
    traffic: str | None = None  # the hash of the file that is replayed under load

    @classmethod
    def within(cls, context: int | None, depth: int | None, gen_tokens: int, users: int, sessions: int) -> Workload:
        room = (context or 2**31) - gen_tokens - 1
        depth = depth or max(min(DEFAULT_DEPTH, room // 2), LEAST_DEPTH)
        if not LEAST_DEPTH <= depth <= room:
            raise BadInput(
                f"A depth of {depth} with replies of {gen_tokens} does not suit a context of {context}. "
                f"Give a --depth from {LEAST_DEPTH} to {room}."
            )
        return cls(depth, min(LOAD_PROMPT_TOKENS, depth), gen_tokens, users, sessions)

    @property
    def load_requests(self) -> int:
        return max(self.concurrency * LOAD_REQUESTS, LEAST_GOODPUT_REQUESTS if self.slo else 0)

    def __str__(self) -> str:
        agentic = f"; {self.sessions} agentic sessions" if self.sessions else ""
        load = (
            "the shape's traffic" if self.traffic else f"prompts of {self.prompt_tokens}, {self.concurrency} at a time"
        )
        return (
            f"Each round: a cold prompt of {self.depth} tokens, then {REPEATS} decodes of {self.gen_tokens} on it; "
            f"{load}{f', within {self.slo}' if self.slo else ''}{agentic}."
        )


def identity_of(work: Mapping[str, Any] | None) -> dict[str, Any]:
    """Return a stored workload without what is unset, so that a key that a later version adds changes nothing."""
    return {key: value for key, value in (work or {}).items() if value is not None}


@dataclass(frozen=True)
class ABTrial:
    source: ShapeFile  # with no arm applied
    lane: str
    sources: dict[str, ShapeFile]  # by arm, the incumbent first
    releases: dict[str, Release]
    rule: DecisionRule
    work: Workload
    max_hours: float
    questions: Sequence[Question] = ()
    traffic: ReplayFile | None = None
    own_key: str = ""  # of a trial that is part of a larger run

    @property
    def incumbent(self) -> str:
        return self.rule.arms[0]

    @property
    def settings(self) -> AB:
        return self.source.shape.ab

    @property
    def key(self) -> str:
        """The hash of what is compared. Runs with the same key may share their samples."""
        hashes = [release.hash for release in self.releases.values()]
        asked = [(question.messages, question.expect, question.match, question.tools) for question in self.questions]
        return self.own_key or content_hash([hashes, asdict(self.rule), identity_of(asdict(self.work)), *asked])

    def __str__(self) -> str:
        checks = ["its acceptance", "recall at the timed depth", "whole replies", "the shape's limits"]
        if self.settings.max_kl is not None:
            checks.append(f"a KL of at most {self.settings.max_kl:g} from {self.incumbent}")
        if self.settings.max_accuracy_loss is not None:
            checks.append(f"an accuracy shown to be within {self.settings.max_accuracy_loss:.0%} of {self.incumbent}'s")
        loss = self.settings.max_quality_loss
        if self.questions:
            bound = (
                f"shown to be within {100 * loss:g} points of" if loss else "not shown worse than, nor 5 points under,"
            )
            checks.append(f"a score on {len(self.questions)} questions that is {bound} {self.incumbent}'s")
        lines = [str(self.rule), f"An arm's checks: {', '.join(checks)}.", str(self.work)]
        if loss and len(self.questions) < (least := least_questions(loss)):
            lines.append(f"Warning: it takes {least} questions to show that, even of an arm that answers alike.")
        if traffic := self.traffic:
            pace = (
                f"over {traffic.arrivals_s[-1]:.0f} s" if traffic.arrivals_s else f"{self.work.concurrency} at a time"
            )
            lines.append(f"The traffic is the first {len(traffic.requests)} requests of {traffic.name}, {pace}.")
        return "\n".join(lines)


def plan_trial(
    source: ShapeFile, arms: Sequence[str], runtime: str = "", depth: int = 0, rounds: int = 0, max_hours: float = 0
) -> ABTrial:
    """Fix an A/B's arms, work and rule. A lane's own name means no arm, and a zero means the shape's setting."""
    shape = source.shape
    lanes = {name: name for name in shape.lanes} | {name: arm.lane for name, arm in shape.arms.items()}
    for arm in arms:
        if arm not in lanes:
            raise BadInput(f"{source.path}: arms: there is no arm {arm!r}. {suggest(arm, shape.arms or lanes)}")
    if len(arms) < 2 or len(set(arms)) < len(arms):
        raise BadInput(f"--arms needs the incumbent, then at least one other arm. {suggest('', shape.arms)}")
    lane = lanes[arms[0]]
    if any(lanes[arm] != lane for arm in arms) or not shape.lanes[lane].kind.is_chat:
        raise BadInput(f"{source.path}: arms: {', '.join(arms)} must all vary the same chat lane.")
    sources = {arm: load_shape(source.path, arm) if arm in shape.arms else source for arm in arms}
    return trial_of(source, lane, sources, runtime, depth, rounds, max_hours)


def trial_of(
    source: ShapeFile,
    lane: str,
    sources: dict[str, ShapeFile],
    runtime: str = "",
    depth: int = 0,
    rounds: int = 0,
    max_hours: float = 0,
) -> ABTrial:
    """Fix the work and the rule for these variations of a lane, the incumbent first."""
    settings = source.shape.ab
    if is_in_cluster(runtime or default_runtime(source.shape, source.board)):
        raise BadInput(
            f"{source.path}: `ab` and `tune` are not supported on Kubernetes, where a tunnel spoils timings."
        )
    require_box("An A/B")
    if not 0 <= rounds <= MAX_AB_ROUNDS or not 0 <= max_hours <= MAX_AB_HOURS or math.isnan(max_hours):
        raise BadInput(f"--rounds goes up to {MAX_AB_ROUNDS} and --max-hours to {MAX_AB_HOURS}. Neither is negative.")
    varied = [variant.shape.lanes[lane] for variant in sources.values()]
    sessions = min(variant.accept.agentic_sessions if variant.accept.tool_calls else 0 for variant in varied)
    if "agentic_wall_s" in settings.deciding and not sessions:
        raise BadInput(f"{source.path}: ab.deciding: agentic_wall_s needs accept.tool_calls = true in each arm.")
    context = min(variant.context for variant in varied)
    questions, traffic = (source.path.parent / paths.expand(file) for file in (settings.questions, settings.traffic))
    replayed = read_replay(traffic, MAX_REPLAYED) if settings.traffic else None
    work = Workload.within(context, depth or settings.depth_tokens, settings.gen_tokens, settings.concurrency, sessions)
    slo = LatencyTarget(**settings.slo.model_dump())
    return ABTrial(
        source=source,
        lane=lane,
        sources=sources,
        releases={arm: render_release(variant, runtime) for arm, variant in sources.items()},
        rule=DecisionRule(
            list(sources), list(dict.fromkeys(settings.deciding)), settings.min_gain, rounds or settings.rounds
        ),
        work=replace(work, slo=None if slo == LatencyTarget() else slo, traffic=replayed.hash if replayed else None),
        max_hours=max_hours or settings.max_hours,
        questions=read_questions(questions) if settings.questions else (),
        traffic=replayed,
    )


def samples_csv(samples: Iterable[Sample]) -> str:
    text, header = io.StringIO(), [column.name for column in fields(Sample)]
    csv.writer(text, lineterminator="\n").writerows([header, *map(astuple, samples)])
    return text.getvalue()
