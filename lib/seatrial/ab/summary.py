"""An A/B's judgement in words and as a table."""

from collections.abc import Mapping

from seatrial.ab.progress import ArmProgress
from seatrial.ab.rule import Judgement
from seatrial.base.tables import shown, table


def gains_table(judgement: Judgement) -> str:
    rows = [
        [arm, metric, "yes" if gain.deciding else "no", gain.rounds, gain.incumbent, gain.challenger, str(gain)]
        for arm, challenger in judgement.challengers.items()
        for metric, gain in challenger.metrics.items()
    ]
    return table(["arm", "metric", "deciding", "rounds", "incumbent", "challenger", "gain (interval)"], rows)


def conclusion(judgement: Judgement, answers: Mapping[str, str] | None = None) -> str:
    """`answers` says how each challenger's differ from the incumbent's."""
    parts = []
    for arm, challenger in judgement.challengers.items():
        differ = (answers or {}).get(arm, "")
        parts.append(f"{arm}: {challenger.reason}" + ("" if differ in challenger.reason else f", and {differ}"))
    reasons = "; ".join(parts)
    if judgement.winner:
        return f"{judgement.decision} {judgement.winner}. {reasons}."
    needed = f" About {judgement.rounds_needed} rounds in all are needed." if judgement.rounds_needed else ""
    return f"inconclusive. {reasons}.{needed}"


def levels_line(levels: Mapping[str, float]) -> str:
    return ", ".join(f"{metric} {shown(level)}" for metric, level in levels.items())


def arms_table(arms: Mapping[str, ArmProgress]) -> str:
    rows = [
        [arm, found.acceptance.verdict, found.kv_tokens, found.min_available_mib, found.max_temp_c]
        for arm, found in arms.items()
    ]
    return table(["arm", "checks", "KV tokens", "lowest free MiB", "highest C"], rows)
