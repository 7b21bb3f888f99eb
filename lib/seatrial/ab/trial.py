"""What an A/B compares, on what work and by what rule: all that is fixed before anything is measured."""

from __future__ import annotations

import csv
import io
import math
from collections.abc import Iterable, Sequence
from dataclasses import asdict, astuple, dataclass, fields

from seatrial.ab.rule import Better, DecisionRule, Sample
from seatrial.base.errors import BadInput, suggest
from seatrial.base.files import content_hash
from seatrial.render.renderer import render_release
from seatrial.render.shapefile import ShapeFile, load_shape
from seatrial.spec.release import Release
from seatrial.spec.shape import AB, MAX_AB_HOURS, MAX_AB_ROUNDS

BETTER: dict[str, Better] = {
    "decode_tps": "higher",
    "ttft_s": "lower",
    "output_tps": "higher",
    "agentic_wall_s": "lower",
}
REPEATS = 3  # decodes on the warm prefix
LOAD_REQUESTS = 2  # for each user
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

    def __str__(self) -> str:
        agentic = f"; {self.sessions} agentic sessions" if self.sessions else ""
        return (
            f"Each round: a cold prompt of {self.depth} tokens, then {REPEATS} decodes of {self.gen_tokens} on it; "
            f"prompts of {self.prompt_tokens}, {self.concurrency} at a time{agentic}."
        )


@dataclass(frozen=True)
class ABTrial:
    source: ShapeFile  # with no arm applied
    lane: str
    sources: dict[str, ShapeFile]  # by arm, the incumbent first
    releases: dict[str, Release]
    rule: DecisionRule
    work: Workload
    max_hours: float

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
        return content_hash([hashes, asdict(self.rule), asdict(self.work)])

    def __str__(self) -> str:
        checks = ["its acceptance", "recall at the timed depth", "whole replies", "the shape's limits"]
        if self.settings.max_kl is not None:
            checks.append(f"a KL of at most {self.settings.max_kl:g} from {self.incumbent}")
        if self.settings.max_accuracy_loss is not None:
            checks.append(f"an accuracy shown to be within {self.settings.max_accuracy_loss:.0%} of {self.incumbent}'s")
        return f"{self.rule}\nAn arm's checks: {', '.join(checks)}.\n{self.work}"


def plan_trial(
    source: ShapeFile, arms: Sequence[str], runtime: str = "", depth: int = 0, rounds: int = 0, max_hours: float = 0
) -> ABTrial:
    """Fix an A/B's arms, work and rule. A lane's own name means no arm, and a zero means the shape's setting."""
    shape, settings = source.shape, source.shape.ab
    lanes = {name: name for name in shape.lanes} | {name: arm.lane for name, arm in shape.arms.items()}
    for arm in arms:
        if arm not in lanes:
            raise BadInput(f"{source.path}: arms: there is no arm {arm!r}. {suggest(arm, shape.arms or lanes)}")
    if len(arms) < 2 or len(set(arms)) < len(arms):
        raise BadInput(f"--arms needs the incumbent, then at least one other arm. {suggest('', shape.arms)}")
    lane = lanes[arms[0]]
    if any(lanes[arm] != lane for arm in arms) or not shape.lanes[lane].kind.is_chat:
        raise BadInput(f"{source.path}: arms: {', '.join(arms)} must all vary the same chat lane.")
    if not 0 <= rounds <= MAX_AB_ROUNDS or not 0 <= max_hours <= MAX_AB_HOURS or math.isnan(max_hours):
        raise BadInput(f"--rounds goes up to {MAX_AB_ROUNDS} and --max-hours to {MAX_AB_HOURS}. Neither is negative.")
    sources = {arm: load_shape(source.path, arm) if arm in shape.arms else source for arm in arms}
    varied = [variant.shape.lanes[lane] for variant in sources.values()]
    sessions = min(variant.accept.agentic_sessions if variant.accept.tool_calls else 0 for variant in varied)
    if "agentic_wall_s" in settings.deciding and not sessions:
        raise BadInput(f"{source.path}: ab.deciding: agentic_wall_s needs accept.tool_calls = true in each arm.")
    context = min(variant.context for variant in varied)
    return ABTrial(
        source=source,
        lane=lane,
        sources=sources,
        releases={arm: render_release(variant, runtime) for arm, variant in sources.items()},
        rule=DecisionRule(
            list(arms), list(dict.fromkeys(settings.deciding)), settings.min_gain, rounds or settings.rounds
        ),
        work=Workload.within(
            context, depth or settings.depth_tokens, settings.gen_tokens, settings.concurrency, sessions
        ),
        max_hours=max_hours or settings.max_hours,
    )


def samples_csv(samples: Iterable[Sample]) -> str:
    text, header = io.StringIO(), [column.name for column in fields(Sample)]
    csv.writer(text, lineterminator="\n").writerows([header, *map(astuple, samples)])
    return text.getvalue()
