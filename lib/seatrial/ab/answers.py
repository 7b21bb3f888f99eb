"""How an arm's answers differ from the incumbent's: on the user's questions, and in next-token probabilities."""

import random
import time
from collections.abc import Mapping, Sequence

from seatrial.ab.progress import ArmProgress
from seatrial.ab.trial import ABTrial
from seatrial.base.console import Elapsed
from seatrial.base.verdict import Finding, passes_if
from seatrial.client import logprobs
from seatrial.client.api import Server
from seatrial.models.questions import text_in
from seatrial.quality.answers import DEFAULT_MARGIN, PairedResult, compare, score_finding
from seatrial.quality.record import QualityComparison, answered_rows

KL_SHARE = 0.1  # of a run, for a comparison that decides nothing
KL_PROMPTS, KL_PROMPT_CHARS = 84, 1000
CHARS_PER_TOKEN = 3


def questions_finding(trial: ABTrial, arms: Mapping[str, ArmProgress], arm: str) -> Finding:
    """Judge an arm's answers. Without `max_quality_loss`, it need not be shown equal, but must not look worse."""
    own = score_finding(arms[arm].answers)
    if own.verdict != "pass" or (paired := paired_answers(trial, arms, arm)) is None:
        return own
    detail = f"{own.detail}. Against {trial.incumbent}, {paired}"
    if trial.settings.max_quality_loss is None and (paired.is_shown_worse or paired.difference.mean > -paired.margin):
        return Finding(passes_if(not paired.is_shown_worse), detail, own.figures)
    return Finding(paired.verdict, f"{detail}. {paired.sentence.rstrip('.')}", own.figures)


def paired_answers(trial: ABTrial, arms: Mapping[str, ArmProgress], arm: str) -> PairedResult | None:
    ours, theirs = arms[arm].answers, arms[trial.incumbent].answers
    if arm == trial.incumbent or not (ours and theirs):
        return None
    return compare(ours, theirs, (arm, trial.incumbent), trial.settings.max_quality_loss or DEFAULT_MARGIN)


def comparisons(trial: ABTrial, arms: Mapping[str, ArmProgress]) -> list[QualityComparison]:
    return [
        QualityComparison.of(
            (arm, trial.incumbent), paired, answered_rows(trial.questions, found.answers, arms[trial.incumbent].answers)
        )
        for arm, found in arms.items()
        if (paired := paired_answers(trial, arms, arm))
    ]


def how_answers_differ(trial: ABTrial, arms: Mapping[str, ArmProgress]) -> dict[str, str]:
    """Say it for each challenger, by the best measure that there is."""
    found = {}
    for arm in trial.rule.arms[1:]:
        if paired := paired_answers(trial, arms, arm):
            found[arm] = str(paired)
        elif divergence := arms[arm].divergence:
            differing = round((1 - divergence.top1) * divergence.prompts)
            found[arm] = f"its likeliest next token differs on {differing} of {divergence.prompts} prompts"
            found[arm] += " (set ab.questions to learn whether that is worse)" if differing else ""
    return found


def kl_prompts(trial: ABTrial) -> list[str]:
    """Return starts of the user's own prompts, or else of the sample text.

    A whole chat would not do: its reply's first token is always the same for a model that thinks.
    """
    requests = trial.traffic.requests if trial.traffic else []
    texts = [question.whole_text for question in trial.questions]
    texts += [text_in(request["messages"]) for request in requests if isinstance(request, dict)]
    rng = random.Random(0)
    chosen = rng.sample(texts, min(len(texts), KL_PROMPTS))
    starts = (text[: int(len(text) * rng.uniform(0.5, 1))] for text in chosen * len(logprobs.CUTS))
    cut = (start[-KL_PROMPT_CHARS:].rsplit(" ", 1)[0].rstrip() for start in starts)
    return list(dict.fromkeys(filter(None, cut)))[:KL_PROMPTS] or logprobs.prompts()


def read_more_tops(
    server: Server, lane: str, prompts: Sequence[str], tops: list[logprobs.Top], allowed_s: float, token_s: float = 0
) -> None:
    """Add to `tops` for as long as the next prompt is likely to fit the time. `token_s` is the pace of a prefill."""
    began, slowest_s = time.monotonic(), 0.0
    with Elapsed("next-token probabilities") as progress:
        for prompt in prompts[len(tops) :]:
            asked_at = time.monotonic()
            if asked_at - began + max(slowest_s, token_s * len(prompt) / CHARS_PER_TOKEN) >= allowed_s:
                return
            progress.label = f"next-token probabilities, {len(tops)} of {len(prompts)} done"
            tops += logprobs.read_tops(server, lane, [prompt])
            slowest_s = max(slowest_s, time.monotonic() - asked_at)
