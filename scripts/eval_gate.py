"""Judge an adapter against its base, on rows that it has not seen. A rollout asks for this verdict.

    python scripts/eval_gate.py --base HuggingFaceTB/SmolLM2-135M-Instruct --adapter adapter --data data

It writes gate.json into the adapter's folder, and needs the `train` extra.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from seatrial.adapt import data, gate_rule
from seatrial.adapt.data import ChatRow
from seatrial.adapt.inputs import read_regression, short_answers
from seatrial.adapt.request import REGRESSION_MARGIN, TRAIN_MODULES
from seatrial.base import extras, paths
from seatrial.base.console import Elapsed
from seatrial.base.errors import BadInput
from seatrial.base.files import file_hash, read_json, utc_now, write_whole
from seatrial.base.verdict import Check, overall
from seatrial.cli import command
from seatrial.evidence.writer import Evidence, Recorded
from seatrial.models import adapter_folder as folder
from seatrial.models.checkpoint import Checkpoint
from seatrial.models.questions import Question, read_questions

if TYPE_CHECKING:
    from seatrial.adapt.scoring import Paired

LABELLED_ROWS, LABEL_TOKENS = 200, 32


@dataclass(frozen=True)
class GateOptions:
    probes: str = ""
    regression: str = ""
    margin: float = REGRESSION_MARGIN
    max_rows: int = 2000
    max_tokens: int = 1024
    qlora: bool = False
    revision: str | None = None
    device: str = ""
    trust_remote_code: bool = False


@dataclass
class GateRecord:
    base: str
    adapter: str
    data: str
    options: GateOptions
    regression_sha256: str


@dataclass
class Gated(Recorded):
    base: str
    adapter: str
    data: str


def eval_gate(base: str, adapter: Path, rows: Path, options: GateOptions | None = None) -> Gated:
    options = options or GateOptions()
    extras.require("train", *TRAIN_MODULES)
    candidate, data_hash = folder.AdapterFolder.read(adapter), data.data_hash(rows)
    general_file = Path(options.regression) if options.regression else paths.packaged("adapt/regression.jsonl")
    heldout, general = list(data.read_rows(rows / data.HELD_OUT)), read_regression(general_file)
    probes = read_questions(Path(options.probes)) if options.probes else []
    trained = _trained_keys(adapter, rows)
    _refuse_trained(heldout, trained)
    general = [row for row in general if row.key not in trained]
    heldout, general = (sorted(group, key=lambda row: row.key)[: options.max_rows] for group in (heldout, general))
    checkpoint = Checkpoint.find(base, options.revision)
    hashes: dict[str, Any] = {"base": checkpoint.fingerprint, "adapter": candidate.hash, "data": data_hash}

    from seatrial.adapt import network, scoring
    from seatrial.models import causal_lm

    device, trust = causal_lm.choose_device(options.device), {"trust_remote_code": options.trust_remote_code}
    labeller = network.load_labeller(checkpoint, options.max_tokens, **trust)
    paired = scoring.Paired(network.load_base(checkpoint, device, qlora=options.qlora, **trust), candidate, labeller)
    with Evidence("gate", checkpoint.name) as evidence, causal_lm.enough_memory(network.OUT_OF_MEMORY):
        with evidence.step("gate"), Elapsed("scoring"):
            evidence.add_versions(causal_lm.versions(device))
            for check in _checks(paired, heldout, general, probes, options.margin):
                evidence.add_check(check)
            witnesses = paired.witnesses(heldout or general)
        if folder.AdapterFolder.read(adapter).hash != candidate.hash:
            raise BadInput(f"{adapter}: it changed while it was judged. Run this again.")
        gate = folder.Gate(
            verdict=overall(evidence.checks),
            date=utc_now(),
            model=checkpoint.name,
            checks=evidence.checks,
            witnesses=witnesses,
            **hashes,
        )
        write_whole(adapter / folder.GATE, gate.model_dump_json())
        evidence.attach(GateRecord(**hashes, options=options, regression_sha256=file_hash(general_file)))
        recorded = evidence.finish("Adapter {adapter} against base {base}, on data {data}.".format(**hashes))
    return Gated(**vars(recorded), **hashes)


def _checks(
    paired: Paired, heldout: Sequence[ChatRow], general: Sequence[ChatRow], probes: list[Question], margin: float
) -> Iterator[Check]:
    yield gate_rule.heldout_loss(paired.losses(heldout)).named("heldout_loss")
    preferences, gains = paired.preferences(heldout)
    if preferences:  # there are none if every answer is the same
        yield gate_rule.follows_prompts(preferences, gains).named("follows_prompts")
    yield gate_rule.regression(paired.losses(general), margin).named("regression")
    if probes:
        yield gate_rule.probes(paired.scores(probes)).named("probes")
    elif labelled := short_answers(heldout)[:LABELLED_ROWS]:
        yield gate_rule.heldout_accuracy(paired.scores(labelled, LABEL_TOKENS)).named("accuracy")


def _trained_keys(adapter: Path, rows: Path) -> set[str]:
    """Return what was trained on: by the adapter's own list, since the data may be a new export, and by the data."""
    listed = read_json(adapter / folder.TRAINED, 1024) if (adapter / folder.TRAINED).exists() else {}
    beside = data.read_rows(rows / data.TRAIN) if (rows / data.TRAIN).exists() else ()
    return {*listed.get("keys", []), *(key for row in beside for key in (row.key, row.source_key))}


def _refuse_trained(heldout: Sequence[ChatRow], trained: set[str]) -> None:
    seen = [row for row in heldout if row.key in trained or row.source_key in trained]
    if seen:
        raise BadInput(
            f"{seen[0].place}: this row or its source was trained on, as were {len(seen) - 1} more. "
            "Judge it on rows that it has not seen."
        )


def main(argv: list[str] | None = None) -> int:
    parser = command.parser(__doc__, "probes", "regression", "qlora", "device", "trust-remote-code")
    parser.add_argument("--base", required=True, help="A Hugging Face repository, or a folder.")
    parser.add_argument("--revision", help="The repository's branch, tag or commit.")
    parser.add_argument("--adapter", type=Path, required=True, metavar="DIR")
    parser.add_argument("--data", type=Path, required=True, metavar="DIR", help="The output of export_leg_corpus.")
    option, number = partial(command.option, parser, GateOptions), command.number
    option("margin", number(float, 0), "How far the regression loss may rise, in nats a token.")
    option("max_rows", number(int, 1), "The maximum number of held-out rows to score.")
    option("max_tokens", number(int, 16), "A longer row is split into windows.")
    args = parser.parse_args(argv)
    options = command.options(GateOptions, args)
    return command.run(lambda: eval_gate(args.base, args.adapter, args.data, options), args.json)


if __name__ == "__main__":
    raise SystemExit(main())
