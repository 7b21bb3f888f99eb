"""The steps of adapt, which tasks.py chains: export, train, gate and serve."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

import tomlkit

from seatrial.adapt import data, gate_rule, inputs
from seatrial.adapt.export import ExportOptions, export_leg_corpus
from seatrial.adapt.request import TRAIN_MODULES, Adapted, AdaptRecord, AdaptRequest
from seatrial.adapt.stages import STAGES, Stages, Summary, file_hashes, run_in_subprocess
from seatrial.base import extras, paths
from seatrial.base.errors import BadInput, suggest
from seatrial.base.files import content_hash, locked_folder, write_json, write_whole
from seatrial.base.signals import Signals
from seatrial.base.verdict import Check
from seatrial.box import preflight
from seatrial.box.live import read_box
from seatrial.evidence.writer import Evidence, Recorded
from seatrial.models import adapter_folder as folder
from seatrial.models.checkpoint import Checkpoint
from seatrial.models.questions import read_questions
from seatrial.render.renderer import render_release
from seatrial.render.shapefile import ShapeFile, live_or_chosen_shape, load_shape
from seatrial.render.validation import load_varied
from seatrial.rollout.request import Rollout, RolloutRequest

SUFFIX = "-adapted"


class AdaptSteps:
    """Call the steps in order, inside `with steps.session()`. One whose inputs have not changed is skipped."""

    def __init__(self, job: AdaptRequest, waive: Sequence[str], reason: str, approver: str) -> None:
        """Check the whole request first, so that no mistake is found after hours of training."""
        if not job.corpus:
            raise BadInput("--corpus is missing. Give packs or chat data, such as examples/ships-log.jsonl.")
        extras.require("train", *TRAIN_MODULES)
        self.job, self._files = job, inputs.listed([Path(name) for name in job.corpus])
        self._source, self._runtime = live_or_chosen_shape(read_box().live, job.board, job.shape)
        self._lane, self._corpus = _lane(self._source, job.lane), Path(job.corpus[0]).resolve()
        default = paths.home() / "adapt" / f"{self._corpus.stem}-{content_hash(str(self._corpus))}"
        out = self.out = Path(job.out).absolute() if job.out else default
        self._rows, self._adapter = out / "data", out / "adapter"
        if not (out / STAGES).exists() and (theirs := [path for path in (self._rows, self._adapter) if path.exists()]):
            raise BadInput(f"--out: {theirs[0]} was not made by adapt, and would be lost. Choose another folder.")
        _check_job(job)
        rollout = _future_rollout(self._source, self._lane, out, self._runtime)
        self._waivers = rollout.waiving(waive, reason, approver).waivers
        # The lane's check of the gate stands for the gate's own checks, so its waiver covers those too.
        gate_waivers = [waiver for waiver in self._waivers if waiver.covers(f"{self._lane}.adapter.gate")]
        self._gate_waivers = [replace(waiver, check="gate") for waiver in gate_waivers[:1]]
        lane = self._source.shape.lanes[self._lane]
        base, revision = (job.base, None) if job.base else (lane.model, lane.revision)
        self._hashes = {"base": _fingerprint(base, revision)}
        self._model_flags = [f"--base={base}", f"--data={self._rows}"]
        self._model_flags += [f"--revision={revision}"] if revision else []
        self._model_flags += ["--qlora"] if job.qlora else []
        self._outcome = "Training failed, and nothing was rolled out."
        self._accuracy = ""
        self._exit_code: int | None = None

    @contextmanager
    def session(self) -> Iterator[None]:
        """Hold the work folder and the evidence. Only `serve` holds the box."""
        if not (self.out / STAGES).exists():
            write_json(self.out / STAGES, {"version": 1})
        waivers = [*self._waivers, *self._gate_waivers]
        with locked_folder(self.out), Signals(), Evidence("adapt", self._corpus.stem, None, waivers) as evidence:
            self._evidence, self._stages = evidence, Stages(self.out, evidence)
            evidence.attach(AdaptRecord(self._hashes))
            yield
            evidence.attach(AdaptRecord(self._hashes, self._stages.skipped))
            self._recorded = evidence.finish(self._outcome + self._accuracy, self._exit_code)

    def export(self) -> None:
        """Split the corpus into training and held-out rows."""
        outputs = [self._rows / data.TRAIN, self._rows / data.HELD_OUT]
        job = self.job
        options = ExportOptions(prompt_column=job.prompt_column, answer_column=job.answer_column, mix=job.mix)
        work = partial(_export, self._files, self._rows, options, self._evidence)
        given = [file_hashes([*self._files, *_mixed_files(job)]), asdict(options)]
        self._add_hash("data", self._stages.run("export", given, outputs, work)["data"])

    def train(self) -> bool:
        """Train the adapter, and return whether that gave one."""
        job, outputs = self.job, [self._adapter / folder.CONFIG, self._adapter / folder.WEIGHTS]
        flags = [*self._model_flags, f"--out={self._adapter}", f"--rank={job.rank}", f"--lr={job.lr}"]
        flags += [f"--epochs={job.epochs}", "--replace", *job.flags("batch_size", "max_tokens", "seed")]
        work = partial(run_in_subprocess, "peft_train", flags)
        summary = self._stages.run("train", [self._hashes, flags], outputs, work)
        if is_trained := bool(summary["verdict"] == "pass"):
            self._add_hash("adapter", summary["adapter"])
        return is_trained

    def gate(self) -> bool:
        """Judge the adapter against its base, and return whether it passed or that is waived."""
        optional = {"probes": self.job.probes, "regression": self.job.regression}
        files = {flag: path for flag, path in optional.items() if path}
        flags = [*self._model_flags, f"--adapter={self._adapter}"]
        flags += [f"--{flag}={path}" for flag, path in files.items()] + self.job.flags("margin", "max_tokens")
        given: list[object] = [self._hashes, flags, list(file_hashes(files.values()).values())]
        given += [gate_rule.PROBE_RULE_VERSION]
        outputs = [self._adapter / folder.GATE]
        summary = self._stages.run("gate", given, outputs, partial(run_in_subprocess, "eval_gate", flags))
        self._accuracy = "".join(map(_accuracy_of, summary["checks"]))
        self._outcome = f"The gate did not pass, so nothing was rolled out. The adapter is in {self._adapter}."
        return bool(summary["verdict"] == "pass" or self._gate_waivers)

    def serve(self, roll_out: Callable[..., Rollout], *, yes: bool) -> None:
        """Roll out a copy of the shape whose lane has the adapter."""
        with self._evidence.step("serve"):
            shape = _write_shape(self._source, self._lane, self.out)
            request = RolloutRequest.of_shape(load_shape(shape), self._runtime)
            rollout = roll_out(replace(request, waivers=self._waivers), yes=yes)
            self._add_hash("release", rollout.release)
            _add_rollout(rollout, self._lane, self._evidence)
        self._outcome, self._exit_code = f"{rollout.outcome} Its shape is {shape}.", rollout.exit_code

    def result(self) -> Adapted:
        return Adapted(**vars(self._recorded), folder=self.out, skipped=self._stages.skipped, hashes=self._hashes)

    def _add_hash(self, name: str, digest: str) -> None:
        self._hashes[name] = digest
        self._evidence.attach(AdaptRecord(self._hashes))


def _lane(source: ShapeFile, asked: str) -> str:
    chats = [name for name, lane in source.shape.lanes.items() if lane.kind.is_chat]
    if asked in chats or (not asked and len(chats) == 1):
        return asked or chats[0]
    raise BadInput(f"--lane: name the chat lane of {source.name} to adapt. {suggest(asked, chats)}")


def _check_job(job: AdaptRequest) -> None:
    if not (1 <= job.rank <= 512 and 0 < job.lr <= 1 and 0 < job.epochs <= 1000):
        raise BadInput("--rank goes from 1 to 512, --lr up to 1, and --epochs up to 1000. Each must be above zero.")
    if not (0 <= job.margin < math.inf and job.batch_size >= 1 and job.max_tokens >= 16 and 0 <= job.seed <= 2**32):
        raise BadInput("--margin and --seed start at 0, --batch-size at 1, and --max-tokens at 16.")
    _mixed_files(job)
    if job.probes:
        read_questions(Path(job.probes))
    if job.regression:
        inputs.read_regression(Path(job.regression))


def _mixed_files(job: AdaptRequest) -> list[Path]:
    return inputs.listed([Path(job.mix)]) if job.mix else []


def _accuracy_of(check: Summary) -> str:
    if check["name"] not in ("probes", "accuracy") or not (figures := check["figures"]):
        return ""
    base, adapted = (round(figures[side] * figures["count"]) for side in ("base", "adapter"))
    return f" The adapter answers {adapted} of {figures['count']} right, and its base {base}."


def _future_rollout(source: ShapeFile, lane: str, out: Path, runtime: str) -> RolloutRequest:
    """Return the rollout to come, so that a wrong board or waiver is not found after hours of training."""
    load_varied(source.path, {"lane": lane, "adapter": str(out / "adapter")})  # the lane may be unable to have one
    lanes = source.shape.lanes | {lane: source.shape.lanes[lane].model_copy(update={"adapter": str(out / "adapter")})}
    release = render_release(replace(source, shape=source.shape.model_copy(update={"lanes": lanes})), runtime)
    preflight.require_board(release)
    return RolloutRequest(release)


def _fingerprint(base: str, revision: str | None) -> str:
    try:
        return Checkpoint.find(base, revision).fingerprint
    except BadInput as error:
        raise BadInput(
            f"{error}\nIf the lane serves a GGUF, name the model that it was made from with --base."
        ) from None


def _export(files: list[Path], rows: Path, options: ExportOptions, evidence: Evidence) -> Summary:
    result = export_leg_corpus(files, rows, options)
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


def _write_shape(source: ShapeFile, lane: str, out: Path) -> Path:
    """Return a copy with absolute paths and without arms. The user's own file stays as it is."""
    shape = {key: value for key, value in source.shape.written().items() if key not in ("arms", "ab", "tune")}
    shape["lanes"][lane]["adapter"] = str(out / "adapter")
    beside = source.path.parent
    if shape["board"].lower().endswith(".toml") or "/" in shape["board"]:
        shape["board"] = str(beside / paths.expand(shape["board"]))
    for written in shape["lanes"].values():
        if "/" in written.get("command", [""])[0] and "image" not in written:
            written["command"][0] = str(beside / paths.expand(written["command"][0]))
    path = out / f"{source.name.removesuffix(SUFFIX)}{SUFFIX}.toml"
    write_whole(path, tomlkit.dumps(shape))
    return path


def _add_rollout(rollout: Recorded, lane: str, evidence: Evidence) -> None:
    for check in rollout.checks:
        if not check.waived and (check.verdict != "pass" or check.name == f"{lane}.adapter.served"):
            evidence.add_check(replace(check, name=f"serve.{check.name}"))
    waived = "".join(f", {check.name} waived" for check in rollout.checks if check.waived)
    evidence.add_check(Check("serve.rollout", rollout.verdict, f"{rollout.transcript.name}{waived}"))
