"""tool-eval-bench's database as a summary, accuracy.json that keeps the summaries, and the paired test of two."""

import json
import math
import sqlite3
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from statistics import fmean
from typing import Any, Literal

from pydantic import BaseModel, Field, ValidationError

from seatrial.base.errors import BadInput
from seatrial.base.files import MIB, locked_folder, read_text, write_whole
from seatrial.base.stats import t_half_width
from seatrial.base.verdict import Finding, Verdict

MAX_DATABASE_MIB = 4096
MAX_MIB = 64
TOOL_SUITE = "tool_eval"
FULL_POINTS = 2
MAX_EXCLUDED = 0.1  # of the scenarios. Past it, a score says more about the server than about the model
CONFIDENCE = 0.95  # one-sided


class Suite(BaseModel):
    suite: str
    board: str | None = None
    model: str
    config: str | None = None
    config_hash: str | None = None
    date: str
    trials: int
    score: float | None  # all scores are out of 100, and means over the trials
    categories: dict[str, float] = Field(default_factory=dict)
    scenarios: dict[str, float] = Field(default_factory=dict)  # over the trials in which each was scored
    excluded: dict[str, list[str]] = Field(default_factory=dict)  # the fault of each trial in which it was not
    errors: int = 0  # of a suite without scenarios

    @property
    def key(self) -> tuple[str, str, str, str]:
        return self.suite, self.board or "", self.model, self.config or self.config_hash or ""

    def finding(self) -> Finding:
        lost = len(self.excluded.keys() - self.scenarios.keys())
        detail = "no score" if self.score is None else f"{self.score:g} of 100"
        detail += f", over {self.trials} trial{'s' if self.trials > 1 else ''}"
        detail += f"; infrastructure faults in {', '.join(self.excluded)}" if self.excluded else ""
        detail += f"; {self.errors} requests failed" if self.errors else ""
        is_sound = self.score is not None and not self.errors and lost <= MAX_EXCLUDED * (lost + len(self.scenarios))
        return Finding("pass" if is_sound else "inconclusive", detail, {"score": self.score})


class Stored(BaseModel):
    version: Literal[1] = 1
    results: list[Suite]


def read_database(path: Path) -> list[Suite]:
    """Read the newest finished run of each suite, model and configuration. A run has a row for each trial."""
    if not path.is_file():
        raise BadInput(f"{path}: no such file. tool-eval-bench writes data/benchmarks.sqlite where it runs.")
    if path.stat().st_size > MAX_DATABASE_MIB * MIB:
        raise BadInput(f"{path}: larger than the limit of {MAX_DATABASE_MIB} MiB.")
    newest: dict[tuple[str, str, str | None], tuple[str, list[dict[str, Any]]]] = {}
    try:
        with closing(sqlite3.connect(f"{path.absolute().as_uri()}?mode=ro", uri=True)) as database:
            database.row_factory = sqlite3.Row
            query = "SELECT * FROM scenario_runs WHERE status = 'completed' ORDER BY created_at"
            for row in map(dict, database.execute(query)):
                scores = json.loads(row["scores_json"] or "{}")
                if "scenario_results" not in scores and "accuracy" not in scores:  # a speed test
                    continue
                key = (row["run_type"], row["model"], json.loads(row["config_json"]).get("config_fingerprint"))
                run = row.get("session_id") or row["run_id"]
                if key not in newest or newest[key][0] != run:
                    newest[key] = (run, [])
                newest[key][1].append(scores | {"date": row["created_at"]})
        return [_summary(*key, trials) for key, (_, trials) in newest.items()]
    except (sqlite3.Error, ValueError, LookupError, TypeError, AttributeError) as error:
        raise BadInput(f"{path}: not a database of tool-eval-bench 3 ({error}).") from None


def load_results(path: Path) -> list[Suite]:
    try:
        return Stored.model_validate_json(read_text(path, MAX_MIB)).results if path.exists() else []
    except ValidationError:
        raise BadInput(f"{path}: damaged, or from a newer Seatrial. Upgrade, or move it aside.") from None


def keep_newest(path: Path, suites: Iterable[Suite]) -> None:
    """Store the newest run of each suite. One with infrastructure faults does not replace a valid one."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with locked_folder(path.parent):
        ranked = sorted(
            [*load_results(path), *suites], key=lambda suite: (suite.finding().verdict == "pass", suite.date)
        )
        kept = {suite.key: suite for suite in ranked}
        write_whole(path, Stored(results=[kept[key] for key in sorted(kept)]).model_dump_json(indent=2) + "\n")


def paired_check(incumbent: Mapping[str, float], challenger: Mapping[str, float], max_loss: float) -> Finding:
    """Pass only if the challenger is shown to lose less than `max_loss` of the full score, scenario by scenario."""
    steps = [(challenger[name] - score) / 100 for name, score in incumbent.items() if name in challenger]
    count, asked = len(steps), len(incumbent.keys() | challenger.keys())
    if count < max(2, (1 - MAX_EXCLUDED) * asked):
        return Finding("inconclusive", f"only {count} of {asked} scenarios were scored for both arms")
    # Half a win and half a loss are added, or a few scenarios on which both arms agree would prove them equal.
    mean = sum(steps) / (count + 1)
    variance = (sum(step**2 for step in steps) + 1) / (count + 1) - mean**2
    half = t_half_width(math.sqrt(variance / (count + 1)), count - 1, tail=1 - CONFIDENCE)
    figures = {"change": fmean(steps), "low": mean - half, "high": mean + half, "scenarios": count}
    detail = "{change:+.1%} ({low:+.1%} to {high:+.1%}) on {scenarios} scenarios".format(**figures)
    verdict: Verdict = "pass" if mean - half > -max_loss else "fail" if mean + half < 0 else "inconclusive"
    return Finding(verdict, f"{detail}, and the most that may be lost is {max_loss:.0%}", figures)


def _summary(suite: str, model: str, fingerprint: str | None, trials: Sequence[dict[str, Any]]) -> Suite:
    scores, categories = [], defaultdict[str, list[float]](list)
    scenarios, excluded = defaultdict(list), defaultdict(list)
    for trial in trials:
        if trial.get("max_points") or trial.get("total"):
            scores.append(trial["final_score" if "scenario_results" in trial else "accuracy"])
        for entry in trial.get("category_scores", []):
            categories[entry["label"]] += [entry["percent"]] if entry["max"] else []
        for label, entry in trial.get("categories", {}).items():
            categories[label].append(entry["accuracy"])
        for entry in trial.get("scenario_results", []):
            if entry["scenario_id"] in trial.get("excluded_scenarios", []):
                excluded[entry["scenario_id"]].append(entry.get("failure_kind") or "unknown")
            else:
                scenarios[entry["scenario_id"]].append(100 * entry["points"] / FULL_POINTS)
    return Suite(
        suite=suite,
        model=model,
        config_hash=fingerprint,
        date=trials[-1]["date"],
        trials=len(trials),
        score=round(fmean(scores), 2) if scores else None,
        categories={label: round(fmean(percents), 2) for label, percents in categories.items() if percents},
        scenarios={name: round(fmean(points), 2) for name, points in scenarios.items()},
        excluded=excluded,
        errors=sum(trial.get("errors") or 0 for trial in trials),
    )
