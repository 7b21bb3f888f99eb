"""The checks of a lane's adapter: that it passed its gate on these weights, and that it is what answers."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import fmean

from seatrial.base.verdict import Check, Finding, passes_if
from seatrial.client import logprobs
from seatrial.client.api import Server
from seatrial.models import hub
from seatrial.models.adapter_folder import Gate, read_gate
from seatrial.models.checkpoint import Checkpoint
from seatrial.spec.release import Release
from seatrial.spec.replicas import lane_name

MIN_GAP = 0.05  # between base and adapter, in total variation. Quantization alone moves a model about as far
NEARER = 0.5  # the served model's distance to the adapter, over its distance to the base


def checks_of_adapters(release: Release) -> dict[str, Callable[[], Finding]]:
    checks = {"gate": _has_passed, "base": _is_its_base, "served": _is_served}
    return {
        f"{lane}.adapter.{key}": partial(check, release, lane)
        for lane in release.adapters
        for key, check in checks.items()
    }


def refusals(release: Release, *, is_fetched: bool = True) -> list[Check]:
    """Return the adapters' checks that are known not to pass before anything stops."""
    checks = []
    for name in release.adapters:
        checks.append(_has_passed(release, name).named(f"{name}.adapter.gate"))
        if is_fetched or _weights(release, name):
            checks.append(_is_its_base(release, name).named(f"{name}.adapter.base"))
        if doubt := _cannot_tell(_gate(release, name)):
            checks.append(doubt.named(f"{name}.adapter.served"))
    return [check for check in checks if check.verdict != "pass"]


def _has_passed(release: Release, name: str) -> Finding:
    wanted, gate = release.adapters[name].hash, _gate(release, name)
    if gate is None:
        return Finding("fail", f"adapter {wanted} has not been gated. Run eval_gate on it")
    figures = {key: getattr(gate, key) for key in ("adapter", "base", "data")}
    if problems := [f"{check.name}: {check.detail}" for check in gate.checks if check.verdict != "pass"]:
        return Finding("fail", f"adapter {wanted} did not pass its gate. {problems[0]}", figures)
    detail = f"adapter {wanted} has the verdict {gate.verdict} from {gate.date[:10]}, on data {gate.data}"
    return Finding(passes_if(gate.verdict == "pass"), detail, figures)


def _is_its_base(release: Release, name: str) -> Finding:
    gate, weights = _gate(release, name), _weights(release, name)
    if gate is None:
        return Finding("inconclusive", "it has not been gated, so its base is unknown")
    if weights is None:
        return Finding(
            "inconclusive", f"a GGUF model cannot be matched by hash to {gate.model}. If it is that, waive this"
        )
    ours = Checkpoint(name, weights).fingerprint
    detail = f"the lane's weights are {ours}, and it was gated on {gate.model} ({gate.base})"
    return Finding(passes_if(ours == gate.base), detail)


def _is_served(release: Release, name: str) -> Finding:
    gate = _gate(release, name)
    if doubt := _cannot_tell(gate):
        return doubt
    witnesses = gate.witnesses if gate else []
    server = Server(release.url + release.path_to(name), release.shape.lanes[name].answer_timeout_s)
    tops = logprobs.read_tops(server, lane_name(name), [witness.tokens for witness in witnesses])
    if not (pairs := [(top, witness) for top, witness in zip(tops, witnesses, strict=True) if top]):
        return Finding("inconclusive", "the lane gives no log-probabilities")
    to_adapter = fmean(logprobs.distance(top, witness.adapter) for top, witness in pairs)
    to_base = fmean(logprobs.distance(top, witness.base) for top, witness in pairs)
    detail = f"on {len(pairs)} prompts it is {to_adapter:.3f} from the adapter, and {to_base:.3f} from the base"
    figures = {"to_adapter": to_adapter, "to_base": to_base}
    return Finding(passes_if(to_adapter < NEARER * to_base), detail, figures)


def _cannot_tell(gate: Gate | None) -> Finding | None:
    if gate is None or not gate.witnesses:
        return Finding("inconclusive", "no gate has recorded how this adapter answers")
    if (gap := fmean(logprobs.distance(witness.base, witness.adapter) for witness in gate.witnesses)) < MIN_GAP:
        return Finding("inconclusive", f"the adapter is only {gap:.3f} from its base, too near to tell them apart")
    return None


def _gate(release: Release, name: str) -> Gate | None:
    """Return the newest verdict on this very adapter: the one in the shape's folder, or else the box's copy."""
    adapter = release.adapters[name]
    gates = (read_gate(Path(folder)) for folder in (release.shape.lanes[name].adapter, adapter.folder))
    return next((gate for gate in gates if gate and gate.adapter == adapter.hash), None)


def _weights(release: Release, name: str) -> Path | None:
    lane = release.shape.lanes[name]
    folder = Path(lane.model) if lane.is_local else hub.fetched_snapshot(lane.model, lane.revision)
    return folder if folder and folder.is_dir() else None
