"""Export a corpus, train an adapter on it, gate it, and serve it in a lane.

    python scripts/run_adapt.py --corpus examples/ships-log.jsonl --board cpu

A stage whose inputs and outputs have not changed is skipped. It needs the `train` extra.
"""

from __future__ import annotations

import json
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from subprocess import PIPE
from typing import Any

import tomlkit

from seatrial import __version__
from seatrial.adapt import data, gate_rule, inputs
from seatrial.base import extras, paths, runner
from seatrial.base.errors import BadInput, CouldNotRun, SeatrialError, suggest
from seatrial.base.files import content_hash, file_hash, locked_folder, read_json, write_json, write_whole
from seatrial.base.signals import Signals
from seatrial.base.verdict import Check
from seatrial.box import preflight
from seatrial.box.live import read_box
from seatrial.cli import command
from seatrial.evidence.writer import Evidence, Recorded
from seatrial.models import adapter_folder as folder
from seatrial.models.checkpoint import Checkpoint
from seatrial.render.renderer import render_release
from seatrial.render.shapefile import ShapeFile, live_or_chosen_shape, load_shape
from seatrial.scripts import eval_gate, export_leg_corpus, peft_train
from seatrial.scripts.run_rollout import Request, run_rollout

SUFFIX, STAGES = "-adapted", "stages.json"
Summary = dict[str, Any]


@dataclass(frozen=True)
class Job:
    corpus: Sequence[str]
    board: str = ""
    shape: str = ""
    lane: str = ""
    base: str = ""
    out: str = ""
    probes: str = ""
    regression: str = ""
    rank: int = peft_train.Settings.rank
    lr: float = peft_train.Settings.lr
    epochs: float = peft_train.Settings.epochs
    qlora: bool = False


@dataclass
class Adapted(Recorded):
    folder: Path
    skipped: list[str]
    hashes: dict[str, str]


@dataclass
class Stages:
    """Remembers what each stage was given and what it left, in stages.json."""

    out: Path
    evidence: Evidence
    skipped: list[str] = field(default_factory=list)

    def run(self, name: str, given: Any, outputs: Sequence[Path], work: Callable[[], Summary]) -> Summary:
        path, key = self.out / STAGES, content_hash([__version__, given])
        stored: Summary = read_json(path, 64)
        earlier = stored.get(name, {})
        with self.evidence.step(name):
            if earlier.get("given") == key and earlier["files"] == _hashes(earlier["files"]):
                self.skipped.append(name)
                self.evidence.note("Skipped, since nothing that it reads or wrote has changed.")
                summary: Summary = earlier["summary"]
            else:
                summary = work()
                files = _hashes(outputs) | summary.pop("inputs", {})
                write_json(path, stored | {name: {"given": key, "files": files, "summary": summary}})
            for check in summary["checks"]:
                self.evidence.add_check(replace(Check(**check), name=f"{name}.{check['name']}"))
        return summary


def run_adapt(
    job: Job, waive: Sequence[str] = (), reason: str = "", approver: str = "", *, yes: bool = False
) -> Adapted:
    if not job.corpus:
        raise BadInput("--corpus is missing. Give packs or chat data, such as examples/ships-log.jsonl.")
    extras.require("train", "torch", "transformers", "peft", "accelerate")
    files = inputs.listed([Path(each) for each in job.corpus])
    source, runtime = live_or_chosen_shape(read_box().live, job.board, job.shape)
    name = _lane(source, job.lane)
    corpus = Path(job.corpus[0]).resolve()
    out = Path(job.out).absolute() if job.out else paths.home() / "adapt" / f"{corpus.stem}-{content_hash(str(corpus))}"
    if theirs := [each for each in ("data", "adapter") if (out / each).exists() and not (out / STAGES).exists()]:
        raise BadInput(f"--out: {out / theirs[0]} was not made by adapt, and would be lost. Choose another folder.")
    _check_job(job)
    waivers = _rehearsed(source, name, out, runtime).waiving(waive, reason, approver).waivers
    lane, rows, adapter = source.shape.lanes[name], out / "data", out / "adapter"
    base, revision = (job.base, None) if job.base else (lane.model, lane.revision)
    fingerprint = _fingerprint(base, revision)
    model = [f"--base={base}", f"--data={rows}", *[f"--revision={revision}"] * bool(revision), *["--qlora"] * job.qlora]
    training = [
        *model,
        f"--out={adapter}",
        f"--rank={job.rank}",
        f"--lr={job.lr}",
        f"--epochs={job.epochs}",
        "--replace",
    ]
    judging = {flag: value for flag, value in (("probes", job.probes), ("regression", job.regression)) if value}
    gating = [*model, f"--adapter={adapter}", *(f"--{flag}={value}" for flag, value in judging.items())]

    if not (out / STAGES).exists():
        write_json(out / STAGES, {"version": 1})
    with locked_folder(out), Signals(), Evidence("adapt", corpus.stem) as evidence:
        stages = Stages(out, evidence)
        hashes = evidence.record["hashes"] = {"base": fingerprint}
        exported = [rows / data.TRAIN, rows / data.HELD_OUT]
        hashes["data"] = stages.run("export", _hashes(files), exported, lambda: _export(files, rows, evidence))["data"]
        weights = [adapter / folder.CONFIG, adapter / folder.WEIGHTS]
        summary = stages.run("train", [hashes, training], weights, lambda: _apart("peft_train", training))
        outcome, exit_code = "Training failed, and nothing was rolled out.", None
        if summary["verdict"] == "pass":
            hashes["adapter"] = summary["adapter"]
            given = [hashes, gating, list(_hashes(judging.values()).values())]
            summary = stages.run("gate", given, [adapter / folder.GATE], lambda: _apart("eval_gate", gating))
            outcome = f"The gate did not pass, so nothing was rolled out. The adapter is in {adapter}."
        if summary["verdict"] == "pass":
            with evidence.step("serve"):
                shape = _write_shape(source, name, out)
                request = replace(Request.of_shape(load_shape(shape), runtime), waivers=waivers)
                rollout = run_rollout(request, yes=yes)
                hashes["release"] = rollout.release
                _add_rollout(rollout, name, evidence)
            outcome, exit_code = f"{rollout.outcome} Its shape is {shape}.", rollout.exit_code
        evidence.record["skipped"] = stages.skipped
        return Adapted(**vars(evidence.finish(outcome, exit_code)), folder=out, skipped=stages.skipped, hashes=hashes)


def _lane(source: ShapeFile, asked: str) -> str:
    chats = [name for name, lane in source.shape.lanes.items() if lane.task == "chat"]
    if asked in chats or (not asked and len(chats) == 1):
        return asked or chats[0]
    raise BadInput(f"--lane: name the chat lane of {source.name} to adapt. {suggest(asked, chats)}")


def _check_job(job: Job) -> None:
    if not (1 <= job.rank <= 512 and 0 < job.lr <= 1 and 0 < job.epochs <= 1000):
        raise BadInput("--rank goes from 1 to 512, --lr up to 1, and --epochs up to 1000. Each must be above zero.")
    if job.probes:
        eval_gate.read_probes(Path(job.probes))
    if job.regression:
        eval_gate.read_regression(Path(job.regression))


def _rehearsed(source: ShapeFile, lane: str, out: Path, runtime: str) -> Request:
    """The rollout to come, so that a wrong board or waiver is not found after hours of training."""
    lanes = source.shape.lanes | {lane: source.shape.lanes[lane].model_copy(update={"adapter": str(out / "adapter")})}
    release = render_release(replace(source, shape=source.shape.model_copy(update={"lanes": lanes})), runtime)
    preflight.require_board(release)
    return Request(release)


def _fingerprint(base: str, revision: str | None) -> str:
    try:
        return Checkpoint.find(base, revision).fingerprint
    except BadInput as error:
        raise BadInput(
            f"{error}\nIf the lane serves a GGUF, name the model that it was made from with --base."
        ) from None


def _export(files: list[Path], rows: Path, evidence: Evidence) -> Summary:
    result = export_leg_corpus.export_leg_corpus(files, rows)
    evidence.note(result.text())
    if result.heldout_sources < gate_rule.MIN_SOURCES:
        raise BadInput(
            "The corpus has too few sources for the gate to pass. About 80 are enough.\n"
            "If its rows have a `source` that is only a category, remove that field."
        )
    check = Check(
        "rows", "pass", f"{result.train:,} to train on and {result.heldout:,} held out, of {result.read:,} read"
    )
    return {"data": result.data, "inputs": result.inputs, "checks": [asdict(check)]}


def _apart(script: str, flags: list[str]) -> Summary:
    """In a process of its own, so that its memory is free again when the lane boots."""
    argv = [sys.executable, "-m", f"seatrial.scripts.{script}", *flags, "--json"]
    done = runner.outcome(argv, timeout_s=None, stdout=PIPE, stderr=None)
    try:
        summary: Summary = json.loads(done.stdout.splitlines()[-1])
    except (IndexError, ValueError):
        raise CouldNotRun(f"{script} ended with code {done.returncode}. The same command goes on from there.") from None
    if "error" in summary:
        error = SeatrialError(f"{script}: {summary['error']}")
        error.exit_code = done.returncode
        raise error
    return summary


def _write_shape(source: ShapeFile, lane: str, out: Path) -> Path:
    """A copy with absolute paths and without arms. The user's own file stays as it is."""
    shape = {key: value for key, value in source.shape.written().items() if key not in ("arms", "ab")}
    shape["lanes"][lane]["adapter"] = str(out / "adapter")
    beside = source.path.parent
    if shape["board"].lower().endswith(".toml") or "/" in shape["board"]:
        shape["board"] = str(beside / paths.expand(shape["board"]))
    for each in shape["lanes"].values():
        if "/" in each.get("command", [""])[0] and "image" not in each:
            each["command"][0] = str(beside / paths.expand(each["command"][0]))
    path = out / f"{source.name.removesuffix(SUFFIX)}{SUFFIX}.toml"
    write_whole(path, tomlkit.dumps(shape))
    return path


def _add_rollout(rollout: Recorded, lane: str, evidence: Evidence) -> None:
    for check in rollout.checks:
        if not check.waived and (check.verdict != "pass" or check.name == f"{lane}.adapter.served"):
            evidence.add_check(replace(check, name=f"serve.{check.name}"))
    waived = "".join(f", {check.name} waived" for check in rollout.checks if check.waived)
    evidence.add_check(Check("serve.rollout", rollout.verdict, f"{rollout.transcript.name}{waived}"))


def _hashes(files: Iterable[str | Path]) -> dict[str, str | None]:
    return {str(Path(each).resolve()): file_hash(Path(each)) if Path(each).is_file() else None for each in files}


def main(argv: list[str] | None = None) -> int:
    shared = ("corpus", "board", "shape", "base", "probes", "regression", "qlora", "waive", "reason", "approver", "yes")
    parser = command.parser(__doc__, *shared)
    parser.add_argument("--lane", default="", help="Default: the only chat lane.")
    parser.add_argument("--out", default="", help="The folder to work in. Default: in Seatrial's home.")
    for name, kind in (("rank", int), ("lr", float), ("epochs", float)):
        command.option(parser, Job, name, kind, command.HELP[name])
    args = vars(parser.parse_args(argv))
    as_json, yes = args.pop("json"), args.pop("yes")
    waiver = [args.pop(key) for key in ("waive", "reason", "approver")]
    return command.run(lambda: run_adapt(Job(**args), *waiver, yes=yes), as_json)


if __name__ == "__main__":
    sys.exit(main())
